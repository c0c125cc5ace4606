"""Things that happen to a layer's state, by whether the weight can still be known afterwards."""

import copy

import bitsandbytes as bnb
import torch
from torch import nn

from tests.builders import exact_scales, quantized_layer


def tile(matrix, layout):
    """A matrix in a cuBLASLt layout, by the offset formulas rather than safeq's permutations."""
    multiple = {"col32": 1, "col_turing": 8, "col_ampere": 32}[layout]
    height, width = -(-matrix.shape[0] // multiple) * multiple, -(-matrix.shape[1] // 32) * 32
    r, c = (torch.arange(size, device=matrix.device) for size in matrix.shape)
    r = r[:, None]
    inner = {
        "col32": 32 * r + c % 32,
        "col_turing": 256 * (r // 8) + 128 * (r % 2) + 16 * (c % 32 // 4) + r % 8 // 2 * 4 + c % 4,
        "col_ampere": 1024 * (r // 32) + r % 8 // 2 * 256 + r % 32 // 8 * 64 + r % 2 * 32 + c % 32,
    }[layout]
    buffer = matrix.new_zeros(height * width)
    buffer[32 * height * (c // 32) + inner] = matrix
    return buffer.view(height, width)


def edit(path, change):
    """Replace the attribute at a dotted path by `change(its value)`, or by a constant."""

    def apply(layer):
        *parents, name = path.replace("qs", "weight.quant_state").split(".")
        owner = layer
        for parent in parents:
            owner = getattr(owner, parent)
        setattr(owner, name, change(getattr(owner, name)) if callable(change) else change)

    return apply


def together(*steps):
    return lambda layer: [step(layer) for step in steps]


def as_list(state):
    second = state.state2
    nesting = second and [state.offset, [second.absmax, second.code, second.blocksize, False]]
    return [state.absmax, state.shape, state.dtype, state.blocksize, nesting, state.quant_type]


def denest(layer):
    state = layer.weight.quant_state
    state.absmax = exact_scales(state).float()


def repack(layer):
    state = layer.weight.quant_state
    layer.weight.data, _ = bnb.functional._convert_weight_packed_for_cpu(layer.weight.data, state)


def repack_and_save(layer):
    repack(layer)
    bnb.nn.Linear4bit._save_to_state_dict(layer, {}, "", False)


def rewrap(layer):
    layer.weight = nn.Parameter(layer.weight.data, requires_grad=False)


def requantize(layer):
    packed = layer.weight.data.view(-1).view(torch.bfloat16).view(-1, 1)
    layer.weight = bnb.nn.Params4bit(packed.cpu(), quant_type="nf4").to(packed.device)


def poison(tensor):
    tensor.view(-1)[-1] = float("nan")
    return tensor


def other(kind, layer):
    return quantized_layer(kind, layer.weight.device, seed=7).weight


def swap_state(layer):
    layer.weight.quant_state = layer.quant_state = copy.deepcopy(other("nf4", layer).quant_state)


unnest = together(edit("qs.nested", False), edit("qs.state2", None), edit("qs.offset", None))

RECOVERABLE = {
    "state on the module": ("nf4_nested", edit("qs", None)),
    "plain parameter": ("nf4_nested", rewrap),
    "list": ("fp4", edit("qs", as_list)),
    "nested list": ("nf4_nested", edit("qs", as_list)),
    "half scales": ("nf4", edit("qs.absmax", torch.Tensor.half)),
    "strided scales": ("nf4", edit("qs.absmax", lambda t: t.repeat_interleave(2)[::2])),
    "scales on the cpu": ("nf4", edit("qs.absmax", torch.Tensor.cpu)),
    "half second level": ("nf4_nested", edit("qs.state2.absmax", torch.Tensor.half)),
    "float indices": ("nf4_nested", edit("qs.absmax", torch.Tensor.bfloat16)),
    "bfloat16 offset": ("nf4_nested", edit("qs.offset", torch.Tensor.bfloat16)),
    "number offset": ("nf4_nested", edit("qs.offset", float)),
    "de-nested": ("nf4_nested", together(denest, unnest)),
    "de-nested, stale flag": ("nf4_nested", denest),
    "nested, flag off": ("nf4_nested", edit("qs.nested", False)),
    "blocksize": ("nf4", edit("qs.blocksize", 128)),
    "both blocksizes": ("nf4", together(edit("qs.blocksize", 128), edit("weight.blocksize", 128))),
    "nested blocksize": ("nf4_nested", edit("qs.state2.blocksize", 64)),
    "shape": ("nf4", edit("qs.shape", torch.Size([192, 128]))),
    "quant_type": ("nf4", edit("qs.quant_type", "fp4")),
    "other codebook": (
        "fp4",
        edit("qs.code", lambda t: bnb.functional.get_4bit_type("nf4", t.device)),
    ),
    "bfloat16 codebook": ("nf4", edit("qs.code", torch.Tensor.bfloat16)),
    "no dtype": ("nf4", edit("qs.dtype", None)),
    "bytes cast by value": ("nf4", edit("weight.data", torch.Tensor.half)),
    "widened storage": ("nf4_bf16store", edit("weight.data", torch.Tensor.float)),
    "bytes in a row": ("nf4", edit("weight.data", torch.Tensor.t)),
    "repacked": ("nf4", repack),
    "repacked, nested": ("nf4_nested", repack),
    "repacked and saved": ("nf4", repack_and_save),
    "cleared CB": ("int8", edit("weight.CB", None)),
    "half SCB": ("int8", edit("weight.SCB", torch.Tensor.half)),
    "plain int8 parameter": ("int8_warm", rewrap),
    "integers as floats": ("int8", edit("weight.data", torch.Tensor.half)),
    "has_fp16_weights flag": ("int8_warm", edit("state.has_fp16_weights", True)),
}

FATAL = {
    "no state": ("nf4", together(edit("qs", None), edit("quant_state", None)), "missing-state"),
    "state is text": ("nf4", edit("qs", "nf4"), "invalid-state"),
    "short list": ("nf4", edit("qs", lambda s: as_list(s)[:3]), "invalid-state"),
    "half of the scales": ("nf4", edit("qs.absmax", lambda t: t[:96]), "wrong-size"),
    "no scales": ("nf4", edit("qs.absmax", lambda t: t[:0]), "wrong-size"),
    "scales on meta": ("nf4", edit("qs.absmax", lambda t: t.to("meta")), "on-meta"),
    "nan scale": ("nf4", edit("qs.absmax", poison), "bad-scales"),
    "zeroed scales": ("nf4", edit("qs.absmax", torch.Tensor.zero_), "bad-scales"),
    "negative scales": ("nf4", edit("qs.absmax", torch.neg), "bad-scales"),
    "nan in second level": ("nf4_nested", edit("qs.state2.code", poison), "bad-scales"),
    "zeroed offset": ("nf4_nested", edit("qs.offset", torch.zeros_like), "bad-scales"),
    "no state2": ("nf4_nested", edit("qs.state2", None), "missing-state"),
    "no state2, flag off": ("nf4_nested", unnest, "missing-state"),
    "no offset": ("nf4_nested", edit("qs.offset", None), "missing-state"),
    "transposed shape": ("nf4", edit("qs.shape", torch.Size([128, 96])), "invalid-state"),
    "shard": ("nf4", edit("weight.data", lambda t: t[: len(t) // 2]), "wrong-size"),
    "storage cast": ("nf4_bf16store", edit("weight.data", torch.Tensor.half), "cast-bytes"),
    "storage cast and back": (
        "nf4_bf16store",
        edit("weight.data", lambda t: t.half().bfloat16()),
        "cast-bytes",
    ),
    "quantized twice": ("nf4_nested", requantize, "requantized"),
    "no SCB": ("int8", edit("weight.SCB", None), "missing-state"),
    "reset state": ("int8_warm", lambda layer: layer.state.reset_grads(), "missing-state"),
    "short SCB": ("int8", edit("weight.SCB", lambda t: t[:-1]), "wrong-size"),
    "nan in SCB": ("int8_warm", edit("state.SCB", poison), "bad-scales"),
    "SCB of integers": ("int8", edit("weight.SCB", lambda t: t * 0 + 127), "requantized"),
    "floats copied in": ("int8", edit("weight.data", torch.zeros_like), "invalid-state"),
}

# Well-formed, so that only a layer that knew the weight before can tell.
FOREIGN = {
    "state": ("nf4", swap_state),
    "bytes": ("nf4", lambda layer: setattr(layer.weight, "data", other("nf4", layer).data)),
    "SCB": ("int8", lambda layer: setattr(layer.weight, "SCB", other("int8", layer).SCB)),
    "integers": ("int8", lambda layer: setattr(layer.weight, "data", other("int8", layer).data)),
}
