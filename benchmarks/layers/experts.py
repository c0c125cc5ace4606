"""One contender's side of an experts benchmark: one block's experts, given their routing."""

import itertools
import statistics
from typing import Any

import torch
from torch.nn.functional import silu

from benchmarks import contenders, timers
from benchmarks.layers import bench, checks
from benchmarks.layers.cases import Case
from benchmarks.models import checkpoints, loaders
from benchmarks.models.cases import MODELS
from safeq import backends
from safeq.cli.peak_memory import added_memory

ROUTINGS = 16  # taken in turn, so that a few tokens' experts do not stay in the cache
CHECKED_TOKENS = 4
# Each contender rounds the scales in its own way. The codes are the same for all.
TOLERANCE = 0.04


class ExpertBench:
    def __init__(self, contender: str, device: torch.device) -> None:
        self.contender, self.device = contender, device
        self._built: tuple[int, int, int] | None = None

    def prepare(self, case: Case) -> dict[str, Any]:
        """Make `sample` time this case. Returns its error, its memory, and what ran."""
        self._build(case)
        self.case, self.training = case, case.group == "experts-training"
        loaders.set_mode(self.model, self.contender, self.training)
        torch.manual_seed(0)
        self.x, self.dy = torch.randn(2, case.rows, case.in_features, device=self.device).bfloat16()
        scores = torch.rand(ROUTINGS, case.rows, self.config.num_experts, device=self.device)
        weights, index = scores.topk(self.config.num_experts_per_tok)
        routings = list(zip(index, weights.softmax(-1).bfloat16(), strict=True))
        self.routings = itertools.cycle(routings)
        results: list[torch.Tensor] = []
        if self.device.type == "cuda":
            self._call(*routings[0])  # compiling and autotuning allocate too
        with backends.record() as launched:
            peak = added_memory(lambda: results.extend(self._call(*routings[0])), self.device)
        some = slice(None, None, max(case.rows // CHECKED_TOKENS, 1))
        expected = self._expect(*(tensor[some] for tensor in (self.x, self.dy, *routings[0])))
        error = checks.verify([result[some] for result in results], expected, TOLERANCE, 0.0)
        return dict(error=error, peak_gib=peak, facts=bench.kernels(launched))

    def sample(self) -> float:
        """Wall time, since some peers read the routing back, which no CUDA graph can hold."""
        times: list[float] = []
        while sum(times) < timers.HostTimer.SAMPLE_SECONDS * 1e6:
            times.append(timers.stopwatch(lambda: self._call(*next(self.routings)), self.device))
        return statistics.median(times)

    def _call(self, index: torch.Tensor, weights: torch.Tensor) -> list[torch.Tensor]:
        """The output and, in training, the input's gradient."""
        x, weights = (t.detach().requires_grad_(self.training) for t in (self.x, weights))
        with torch.set_grad_enabled(self.training), bench.autocast(self.case, self.device):
            output = self.layer(x, index, weights)
        if not self.training:
            return [output]
        trained = [p for p in self.layer.parameters() if p.requires_grad]
        dx, *_ = torch.autograd.grad(output, [x, weights, *trained], self.dy.to(output.dtype))
        return [output.detach(), dx]

    def _build(self, case: Case) -> None:
        """A model of one block, so that each contender sets its experts up as for its users."""
        if self._built == (key := (case.in_features, case.out_features, case.rank)):
            return
        sizes = dict(hidden_size=key[0], moe_intermediate_size=key[1], vocab_size=512)
        a3b = MODELS["A3B"]
        block = a3b._replace(sizes=a3b.sizes | sizes | {"num_hidden_layers": 1}, rank=case.rank)
        self.model = loaders.build(self.contender, block, self.device)
        self.config, self.layer = (
            self.model.config,
            self.model.get_base_model().model.layers[0].mlp.experts,
        )
        self.stacks = checkpoints.expert_windows(self.config, self.device)
        self.factors = self._factors()
        torch.manual_seed(0)
        for A, B in self.factors.values():
            # The adapter's term is a third of the product, so that leaving it out fails the check.
            A.data.copy_(torch.randn(A.shape, device=self.device) * 0.02)
            B.data.copy_(torch.randn(B.shape, device=self.device) * 0.33 * case.rank**-0.5)
        self._built = key

    def _factors(self) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
        """A and B of each stack, with the expert first."""
        if self.contender == contenders.EXPERTS4BIT:
            return {
                "gate_up_proj": (self.layer.gate_up_lora_A, self.layer.gate_up_lora_B),
                "down_proj": (self.layer.down_lora_A, self.layer.down_lora_B),
            }
        wrappers = [module for module in self.layer.modules() if hasattr(module, "parameter_name")]
        return {wrapper.parameter_name: loaders.expert_factors(wrapper) for wrapper in wrappers}

    def _expect(
        self, x: torch.Tensor, dy: torch.Tensor, index: torch.Tensor, weights: torch.Tensor
    ) -> list[checks.Expected]:
        def project(stack: str, expert: int, row: torch.Tensor) -> torch.Tensor:
            A, B = (factor[expert].float() for factor in self.factors[stack])
            return self.stacks[stack][expert].float() @ row + B @ (A @ row)

        def apply(expert: int, row: torch.Tensor) -> torch.Tensor:
            gate, up = project("gate_up_proj", expert, row).chunk(2)
            return project("down_proj", expert, silu(gate) * up)

        x = x.float().requires_grad_()
        output = torch.stack(
            [
                shares.float() @ torch.stack([apply(expert, row) for expert in chosen])
                for row, chosen, shares in zip(x, index.tolist(), weights, strict=True)
            ]
        )
        (dx,) = torch.autograd.grad(output, x, dy.float())
        expected = [checks.Expected("output", output.detach()), checks.Expected("dX", dx)]
        return expected if self.training else expected[:1]
