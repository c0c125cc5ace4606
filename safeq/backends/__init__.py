"""The kernels' implementations, and the dispatcher that chooses among them."""

from safeq.backends.dispatch import NAMES, dispatcher

__all__ = ["NAMES", "availability", "disabled", "dispatcher", "epoch", "record", "use_backend"]

availability = dispatcher.availability
epoch = dispatcher.epoch
record = dispatcher.record
disabled = dispatcher.disabled
use_backend = dispatcher.use_backend
