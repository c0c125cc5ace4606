"""Parents that use a linear layer's `.weight` in place of calling the layer.

Once that weight is quantized they get its packed bytes, and no adapter on the layer takes part.
The table below has those of transformers, diffusers and torch. Code from anywhere else is judged by
what it does: see repairs/first_call.py.
"""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from peft.tuners import lora
from torch import nn
from transformers.pytorch_utils import Conv1D

from safeq.nn.libraries import defining_module
from safeq.nn.swap import base_of
from safeq.private.diffusers import ACE_STEP_QUANTIZER
from safeq.weights.bnb.layers import sharers

_LIBRARIES = ("transformers", "diffusers", "torch.")  # the first includes the Hub's remote code


class Read(NamedTuple):
    """One use of a layer's weight by a parent."""

    layer: nn.Module  # as the parent holds it, which may be inside an adapter layer
    reader: str  # the parent's class
    values: bool  # False if only the dtype is taken
    always: bool  # False if only some calls reach it


# For each layer that a first call was seen to read: the rest of its `Read`.
seen_reads: weakref.WeakKeyDictionary[nn.Module, tuple[str, bool, bool]]
seen_reads = weakref.WeakKeyDictionary()


def must_stay_dense(model: nn.Module) -> list[str]:
    """The linear layers that break if quantized: their weight is tied, or a parent reads it.

    It needs no values, so the model may be on the meta device.
    """
    dense = {read.layer for read in weight_reads(model)} | set(sharers(model))
    for module in model.modules():  # transformers ties weights only once it has loaded them
        for pair in vars(module).get("all_tied_weights_keys", {}).items():
            dense.update(_descend(module, key.split(".")[:-1]) for key in pair)
    return [
        name
        for name, module in model.named_modules()
        if module in dense and isinstance(module, nn.Linear | Conv1D)
    ]


def bypassed_lora(model: nn.Module) -> dict[str, Read]:
    """The linear LoRA layers whose parent takes the weight and never calls the layer, by name."""
    reads: dict[Any, Read] = {r.layer: r for r in weight_reads(model) if r.values and r.always}
    return {
        name: reads[module]
        for name, module in model.named_modules()
        if module in reads and isinstance(module, lora.LoraLayer) and module.lora_B
    }


def weight_reads(model: nn.Module) -> Iterator[Read]:
    """Those of the known parents, and those that were seen."""
    for name, module in model.named_modules():
        if name.endswith("base_layer"):
            continue  # peft's layer around a MultiheadAttention adds the adapter before the read
        if (seen := seen_reads.get(base_of(module))) is not None:
            yield Read(module, *seen)
        for kind in type(module).mro() if module._modules else ():
            if kind.__name__ in USES and kind.__module__.startswith(_LIBRARIES):
                yield from _known_reads(module, kind.__name__)
            forward = vars(kind).get("forward")
            if isinstance(forward, FunctionType) and "super" not in own_names(
                inspect.unwrap(forward)
            ):
                break


def _known_reads(parent: nn.Module, kind: str) -> Iterator[Read]:
    for use in USES[kind]:
        for path in use.layers.split():
            layer = _descend(parent, path.split("."))
            linear = layer is not None and isinstance(base_of(layer), nn.Linear | Conv1D)
            if linear and not isinstance(layer, lora.ParamWrapper) and use.when(parent, layer):
                yield Read(layer, kind, use.values, use.always)


def _descend(module: Any, path: list[str]) -> Any:
    """The submodule at `path`, or None."""
    for step in path:
        module = getattr(module, "_modules", {}).get(step)
    return module


def package_of(function: FunctionType) -> str:
    return defining_module(function).partition(".")[0]


def own_names(function: FunctionType) -> set[str]:
    """Its attributes, globals and strings, and the strings that it was made with for `getattr`."""
    names = set(_in_code(function.__code__))
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the cell is empty
            value = cell.cell_contents
            values = value if isinstance(value, tuple | list) else [value]
            names.update(name for name in values if isinstance(name, str))
    return names


@functools.lru_cache(1024)
def _in_code(code: CodeType) -> tuple[str, ...]:
    return (*code.co_names, *_in_constants(code.co_consts))


