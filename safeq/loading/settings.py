"""Turning `load`'s arguments into `from_pretrained`'s, and refusing what cannot be honoured."""

import copy
import os
from typing import Any

import torch
import transformers
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    PreTrainedConfig,
)
from transformers.quantizers import register_quantization_config
from transformers.utils import find_adapter_config_file

from safeq.configs import (
    INT4,
    MXFP4,
    asks_for_dense,
    method_of,
    refuse_oversized,
    remove_quantization,
    saved_quantization,
)
from safeq.loading.encodings import Encoding, Packed, encoding_of
from safeq.ops.checks import FLOATS
from safeq.weights.bnb.formats import STORAGES

METHOD_4BIT, METHOD_INT8 = "safeq_4bit", "safeq_int8"

_PARALLEL = "safeq does not split layers over devices. Use device_map, DDP or FSDP."
_REFUSED = {
    "load_in_4bit": "Pass it in quantization_config=BitsAndBytesConfig(...).",
    "load_in_8bit": "Pass it in quantization_config=BitsAndBytesConfig(...).",
    "state_dict": "Save the weights with save_pretrained, and load that folder.",
    "gguf_file": "GGUF weights are quantized already. Load the model's 16-bit checkpoint.",
    **dict.fromkeys(("tp_plan", "tp_size", "device_mesh", "distributed_config"), _PARALLEL),
}
_NEED_DENSE_EXPERTS = ("experts_implementation",)
_ASK_FOR_KERNELS = ("use_kernels", "kernel_config")
_FIXED_BY_CHECKPOINT = (
    "bnb_4bit_quant_type",
    "bnb_4bit_use_double_quant",
    "bnb_4bit_quant_storage",
)
_HUB = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)
# For a config that names no class, or one that transformers has since renamed.
_USUAL_CLASSES = {
    "AutoModelForSeq2SeqLM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "AutoModelForSpeechSeq2Seq": "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING",
    "AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
}


@register_quantization_config(METHOD_4BIT)
@register_quantization_config(METHOD_INT8)
class Settings(BitsAndBytesConfig):
    """A bitsandbytes config under a method name that selects safeq's quantizer."""

    def __init__(self, quant_method: str, options: dict[str, Any], **fields: Any) -> None:
        int8 = quant_method == METHOD_INT8
        super().__init__(**fields | {"load_in_8bit": int8, "load_in_4bit": not int8})
        self.quant_method, self.options = quant_method, options  # type: ignore[assignment]


def prepare_arguments(
    name: str | os.PathLike[str],
    model_class: Any,
    given: Any,
    kwargs: dict[str, Any],
    *,
    adapters: bool = False,
    complete: bool = False,
) -> dict[str, Any]:
    """The keyword arguments of a `from_pretrained` call that runs safeq's quantizer.

    With `adapters`, `name` may be an adapter's folder, which transformers loads onto its base.
    With `complete`, the checkpoint must hold every weight but those of a new head.
    """
    for key, remedy in _REFUSED.items():
        if kwargs.get(key) is not None:
            raise ValueError(f"safeq.load does not take `{key}`. {remedy}")
    kwargs = dict(kwargs)
    dtype = kwargs.pop("dtype", None) or kwargs.get("torch_dtype")
    kwargs.pop("torch_dtype", None)
    dtype = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    if dtype not in (None, "auto", *FLOATS):
        raise ValueError(f"dtype is {dtype}; safeq takes bfloat16, float16 or float32.")
    keeps = method_of(given) if method_of(given) in (MXFP4, INT4) else None
    if keeps and asks_for_dense(given):
        raise ValueError(
            "quantization_config asks for a dense model. For that, call from_pretrained."
        )
    given = None if keeps else given
    given = None if given is None else _bitsandbytes_config(given, "quantization_config asks for")
    need_dense_experts = [key for key in _NEED_DENSE_EXPERTS if kwargs.get(key)]
    if not adapters:
        _refuse_adapter(name, kwargs)
    config, kwargs = _model_config(name, model_class, kwargs)
    saved, encoding = _take_saved(config)
    if keeps and keeps != method_of(encoding and encoding.settings):
        raise ValueError(
            f"quantization_config asks for {keeps}, which safeq runs only where the checkpoint is "
            "in that format already. Pass a BitsAndBytesConfig, or none."
        )
    as_published = isinstance(encoding, Packed) and given is None
    if isinstance(encoding, Packed):
        if given is not None and given.load_in_8bit:
            raise ValueError(
                "quantization_config has load_in_8bit=True, but the checkpoint is in 4 bits "
                "already. Leave quantization_config out, or set load_in_4bit for the other layers."
            )
        if dtype is None:  # only bfloat16 may have to give way, on a GPU that lacks it
            own = getattr(config, "dtype", None)
            wide = own in (torch.float16, torch.float32)
            dtype = own if wide else best_dtype(kwargs.get("device_map"))

    if given is None and saved is None:
        dtype = dtype or best_dtype(kwargs.get("device_map"))
        given = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype if dtype in FLOATS else best_dtype(None),
        )
    elif given is not None and saved is not None:
        _refuse_other_format(given, saved)

    fields = {k: v for k, v in (given or saved).to_dict().items() if "load_in" not in k}
    fields["quant_method"] = METHOD_INT8 if (given or saved).load_in_8bit else METHOD_4BIT
    fields["llm_int8_skip_modules"] = given and given.llm_int8_skip_modules
    fields["options"] = {
        "saved_skips": (saved and saved.llm_int8_skip_modules) or [],
        "key_mapping": kwargs.get("key_mapping"),
        "weights_only": kwargs.get("weights_only", True),
        "need_dense_experts": need_dense_experts,
        "complete": complete,
        "published": encoding and encoding.settings,
        "as_published": as_published,
        "asks_for_kernels": [key for key in _ASK_FOR_KERNELS if kwargs.get(key)],
    }
    if saved is None and encoding is None:
        kwargs["quantization_config"] = Settings(**fields)
    else:
        config.quantization_config = fields  # a checkpoint's config wins over the argument
    return kwargs | {"config": config, "dtype": dtype or "auto"}


