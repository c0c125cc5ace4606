"""The modules that mix tokens, which are those that take an attention mask.

Attention runs its own code on the distinct tokens, and reaches `attention` through transformers'
registry, under a name that only a short-lived copy of its config has. Any other mixer runs on the
rectangle as a whole.
"""

import contextlib
import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import masking_utils
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, AttentionMaskInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, AttentionInterface

from safeq.dedup import paths
from safeq.dedup.layout import Layout, Placeholder, Unsupported
from safeq.nn.libraries import defining_module
from safeq.private.transformers import attention_name, with_attention

NAME = "safeq_dedup"
# transformers hands these on to attention functions, which do not read them.
PASSED_ALONG = frozenset(
    {"use_cache", "return_dict", "num_items_in_batch", "labels", "shift_labels", "position_ids"}
    | {"cache_position", "output_attentions", "output_hidden_states", "output_router_logits"}
)
_PLAIN = PASSED_ALONG | {"scaling", "is_causal", "sliding_window"}
_HOMES = {"transformers", "torch", *sys.stdlib_module_names}
_ORIGINAL = "safeq_original"

# The check of a model puts its own function in the place of `attend`.
attending: ContextVar[Callable[..., Tensor]] = ContextVar("attending")
_locks: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


def register() -> None:
    AttentionInterface.register(NAME, attention)
    AttentionMaskInterface.register(NAME, mask)


def mixers_in(blocks: list[nn.Module]) -> list[nn.Module]:
    parts = dict.fromkeys(part for block in blocks for part in block.modules() if part is not block)
    classes = {type(part) for part in parts}
    mixing = {c for c in classes if "attention_mask" in inspect.signature(c.forward).parameters}
    return [part for part in parts if type(part) in mixing]


@contextlib.contextmanager
def renamed_attention(module: nn.Module) -> Iterator[None]:
    """The config itself never changes, since it gets saved and other models may share it.

    An ordinary call in another thread may meet the copy, and is passed on to the stock functions.
    """
    attributes = vars(module)
    with _locks.get(module) or _locks.setdefault(module, threading.RLock()):
        config = attributes["config"]
        attributes["config"] = _renamed(config)
        try:
            yield
        finally:
            attributes["config"] = config


def _renamed(config: Any) -> Any:
    copy = with_attention(config, NAME)
    vars(copy)[_ORIGINAL] = original(config)
    if (text := vars(config).get("text_config")) is not None:
        vars(copy)["text_config"] = _renamed(text)
    return copy


def original(config: Any) -> Any:
    return vars(config).get(_ORIGINAL, config)


def forward(module: nn.Module, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """In place of a mixer's own."""
    for layout in (*args, kwargs.get("attention_mask")):
        if type(layout) is Placeholder:
            return _on_rectangle(stock, layout.as_padding_mask(), args, kwargs)
        if type(layout) is Layout and not layout.is_causal_mask:
            return _on_rectangle(stock, layout, args, kwargs)
        if type(layout) is Layout and "config" in vars(module):
            with renamed_attention(module):
                return stock(*args, **kwargs)
    return stock(*args, **kwargs)


def _on_rectangle(
    stock: Callable[..., Any], layout: Layout, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    rectangle = layout.rectangle
    assert rectangle is not None
    device = next(v.device for v in (*args, *kwargs.values()) if isinstance(v, Tensor))

    def spread(value: Any) -> Any:
        if isinstance(value, Layout | Placeholder):
            return None if rectangle.real is None else rectangle.real.to(device)
        return _where_shaped(value, (1, len(rectangle.kept)), rectangle.spread)

    output = stock(*map(spread, args), **{name: spread(value) for name, value in kwargs.items()})
    return _where_shaped(output, rectangle.source.shape, rectangle.pack)


def _where_shaped(value: Any, start: tuple[int, ...], change: Callable[[Tensor], Tensor]) -> Any:
    if type(value) is tuple:
        return tuple(_where_shaped(item, start, change) for item in value)
    return change(value) if isinstance(value, Tensor) and value.shape[:2] == start else value


def mask(*, config: Any, **options: Any) -> Any:
    """In transformers' registry of mask builders."""
    placeholder, config = options.get("attention_mask"), original(config)
    if type(placeholder) is not Placeholder:
        return ALL_MASK_ATTENTION_FUNCTIONS[attention_name(config)](config=config, **options)
    window = options.get("local_size")
    if not _same_function(options["mask_function"], _pattern(window)):
        raise Unsupported("attention's mask is neither causal nor a causal sliding window")
    return placeholder.as_causal_mask(window)


def _pattern(window: int | None) -> Callable[..., Any]:
    if window is None:
        return masking_utils.causal_mask_function
    return masking_utils.sliding_window_causal_mask_function(window)


def _same_function(a: Any, b: Any) -> bool:
    """Whether two closures have the same code and the same variables."""
    if type(a) is type(b) is FunctionType:
        cells = (tuple(cell.cell_contents for cell in f.__closure__ or ()) for f in (a, b))
        return a.__code__ is b.__code__ and _same_function(*cells)
    if type(a) is type(b) is tuple:
        return len(a) == len(b) and all(map(_same_function, a, b))
    return type(a) is type(b) is int and a == b


def attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any,
    **options: Any,
) -> tuple[Tensor, Any]:  # fmt: skip
    """In transformers' registry of attention functions. Operands are [1, heads, tokens, size]."""
    if type(attention_mask) is not Layout:
        return stock_attention(module)(module, query, key, value, attention_mask, **options)
    if not (getattr(module, "is_causal", True) and options.get("is_causal") in (None, True)):
        raise Unsupported("attention is not causal")
    return attending.get(attend)(module, query, key, value, attention_mask, options), None


def attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, layout: Layout,
    options: dict[str, Any],
) -> Tensor:  # fmt: skip
    if layout.paths is None or special_option(module, options, layout):
        return attend_on_rectangle(module, query, key, value, layout, options)
    query, key, value = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    return paths.attend(query, key, value, layout, options.get("scaling"))[None]


