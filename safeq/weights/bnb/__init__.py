"""The only package that knows bitsandbytes' classes, attributes and state-dict keys."""