def _in_constants(constants: tuple[Any, ...]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, CodeType):  # a comprehension or an inner function
            yield from _in_code(constant)
        elif isinstance(constant, tuple):
            yield from _in_constants(constant)
        elif isinstance(constant, str):
            yield constant


class Use(NamedTuple):
    """What a class does with some of its layers."""

    layers: str  # their paths from the parent, separated by spaces
    values: bool = True  # False if an input is only cast to the weight's dtype
    always: bool = True  # False if other paths call the layer
    when: Callable[[Any, Any], bool] = lambda parent, layer: True


def _casts(layers: str, **options: Any) -> Use:
    return Use(layers, values=False, **options)


def _sometimes(layers: str, **options: Any) -> Use:
    return Use(layers, always=False, **options)


def _not_int8(parent: Any, layer: Any) -> bool:
    """T5's feed-forward block, and those that copied it, forget that 4-bit weights are uint8."""
    return layer.weight.dtype != torch.int8


def _in_slices(parent: Any, layer: Any) -> bool:
    return parent.pretraining_tp > 1 and parent.slow_but_exact


def _has_old_kernels(parent: Any, layer: Any) -> bool:
    return hasattr(parent, "cuda_kernels_forward")


def _orders_embeddings(parent: Any, layer: Any) -> bool:
    return parent.config.use_ordered_embeddings


def _not_yet_fixed(parent: Any, layer: Any) -> bool:
    """Later releases dropped the cast, or ask first whether the dtype is a float's."""
    names = own_names(inspect.unwrap(type(parent).forward))
    return "weight" in names and "is_floating_point" not in names


