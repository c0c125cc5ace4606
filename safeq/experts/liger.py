"""Liger Kernel's forward for experts needs dense stacks, so safeq's stays in charge."""

from typing import Any

from torch import nn

from safeq.private.torch import NAME_METHOD


def is_liger(function: Any) -> bool:
    return getattr(function, "__module__", "").startswith("liger_kernel.")


class KeepsForward(nn.Module):
    """Drops the forward that Liger puts on an instance, whenever that happens."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if "forward" in self.__dict__:
            self.drop_liger()
        return super().__call__(*args, **kwargs)

    def drop_liger(self) -> None:
        if is_liger(self.__dict__.get("forward")):
            del self.__dict__["forward"]
            self.__dict__.pop(NAME_METHOD, None)

    def __getstate__(self) -> dict[str, Any]:
        self.drop_liger()
        return super().__getstate__()
