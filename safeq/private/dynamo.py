"""The private names of torch's compiler."""

import functools

import torch
from torch import nn

IN_PLACE = ()

dict_version = torch._C._dynamo.guards.dict_version  # rises with each change of a dictionary
# Takes a shape, strides and a dtype. Compiled code allocates with it, past the dispatcher.
empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]


@functools.cache
def dict_versions_work() -> bool:
    """Whether they also follow an object's attributes, which Python 3.13.0 does not report."""
    module = nn.Module()
    state, versions = vars(module), []
    for edit in (module.eval, lambda: setattr(module, "new", 1), lambda: delattr(module, "new")):
        before = dict_version(state)
        edit()
        versions.append(dict_version(state) > before)
    return all(versions)
