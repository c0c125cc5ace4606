"""The first code of every Python process under `safeq run`.

Most of them never load a model, and some belong to another environment. So this imports nothing
that Python has not loaded already, and leaves safeq alone until one of `HOOKS` is imported.
"""

from __future__ import annotations

import atexit
import os
import sys

TYPE_CHECKING = False  # importing typing takes longer than all the rest
if TYPE_CHECKING:
    from typing import Any

# For each module, the function of safeq.running.hooks that gets it once it has been imported.
HOOKS = {
    "transformers.modeling_utils": "load_transformers_models",
    "diffusers.models.modeling_utils": "patch_diffusers_models",
    "diffusers.loaders.single_file_model": "patch_single_files",
    "safeq.patching": "patch_with_flags",
}


class Finder:
    """Lets the other finders find a module, and calls its hook after its code has run."""

    warned = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in HOOKS:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (f.find_spec(name, path, target) for f in later if hasattr(f, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_hook(module: Any) -> None:
            execute(module)
            if module.__name__ == name:  # an archive has one loader for all its modules
                self.hook(module)

        spec.loader.exec_module = execute_and_hook
        return spec

    def hook(self, module: Any) -> None:
        try:
            from safeq.running import hooks
        except ModuleNotFoundError as error:
            if error.name not in ("safeq", "safeq.running"):
                raise
            if not self.warned:
                say(f"{sys.executable} cannot import safeq, so its models do not run on safeq.")
            self.warned = True
        else:
            getattr(hooks, HOOKS[module.__name__])(module)


def say(message: str) -> None:
    print(f"safeq run: {message}", file=sys.stderr)


def say_if_unused(marker: str) -> None:
    """Only the process that `safeq run` became holds the marker: see safeq.running.environment."""
    crashed = hasattr(sys, "last_value")  # the traceback says more
    ours = marker.startswith(f"/proc/{os.getpid()}/") and os.path.exists(marker)
    if ours and not crashed and not os.path.getsize(marker):
        say("no bitsandbytes model was loaded, so safeq had nothing to run.")


if __name__ == "sitecustomize":  # and not imported as a part of safeq
    sys.meta_path.insert(0, Finder())
    if os.environ.get("RANK", "0") == "0":
        atexit.register(say_if_unused, os.environ.get("SAFEQ_RUN_MARKER", "").partition(" ")[0])

    # Give way to the user's own sitecustomize. If there is none, Python expects this ImportError.
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    del sys.modules[__name__]
    __import__(__name__)