def _refuse_adapter(name: str | os.PathLike[str], kwargs: dict[str, Any]) -> None:
    hub = {key: kwargs[key] for key in _HUB if key in kwargs}
    if find_adapter_config_file(str(name), **hub) is not None:
        raise ValueError(
            f"{name} holds an adapter. Load its base model with safeq.load, then call "
            f"peft.PeftModel.from_pretrained(model, {str(name)!r})."
        )


def best_dtype(device_map: Any) -> torch.dtype:
    """bfloat16, except on GPUs that have no tensor cores for it."""
    places = device_map.values() if isinstance(device_map, dict) else [device_map]
    if not torch.cuda.is_available() or all(str(place) == "cpu" for place in places):
        return torch.bfloat16
    return torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16


def _model_config(name: Any, model_class: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """The model's config with the overrides among `kwargs`, and the arguments that are left."""
    source = kwargs.pop("config", None)
    if isinstance(source, PreTrainedConfig):
        return copy.deepcopy(source), kwargs
    hub = {key: kwargs[key] for key in _HUB if key in kwargs}
    saved, _ = PreTrainedConfig.get_config_dict(source or name, **hub)
    refuse_oversized(saved, source or name)  # parsing alone can take minutes
    config_class = getattr(model_class, "config_class", AutoConfig)
    config, rest = config_class.from_pretrained(source or name, return_unused_kwargs=True, **kwargs)
    rest.pop("name_or_path", None)
    again = (*hub, "trust_remote_code", "code_revision")  # the weights need these too
    return config, rest | {key: kwargs[key] for key in again if key in kwargs}


def _take_saved(config: Any) -> tuple[Any, Encoding | None]:
    """Remove the checkpoint's quantization config: bitsandbytes', another encoding, or neither."""
    saved = saved_quantization(config)
    remove_quantization(config)
    if (encoding := encoding_of(saved)) or not saved:
        return None, encoding
    return _bitsandbytes_config(saved, "The checkpoint is quantized with"), None


def _bitsandbytes_config(value: Any, subject: str) -> BitsAndBytesConfig:
    if not isinstance(value, dict) and not hasattr(value, "quant_method"):
        kind = type(value).__name__
        raise TypeError(f"quantization_config must be a BitsAndBytesConfig or a dict, not {kind}.")
    fields = value if isinstance(value, dict) else value.to_dict()
    if method_of(fields) not in ("", "bitsandbytes"):
        raise ValueError(
            f"{subject} {method_of(fields)}, but safeq quantizes to bitsandbytes' formats only, "
            "and otherwise reads MXFP4, FP8 and compressed-tensors' int4. Load such a checkpoint "
            "or a 16-bit one, with a BitsAndBytesConfig or with none."
        )
    config = BitsAndBytesConfig(**fields)
    if not (config.load_in_4bit or config.load_in_8bit):
        raise ValueError("The quantization config sets neither load_in_4bit nor load_in_8bit.")
    choices = {
        "bnb_4bit_quant_type": ("nf4", "fp4"),
        "bnb_4bit_compute_dtype": FLOATS,
        "bnb_4bit_quant_storage": STORAGES,
    }
    for field, allowed in choices.items():
        if getattr(config, field) not in allowed:
            names = ", ".join(map(str, allowed))
            raise ValueError(f"{field} is {getattr(config, field)}; safeq takes {names}.")
    return config


def _refuse_other_format(given: BitsAndBytesConfig, saved: BitsAndBytesConfig) -> None:
    for field in ("load_in_4bit", *(_FIXED_BY_CHECKPOINT if saved.load_in_4bit else ())):
        if getattr(given, field) != getattr(saved, field):
            raise ValueError(
                f"quantization_config has {field}={getattr(given, field)}, but the checkpoint is "
                f"quantized already, with {getattr(saved, field)}. Leave quantization_config out, "
                "or load the model's 16-bit checkpoint."
            )


def default_class(config: PreTrainedConfig) -> Any:
    """The causal model, unless there is none or it is only the decoder: then the saved class."""
    remote = getattr(config, "auto_map", None) or {}
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if (causal or "AutoModelForCausalLM" in remote) and not config.is_encoder_decoder:
        return AutoModelForCausalLM
    for name in config.architectures or ():
        for auto, path in remote.items():  # only an Auto class fetches a checkpoint's own code
            if str(path).endswith(f".{name}") and hasattr(transformers, auto):
                return getattr(transformers, auto)
        if getattr(getattr(transformers, name, None), "config_class", None) is type(config):
            return getattr(transformers, name)
    for auto, mapping in _USUAL_CLASSES.items():
        if auto in remote or type(config) in getattr(transformers, mapping):
            return getattr(transformers, auto)
    return AutoModelForCausalLM if "AutoModelForCausalLM" in remote else AutoModel
