"""What `patch`'s `matmul` option costs in accuracy. It runs on a CPU, where every call takes it.

Exit code 1 if a target was missed.
"""

import argparse
import copy
import json
import sys
from pathlib import Path
from typing import Any

import peft
import torch
from torch import Tensor

import safeq
from benchmarks.quality import finetune
from benchmarks.records import RESULTS, describe_machine
from safeq.options import Matmul

CPU = torch.device("cpu")
OPTIONS: tuple[Matmul | None, ...] = (None, "int8-backward", "int8")
MOST_GRADIENT_ERROR, MOST_DIVERGENCE, MOST_LOSS_GAP = 0.05, 0.008, 0.005


def gradient(model: Any, rows: Tensor) -> Tensor:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    loss = model(rows, labels=rows, use_cache=False).loss
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, trained)])


def errors(model: Any, rows: Tensor) -> dict[str, dict[str, dict[str, float]]]:
    """Each option's distance from float32 arithmetic on the same weights, by activations' dtype."""
    wide = peft.prepare_model_for_kbit_training(copy.deepcopy(model), False)
    for parameter, original in zip(wide.parameters(), model.parameters(), strict=True):
        parameter.requires_grad = original.requires_grad
    exact = copy.deepcopy(wide)
    for module in exact.modules():
        if hasattr(module, "compute_dtype"):
            module.compute_dtype = torch.float32
    safeq.patch(exact)
    log_p, wanted = finetune.log_probabilities(exact, rows), gradient(exact, rows[:4])

    def distances(model: Any, matmul: Matmul | None) -> dict[str, float]:
        safeq.patch(model, matmul=matmul)
        return {
            "kl": finetune.divergence(log_p, finetune.log_probabilities(model, rows)),
            "gradient_error": float((gradient(model, rows[:4]) - wanted).norm() / wanted.norm()),
        }

    return {
        activations: {str(matmul): distances(variant, matmul) for matmul in OPTIONS}
        for activations, variant in (("float32", wide), ("bfloat16", model))
    }


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.quality.matmul", description=__doc__
    )
    parser.add_argument("--model", default=finetune.MODEL, help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=200, help="default: %(default)s")
    parser.add_argument("--output", type=Path, default=RESULTS / "quality" / "matmul.json")
    options = parser.parse_args()
    text = finetune.Text.of_python_manual(options.model, CPU)
    results: dict[str, Any] = {"machine": describe_machine(CPU), "model": options.model}
    results |= {"steps": options.steps, "held_out_loss": {}}

    def record(**more: Any) -> None:
        results.update(more)
        options.output.parent.mkdir(parents=True, exist_ok=True)
        options.output.write_text(json.dumps(results, indent=1) + "\n")
        print(more, flush=True)

    def held_out_loss(model: Any) -> float:
        safeq.patch(model)  # the adapter is judged as it will be used, in 16 bits
        return finetune.loss(finetune.log_probabilities(model, text.held_out), text.held_out)

    new = finetune.adapted(options.model, CPU, dtype=torch.bfloat16)
    record(loss_before=held_out_loss(new), errors_before=errors(new, text.held_out))
    for matmul in OPTIONS:
        model = copy.deepcopy(new)
        safeq.patch(model, matmul=matmul)
        finetune.train(model, text, options.steps)
        record(held_out_loss=results["held_out_loss"] | {str(matmul): held_out_loss(model)})
        if matmul is None:
            record(errors_after=errors(model, text.held_out))

    # With bfloat16 activations, 16-bit products are already further off than the targets allow.
    both = results["errors_before"]["float32"], results["errors_after"]["float32"]
    backward = max(found["int8-backward"]["gradient_error"] for found in both)
    figures = {
        "int8-backward, gradient error": (backward, MOST_GRADIENT_ERROR),
        "int8, KL": (max(found["int8"]["kl"] for found in both), MOST_DIVERGENCE),
    }
    usual, *losses = results["held_out_loss"].values()
    for matmul, loss in zip(OPTIONS[1:], losses, strict=True):
        figures[f"{matmul}, held-out loss from 16 bits"] = abs(loss / usual - 1), MOST_LOSS_GAP
    for name, (figure, most) in figures.items():
        print(f"{name}: {figure:.4f}, at most {most}{'' if figure <= most else ' MISSED'}")
    return int(any(figure > most for figure, most in figures.values()))


if __name__ == "__main__":
    sys.exit(main())
