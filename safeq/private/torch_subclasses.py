"""torch's private names for a tensor subclass that has no memory of its own."""

from typing import Any

import torch

make_wrapper: Any = torch.Tensor._make_wrapper_subclass
# So that an extension which takes the address in C++ raises, and does not crash.
refuse_address = torch._C._set_throw_on_mutable_data_ptr

IN_PLACE = ()