def special_option(module: nn.Module, options: dict[str, Any], layout: Layout) -> str | None:
    """Why this call may be more than plain attention under its mask, as with a soft cap."""
    for name, value in options.items():
        is_off = value is None or (name == "dropout" and not value)
        if not (is_off or name in _PLAIN):
            return f"attention has the option {name}"
    implementation = attention_name(original(module.config))
    if implementation == "eager":
        return "eager attention is the model's own code"
    if implementation != "sdpa" and options.get("sliding_window") != layout.window:
        return "FlashAttention's window is not the mask's"
    return None


def attend_on_rectangle(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, layout: Layout,
    options: dict[str, Any],
) -> Tensor:  # fmt: skip
    """The model's own attention function, with the mask that it would have had."""
    rectangle, config = layout.rectangle, original(module.config)
    if rectangle is None:
        raise Unsupported(special_option(module, options, layout))
    (batch, length), count = rectangle.source.shape, len(rectangle.kept)
    options = {name: option for name, option in options.items() if name != "cache_position"}
    for name, option in options.items():
        if name == "position_ids" and option is not None:
            options[name] = _where_shaped(option, (1, count), rectangle.spread)
        elif isinstance(option, Tensor) and option.ndim > 1 and name not in PASSED_ALONG:
            raise Unsupported(f"attention has the option {name}")
    visible = ALL_MASK_ATTENTION_FUNCTIONS[attention_name(config)](
        batch_size=batch,
        q_length=length,
        kv_length=length,
        mask_function=_pattern(layout.window),
        attention_mask=None if rectangle.real is None else rectangle.real.to(query.device),
        allow_is_causal_skip=rectangle.real is None,  # or it would wait for the device
        local_size=layout.window,
        dtype=query.dtype,
        config=config,
        device=query.device,
    )
    operands = (rectangle.spread(t.transpose(1, 2)).transpose(1, 2) for t in (query, key, value))
    function, attributes = stock_attention(module), vars(module)
    copy, attributes["config"] = attributes["config"], config  # FlashAttention reads its name there
    try:
        return rectangle.pack(function(module, *operands, visible, **options)[0])
    finally:
        attributes["config"] = copy


def stock_attention(module: nn.Module) -> Callable[..., tuple[Tensor, Any]]:
    name = attention_name(original(module.config))
    if name in ALL_ATTENTION_FUNCTIONS:
        return ALL_ATTENTION_FUNCTIONS[name]
    code, default = inspect.unwrap(type(module).forward), "eager_attention_forward"
    if default not in code.__code__.co_names:
        raise Unsupported("the model's eager attention function has an unusual name")
    return code.__globals__[default]


def replaced_attention(config: Any) -> str | None:
    """Sequence parallelism puts functions that talk to other processes in these places."""
    name = attention_name(config)
    if name not in ("sdpa", "eager") and "flash" not in str(name):
        return f"the attention implementation is {name}"
    if not inspect.isbuiltin(torch.nn.functional.scaled_dot_product_attention):
        return "torch's attention function has been replaced"
    if name in ALL_ATTENTION_FUNCTIONS:
        attention = ALL_ATTENTION_FUNCTIONS[name]
        home = getattr(attention, "__globals__", {})
        functions = [attention, *(each for each in home.values() if type(each) is FunctionType)]
        if {defining_module(each).partition(".")[0] for each in functions} - _HOMES:
            return "transformers' attention function has been replaced"
    return None