_ROWS = [
    # The weight is multiplied, and the layer is never called.
    ("MambaMixer", Use("dt_proj")),
    ("MultiheadAttention", Use("out_proj")),
    ("WavLMAttention", Use("q_proj k_proj v_proj out_proj")),
    ("HunyuanDiTAttentionPool", Use("q_proj k_proj v_proj c_proj")),
    ("DetrMHAttentionMap ConditionalDetrMHAttentionMap", Use("k_proj")),
    ("MaskFormerDetrMHAttentionMap", Use("k_proj")),
    ("DabDetrMHAttentionMap", Use("k_linear")),
    ("TDNNLayer", Use("kernel")),
    ("LayoutLMv2Encoder LayoutLMv3Encoder", Use("rel_pos_bias rel_pos_x_bias rel_pos_y_bias")),
    ("PPDocLayoutV2ReadingOrderEncoder", Use("rel_pos_bias")),
    ("LongcatFlashTopkRouter", Use("classifier")),
    ("DeepseekV2Moe DeepseekOcr2TextMoe", Use("gate")),
    ("MobileBertLMPredictionHead", Use("decoder dense")),
    ("NeoMMEForMaskedLM", Use("unembedding_projection")),
    (ACE_STEP_QUANTIZER, Use("project_in project_out")),
    ("BloomAttention BloomMLP", Use("dense dense_4h_to_h", when=_in_slices)),
    (
        "Gemma4AssistantForCausalLM Gemma4UnifiedAssistantForCausalLM",
        Use("lm_head", when=_orders_embeddings),
    ),
    # Only some paths take the weight, most of them a fused kernel's.
    ("MambaMixer", _sometimes("x_proj out_proj")),
    ("FalconMambaMixer JambaMambaMixer", _sometimes("dt_proj")),
    ("FalconMambaMixer", _sometimes("x_proj out_proj", when=_has_old_kernels)),
    (
        "Mamba2Mixer BambaMixer FalconH1Mixer GraniteMoeHybridMambaLayer NemotronHMamba2Mixer "
        "Zamba2MambaMixer",
        _sometimes("out_proj"),
    ),
    ("DisentangledSelfAttention", _sometimes("in_proj")),
    ("Gemma3nTextAltUp", _sometimes("prediction_coefs correction_coefs")),
    ("LSHSelfAttention", _sometimes("query_key value")),
    ("TransformerEncoderLayer", _sometimes("linear1 linear2")),
    # An input is cast to the weight's dtype, and so to integers.
    (
        "T5DenseActDense T5DenseGatedActDense MT5DenseActDense MT5DenseGatedActDense "
        "UMT5DenseActDense UMT5DenseGatedActDense LongT5DenseActDense UdopDenseActDense "
        "UdopDenseGatedActDense Pop2PianoDenseActDense Pop2PianoDenseGatedActDense "
        "SwitchTransformersDenseActDense Pix2StructVisionMlp Pix2StructTextDenseGatedActDense "
        "Kosmos2_5VisionMlp",
        _casts("wo", when=_not_int8),
    ),
    (
        "AXK2Indexer DeepseekV32Indexer Dots3NoteTextIndexer Glm5NextTextIndexer GlmMoeDsaIndexer "
        "HYV4Indexer HYV4VLIndexer MistralLarge4TextIndexer",
        _casts("weights_proj"),
    ),
    (
        "MambaForCausalLM Mamba2ForCausalLM FalconMambaForCausalLM xLSTMForCausalLM "
        "HYV4ForCausalLM HYV4VLForConditionalGeneration",
        _casts("lm_head"),
    ),
    (
        "Blip2TextModelWithProjection Blip2VisionModelWithProjection Blip2ForImageTextRetrieval",
        _casts("text_projection vision_projection itm_head"),
    ),
    (
        "Ernie4_5_VLMoePatchEmbed JevForDecision Molmo3PatchPositionEmbedding "
        "NeoMMEMultiVectorHead",
        _casts("proj"),
    ),
    (
        "Wav2Vec2ForPreTraining Wav2Vec2ConformerForPreTraining UniSpeechForPreTraining",
        _casts("project_q"),
    ),
    (
        "Siglip2VisionEmbeddings Cosmos3EdgeVisionEmbeddings MuseGlimmerVisionPatchEmbedder "
        "MuseSparkVisionPatchEmbedder",
        _casts("patch_embedding"),
    ),
    (
        "ColPaliForRetrieval ColQwen2ForRetrieval ColModernVBertForRetrieval",
        _casts("embedding_proj_layer"),
    ),
    ("GradiumPhononTTSModel PocketTTSModel", _casts("audio_prompt_proj audio_latent_proj")),
    ("ErgoDecoderLayer", _casts("self_attn.o_proj")),
    ("EsmFold2AtomEncoder", _casts("atom_linear")),
    ("EsmFold2DiffusionConditioning EsmFold2LanguageModelEncoder", _casts("pair_proj noise_proj")),
    ("EsmFold2DiffusionModule", _casts("coords_linear")),
    ("EsmFold2ConfidenceHead", _casts("pae_head")),
    ("EsmFold2InputEmbedder", _casts("token_bonds")),
    ("EsmFold2MSAEncoder EsmFold2RelativePositionEncoding", _casts("embed")),
    ("EsmFold2Model", _casts("distogram_head")),
    ("GraniteSpeech5Encoder", _casts("input_linear")),
    ("Inkling2LoopMessageGate", _casts("down_proj")),
    ("LiquidCodecDecoderModel", _casts("quantizer_out_proj")),
    ("AudioLDM2ProjectionModel", _casts("projection projection_1")),
    ("ImageProjection", _casts("image_embeds")),
    ("PAN2Transformer3DModel", _casts("time_embedder.linear_1")),
    (
        "Gemma4VisionPatchEmbedder Gemma4UnifiedVisionEmbedder TimesFm2_5ResidualBlock",
        _casts("input_proj patch_dense input_layer", when=_not_yet_fixed),
    ),
    ("Gemma4UnifiedMultimodalEmbedder", _casts("embedding_projection", when=_not_yet_fixed)),
    (
        "Gemma4AudioAttention Gemma4AudioFeedForward Gemma4AudioLightConv1d",
        _casts("post.linear ffw_layer_1.linear linear_start.linear", when=_not_yet_fixed),
    ),
]

USES: dict[str, list[Use]] = {}  # by the name of the class
for _classes, _use in _ROWS:
    for _name in _classes.split():
        USES.setdefault(_name, []).append(_use)
