"""The class that `load` builds when it is given none."""

from typing import Any

import transformers
from transformers import AutoModel, AutoModelForCausalLM, PreTrainedConfig

# For a config that names no class, or one that transformers has since renamed.
_USUAL = {
    "AutoModelForSeq2SeqLM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "AutoModelForSpeechSeq2Seq": "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING",
    "AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
}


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
    for auto, mapping in _USUAL.items():
        if auto in remote or type(config) in getattr(transformers, mapping):
            return getattr(transformers, auto)
    return AutoModelForCausalLM if "AutoModelForCausalLM" in remote else AutoModel
