"""What the merges of `safeq merge` keep of a weak fine-tune, also after llama.cpp's Q8_0.

Every model is evaluated in float32, so that only the rounding of its weights shows.
"""

import copy
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import peft
import torch
from transformers import AutoModelForCausalLM

import safeq
from benchmarks.quality import dpo, finetune
from safeq.merging.offline import merge_checkpoint

LEAST_MARGIN = 0.95
DEFAULT = "merge onto the 16-bit original"
Q8_0 = ", in Q8_0"


class Route(NamedTuple):
    label: str
    base: str  # what its margin is taken over: "nf4" or "original"
    model: Any  # dense, in float32
    reported: dict[str, Any]  # what the command has said of it
    gguf_from: torch.dtype | None = None  # its files' dtype, if it also goes through Q8_0


def routes(name: str, adapter: Path, folder: Path) -> Iterator[Route]:
    def by_command(label: str, base: str, **options: Any) -> Route:
        outcome = merge_checkpoint(name, adapter, folder / label, **options)
        reported = {"noise": outcome.noise, "warnings": [f.code for f in outcome.findings]}
        model = AutoModelForCausalLM.from_pretrained(folder / label, device_map="cpu")
        gguf_from = None if "quantized" in options else model.dtype
        return Route(label, base, _widened(model), reported, gguf_from)

    yield by_command(DEFAULT, "original")
    original = AutoModelForCausalLM.from_pretrained(name)
    nearest = peft.PeftModel.from_pretrained(original, adapter).merge_and_unload()
    yield Route("peft's merge onto the 16-bit original", "original", _widened(nearest), {})
    yield by_command("dense merge", "nf4", trained_on="nf4-double")
    yield by_command("dense merge in float16", "nf4", trained_on="nf4-double", dtype=torch.float16)
    yield by_command("4-bit merge", "nf4", trained_on="nf4-double", quantized=True)


def _widened(model: Any) -> Any:
    return safeq.merge(model, dtype=torch.float32)


@torch.no_grad()
def through_q8_0(model: Any, saved_in: torch.dtype) -> Any:
    """Give each matrix the values that llama.cpp's own quantizer leaves of it."""
    import gguf  # nothing else needs it

    kind = gguf.GGMLQuantizationType.Q8_0
    for matrix in (p for p in model.parameters() if p.dim() == 2):
        saved = matrix.to(saved_in).float().numpy()
        matrix.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(saved, kind), kind)))
    return model


class Base:
    """A base model, with and without the adapter, to compare its merges with."""

    def __init__(self, name: str, kind: str, adapter: Path, text: finetune.Text) -> None:
        if kind == "nf4":
            model = _widened(safeq.load(name, device_map="cpu"))
        else:
            model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tuned = peft.PeftModel.from_pretrained(model, adapter)
        self.text, self.exact = text, dpo.held_out(tuned, text)
        self.changes = {
            f"{path}.weight": layer.get_delta_weight("default").detach()
            for path, layer in model.named_modules()
            if hasattr(layer, "get_delta_weight")
        }
        self.model = tuned.unload()
        self.bare = dpo.held_out(self.model, text)

    def figures(self, model: Any, gguf_from: torch.dtype | None = None) -> dict[str, float]:
        """With `gguf_from`, the model and the base go through Q8_0, from files in that dtype."""
        base, bare = self.model, self.bare
        if gguf_from:
            base, model = (through_q8_0(copy.deepcopy(m), gguf_from) for m in (base, model))
            bare = dpo.held_out(base, self.text)
        scores, before, after = (
            dpo.held_out(model, self.text),
            base.state_dict(),
            model.state_dict(),
        )
        found = sum(((after[key] - before[key]) * d).sum() for key, d in self.changes.items())
        return {
            "kept": float(found / sum(d.square().sum() for d in self.changes.values())),
            "margin": dpo.margin(scores, bare) / dpo.margin(self.exact, self.bare),
            "kl": finetune.divergence(self.exact.log_p, scores.log_p),
        }


def measure(name: str, adapter: Path, text: finetune.Text, folder: Path) -> dict[str, Any]:
    bases = {kind: Base(name, kind, adapter, text) for kind in ("original", "nf4")}
    results: dict[str, Any] = {
        f"{kind} alone": {
            "kl": finetune.divergence(base.exact.log_p, base.bare.log_p),
            "margin_with_the_adapter": dpo.margin(base.exact, base.bare),
        }
        for kind, base in bases.items()
    }
    for label, kind, model, reported, gguf_from in routes(name, adapter, folder):
        rows = {label: bases[kind].figures(model) | reported}
        if gguf_from:
            rows[label + Q8_0] = bases[kind].figures(model, gguf_from)
        for key, row in rows.items():
            shares = f"kept {row['kept']:4.0%}  margin {row['margin']:4.0%}"
            print(f"{key:52} {shares}  KL {row['kl']:.5f}", flush=True)
        results |= rows
    return results


def run(name: str, text: finetune.Text, adapter: Path | None) -> tuple[dict[str, Any], bool]:
    """The results, and whether they meet the target. An `adapter` that exists is not trained."""
    with tempfile.TemporaryDirectory() as folder:
        adapter = adapter or Path(folder, "adapter")
        dpo.save_adapter(name, text, adapter)
        found = measure(name, adapter, text, Path(folder))
    met = min(found[DEFAULT + form]["margin"] for form in ("", Q8_0)) >= LEAST_MARGIN
    print(f"{DEFAULT}: at least {LEAST_MARGIN:.0%} of the margin{'' if met else ' MISSED'}")
    return {"steps": dpo.STEPS, "rate": dpo.RATE, "routes": found}, met
