"""peft's private names."""

from peft.tuners.tuners_utils import BaseTunerLayer

from safeq.private import NO_FUSION, expect

# Their public forms are properties, which would add Python calls to every call of a layer.
IN_PLACE = ("_active_adapter", "_disable_adapters")
SHOWS_ADAPTERS = expect(BaseTunerLayer, *IN_PLACE, without=NO_FUSION)
