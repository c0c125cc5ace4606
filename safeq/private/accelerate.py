"""accelerate's private names: what it leaves on a module that it places or offloads."""

from safeq.private import NO_GRAPHS, NO_MERGE, expect_in_source

HOOK = "_hf_hook"
OLD_FORWARD = "_old_forward"  # the forward that the hook wraps
IN_PLACE = ()

_UNFUSED = "Layers with accelerate's hooks are not fused."
expect_in_source("accelerate", "hooks.py", HOOK, without=f"{_UNFUSED} {NO_GRAPHS} {NO_MERGE}")
expect_in_source("accelerate", "hooks.py", OLD_FORWARD, without=_UNFUSED)
