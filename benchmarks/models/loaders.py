"""A model, loaded and adapted as each contender's users would do it."""

from typing import Any

import peft
import torch
import transformers
from bitsandbytes.nn.parametrize import replace_parameter_4bit
from torch.nn.utils import parametrize

import safeq
from benchmarks import contenders
from benchmarks.contenders import EXPERTS4BIT, PARAMETRIZED, UNSLOTH
from benchmarks.models import checkpoints
from benchmarks.models.cases import Model

ATTENTION, MLP = ["q_proj", "k_proj", "v_proj", "o_proj"], ["gate_proj", "up_proj", "down_proj"]
STACKS = ["gate_up_proj", "down_proj"]


def build(contender: str, model: Model, device: torch.device) -> Any:
    """The peft model. safeq's is left for the caller to patch, unless `safeq.load` has."""
    if "liger" in contender:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    lora: dict[str, Any] = dict(r=model.rank, lora_alpha=model.rank, lora_dropout=model.dropout)
    lora["target_modules"] = ATTENTION if _has_experts(model) else ATTENTION + MLP
    if "num_experts" in model.sizes and contender != EXPERTS4BIT:
        lora["target_parameters"] = [f"mlp.experts.{stack}" for stack in STACKS]
    checkpointing = "uncheckpointed" not in contender
    with checkpoints.in_memory(model, device, _through_safeq(contender, model)) as folder:
        if contender.startswith(UNSLOTH):
            adapted = _with_unsloth(folder, model, lora, checkpointing)
        else:
            base = load(folder, contender, model, device)
            if checkpointing:
                base.gradient_checkpointing_enable({"use_reentrant": False})
            base.enable_input_require_grads()
            with device:
                adapted = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **lora))
    if all(parameter.is_floating_point() for parameter in adapted.parameters()):
        raise RuntimeError("the loader did not quantize the model")
    if "num_experts" in model.sizes and contender in (contenders.PEFT, PARAMETRIZED, EXPERTS4BIT):
        for block in adapted.get_base_model().model.layers:
            _convert_experts(block.mlp, contender, model.rank)
    generator = torch.Generator(device).manual_seed(1)
    for name, parameter in sorted(adapted.named_parameters()):
        if "lora_" in name:
            parameter.data.normal_(std=0.01 if "lora_A" in name else 0.001, generator=generator)
    return adapted


def load(folder: str, contender: str, model: Model, device: torch.device) -> Any:
    options: dict[str, Any] = dict(dtype=getattr(torch, model.dtype), device_map={"": device})
    options["use_kernels"] = False  # or results would depend on the network, and fail without it
    if model.format == "nf4":
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=model.dtype,
        )
    if _through_safeq(contender, model):
        return safeq.load(folder, **options)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    contenders.set_repacking(loaded, contender)
    return loaded


def _through_safeq(contender: str, model: Model) -> bool:
    return contenders.is_ours(contender) and _has_experts(model)


def _has_experts(model: Model) -> bool:
    return bool(model.sizes.keys() & {"num_experts", "num_local_experts"})


def set_mode(model: Any, contender: str, training: bool) -> None:
    model.train(training)
    if contender.startswith(UNSLOTH):
        model.for_training() if training else model.for_inference()
    elif contender == EXPERTS4BIT and model.device.type == "cuda":
        import experts4bit_qlora as peer

        peer.disable_fast_train(model)
        peer.disable_fast(model)
        if not (peer.enable_fast_train(model, dgrad=True) if training else peer.enable_fast(model)):
            raise RuntimeError("its fused kernels are off: install grouped-nf4-gemm")


def _with_unsloth(folder: str, model: Model, lora: dict[str, Any], checkpointing: bool) -> Any:
    loader = contenders.unsloth().FastLanguageModel
    options = {} if checkpointing else {"use_gradient_checkpointing": False}
    base, _tokenizer = loader.from_pretrained(
        folder,
        max_seq_length=checkpoints.LONGEST,
        dtype=torch.bfloat16,
        load_in_4bit=model.format == "nf4",  # double-quantized NF4
        load_in_8bit=model.format == "int8",
        fix_tokenizer=False,
        offload_embedding=False,  # or the other processes' memory could sway it
        **options,
    )
    return loader.get_peft_model(base, **lora, **options)


def _convert_experts(mlp: Any, contender: str, rank: int) -> None:
    """From experts that transformers left dense, and that all blocks still share."""
    if contender == EXPERTS4BIT:
        from experts4bit_qlora import Experts4bit, ExpertsLoRA

        packed = Experts4bit.from_float(*(getattr(mlp.experts, stack).data for stack in STACKS))
        mlp.experts = ExpertsLoRA(packed, r=rank, alpha=rank).to(mlp.gate.weight.device)
        return
    experts = mlp.experts.get_base_layer()
    for wrapper in (mlp.experts, mlp.experts.base_layer):
        stack = wrapper.parameter_name
        if contender == PARAMETRIZED:
            replace_parameter_4bit(experts, stack, compress_statistics=True)
            parametrize.register_parametrization(experts, stack, _Folded(wrapper), unsafe=True)
            wrapper.forward = experts.__call__
        else:
            getattr(experts, stack).data = getattr(experts, stack).data.clone()


class _Folded(torch.nn.Module):
    """peft's W + B A. On a parametrized stack, peft itself adds the adapter too often or never."""

    def __init__(self, wrapper: Any) -> None:
        super().__init__()
        self.factors = lambda: expert_factors(wrapper)

    def forward(self, stack: torch.Tensor) -> torch.Tensor:
        A, B = self.factors()
        return torch.baddbmm(stack, B.to(stack.dtype), A.to(stack.dtype))


def expert_factors(wrapper: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Views of peft's A as [experts, rank, in] and of its B as [experts, out, rank]."""
    A, B, count = wrapper.lora_A.default.weight, wrapper.lora_B.default.weight, wrapper.num_experts
    return A.unflatten(0, (count, -1)), B.unflatten(1, (-1, count)).permute(2, 0, 1)
