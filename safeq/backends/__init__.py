"""The kernels' implementations, and the dispatcher that chooses among them."""

from safeq.backends.dispatch import NAMES, dispatcher

__all__ = ["NAMES", "availability", "dispatcher", "epoch", "record", "set_aside", "use_backend"]

availability = dispatcher.availability
epoch = dispatcher.epoch
record = dispatcher.record
set_aside = dispatcher.set_aside
use_backend = dispatcher.use_backend
