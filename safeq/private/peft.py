"""peft's private names."""

# Their public forms are properties, which would add Python calls to every call of a layer.
IN_PLACE = ("_active_adapter", "_disable_adapters")
