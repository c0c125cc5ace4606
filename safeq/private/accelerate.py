"""accelerate's private names: what it leaves on a module that it places or offloads."""

HOOK = "_hf_hook"
OLD_FORWARD = "_old_forward"  # the forward that the hook wraps
IN_PLACE = ()
