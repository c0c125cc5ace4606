"""The kernels' implementations, and the ladder that chooses among them."""

from safeq.backends.ladder import availability, epoch, record, set_aside, use_backend

__all__ = ["availability", "epoch", "record", "set_aside", "use_backend"]
