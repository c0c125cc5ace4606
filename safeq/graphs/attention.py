"""transformers' attention and mask functions, in forms that suit a captured one-token step."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS


@contextlib.contextmanager
def for_one_token() -> Iterator[None]:
    """Both replacements compute what the originals do, so other threads may meet them."""
    masks = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
    with (
        _replaced(ALL_ATTENTION_FUNCTIONS, "sdpa", sdpa_attention_forward, _GroupedAttention()),
        _replaced(masks, "eager", masking_utils.eager_mask, _additive_mask),
    ):
        yield


@contextlib.contextmanager
def _replaced(
    registry: Any, name: str, stock: Callable[..., Any], replacement: Callable[..., Any]
) -> Iterator[None]:
    if registry[name] is not stock:
        yield
        return
    registry[name] = replacement  # shadows the registered function until it is deleted
    try:
        yield
    finally:
        del registry[name]


class _GroupedAttention:
    """Attends with the query heads of a group as the rows of one query.

    Given a mask, transformers would copy the keys and values once for each head of the group, and
    torch would turn the mask into a bias in every layer.
    """

    def __init__(self) -> None:
        self._biases: dict[tuple[Any, ...], tuple[torch.Tensor, torch.Tensor]] = {}

    def __call__(
        self,
        module: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: torch.Tensor | None,
        **options: Any,
    ) -> tuple[torch.Tensor, None]:
        batch, heads, length, channels = query.shape
        mask, group = attention_mask, heads // key.shape[1]
        if (
            mask is None
            or (length, mask.ndim, mask.shape[1], mask.dtype) != (1, 4, 1, torch.bool)
            or options.get("position_bias") is not None
        ):
            return sdpa_attention_forward(module, query, key, value, mask, **options)
        identity = id(mask), group, query.dtype
        if identity not in self._biases:
            bias = query.new_full((len(mask), 1, group, mask.shape[3]), -torch.inf)
            self._biases[identity] = mask, bias.masked_fill_(mask, 0)
        output = torch.nn.functional.scaled_dot_product_attention(
            query.reshape(batch, key.shape[1], group, channels),
            key,
            value,
            attn_mask=self._biases[identity][1],
            dropout_p=options.get("dropout", 0.0),
            scale=options.get("scaling"),
        )
        return output.reshape(batch, 1, heads, -1).contiguous(), None


def _additive_mask(*args: Any, dtype: torch.dtype = torch.float32, **options: Any) -> Any:
    """transformers 5.17 copies a zero from the host here, which a capture forbids."""
    options["allow_is_causal_skip"] = False
    visible = masking_utils.sdpa_mask(*args, **options)
    if visible is None:
        return None
    bias = torch.full(visible.shape, torch.finfo(dtype).min, dtype=dtype, device=visible.device)
    return bias.masked_fill_(visible, 0)
