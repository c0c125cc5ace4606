"""The first code of every Python process under `safeq run`.

Most of them never load a model, and some belong to another environment. So this imports nothing
that Python has not loaded already, and leaves safeq alone until one of `HOOKS` is imported.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # importing typing takes longer than all the rest
if TYPE_CHECKING:
    from typing import Any

# For each module, the function of safeq.cli.run.hooks that gets it once it has been imported.
HOOKS = {
    "transformers.modeling_utils": "load_transformers_models",
    "trl.trainer.utils": "keep_trls_models_quantized",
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
            import safeq.cli.run.hooks as hooks
        except ModuleNotFoundError as error:
            if str(error.name).partition(".")[0] != "safeq":
                raise
            if not self.warned:
                message = "cannot import safeq, so its models do not run on safeq."
                print(f"safeq run: {sys.executable} {message}", file=sys.stderr)
            self.warned = True
        else:
            getattr(hooks, HOOKS[module.__name__])(module)


if __name__ == "sitecustomize":  # and not imported as a part of safeq
    sys.meta_path.insert(0, Finder())

    # Give way to the user's own sitecustomize. If there is none, Python expects this ImportError.
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    del sys.modules[__name__]
    __import__(__name__)
