"""What each way of shipping a QLoRA fine-tune keeps of it. Every model is saved and loaded again.

Exit code 1 if a target was missed.
"""

import argparse
import copy
import json
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peft
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

import safeq
from benchmarks.quality import finetune, weak_merge
from benchmarks.records import RESULTS, describe_machine
from safeq.weights import quantized_layers

CPU = torch.device("cpu")
OURS = "4-bit merge, loaded by stock"
LEAST_KEPT, LEAST_GAIN = 0.95, 0.8


def routes(tuned: Any, name: str, folder: Path) -> Iterator[tuple[str, Any]]:
    """Each way's name, and the model that its user ends up with."""
    nf4 = {"quantization_config": tuned.config.quantization_config}

    def by_stock(source: str | Path, **options: Any) -> Any:
        return AutoModelForCausalLM.from_pretrained(source, device_map="cpu", **options)

    def saved(model: Any, label: str) -> Path:
        model.save_pretrained(folder / label)
        return folder / label

    yield OURS, by_stock(saved(safeq.merge(copy.deepcopy(tuned), quantized=True), "4-bit"))
    adapter = saved(tuned, "adapter")
    pefts = peft.PeftModel.from_pretrained(by_stock(name, **nf4), adapter).merge_and_unload()
    yield "peft's 4-bit merge", by_stock(saved(pefts, "peft"))

    dense = saved(safeq.merge(copy.deepcopy(tuned)), "dense")
    yield "dense merge", by_stock(dense)
    yield "dense merge, quantized by stock", by_stock(dense, **nf4)
    yield "dense merge, quantized by safeq.load", safeq.load(dense, device_map="cpu")

    onto = safeq.merge(peft.PeftModel.from_pretrained(by_stock(name), adapter))
    original = saved(onto, "original")
    yield "merge onto the 16-bit original", by_stock(original)
    yield "merge onto the 16-bit original, quantized by stock", by_stock(original, **nf4)


def weight_of(layer: Any) -> Tensor:
    dense = type(layer) is torch.nn.Linear
    return layer.weight.detach().float() if dense else safeq.dequantize(layer, torch.float32)


@torch.no_grad()
def share_kept(tuned: Any, model: Any) -> float:
    """The weights' change from the NF4 base, projected on the adapter's."""
    found = wanted = 0.0
    layer: Any
    for name, layer in tuned.get_base_model().named_modules():
        if hasattr(layer, "get_delta_weight"):
            change = layer.get_delta_weight("default").float()
            moved = weight_of(model.get_submodule(name)) - weight_of(layer.base_layer)
            found += float((moved * change).sum())
            wanted += float(change.square().sum())
    return found / wanted


def measure(tuned: Any, name: str, rows: Tensor) -> dict[str, dict[str, Any]]:
    exact = finetune.log_probabilities(tuned, rows)
    with tuned.disable_adapter():
        bare = finetune.log_probabilities(tuned, rows)
    best, worst = finetune.loss(exact, rows), finetune.loss(bare, rows)

    def figures(log_p: Tensor, kept: float, findings: list[str]) -> dict[str, Any]:
        loss, kl = finetune.loss(log_p, rows), finetune.divergence(exact, log_p)
        gain = (worst - loss) / (worst - best)
        return {"kept": kept, "loss": loss, "gain": gain, "kl": kl, "errors": findings}

    results = {"with its adapter": figures(exact, 1, []), "the base alone": figures(bare, 0, [])}
    del bare
    with tempfile.TemporaryDirectory() as folder:
        for label, model in routes(tuned, name, Path(folder)):
            errors = [f.code for f in safeq.check(model).findings if f.code == "erased-merge"]
            for _, layer in quantized_layers(model):
                layer.support_avx512bf16_for_cpu = False  # or stock rounds the scales to bfloat16
            kept = share_kept(tuned, model)
            results[label] = figures(finetune.log_probabilities(model, rows), kept, errors)
    return results


def strong(name: str, text: finetune.Text, steps: int) -> tuple[dict[str, Any], bool]:
    """The results, and whether they meet the target."""
    tuned = finetune.adapted(name, CPU)
    finetune.train(tuned, text, steps)
    found = measure(tuned, name, text.held_out)
    for label, row in found.items():
        print(
            f"{label:52} kept {row['kept']:4.0%}  loss {row['loss']:.3f}  gain {row['gain']:4.0%}  "
            f"KL {row['kl']:.3f}  {' '.join(row['errors'])}"
        )
    met = found[OURS]["kept"] >= LEAST_KEPT and found[OURS]["gain"] >= LEAST_GAIN
    print(f"{OURS}: at least {LEAST_KEPT:.0%} and {LEAST_GAIN:.0%}{'' if met else ' MISSED'}")
    return {"steps": steps, "routes": found}, met


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality.merge", description=__doc__)
    parser.add_argument("--only", choices=["strong", "weak"], help="one of the two fine-tunes")
    parser.add_argument("--model", default=finetune.MODEL, help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=200, help="of the strong one; default: 200")
    parser.add_argument("--adapter", type=Path, help="keep the weak one here, or reuse it")
    parser.add_argument("--output", type=Path, default=RESULTS / "quality" / "merge.json")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*rounding errors")  # peft's, for each layer
    text = finetune.Text.of_python_manual(options.model, CPU)
    runs = {
        "strong": lambda: strong(options.model, text, options.steps),
        "weak": lambda: weak_merge.run(options.model, text, options.adapter),
    }
    results = json.loads(options.output.read_text()) if options.output.exists() else {}
    options.output.parent.mkdir(parents=True, exist_ok=True)
    missed = False
    for label in [options.only] if options.only else runs:
        found, met = runs[label]()
        results[label] = {"machine": describe_machine(CPU), "model": options.model} | found
        options.output.write_text(json.dumps(results, indent=1) + "\n")
        missed |= not met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
