"""Each tensor of the merged model, computed from the files when it is asked for."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor
from torch.nn import functional as F
from transformers.pytorch_utils import Conv1D

from safeq.loading.encodings import Packed
from safeq.loading.published import is_as_published
from safeq.merging import dense, sites
from safeq.merging.math import Sum, Tally, terms_of_expert
from safeq.merging.offline.adapted import NAME, Adapted, Site, with_values
from safeq.merging.offline.base import Stored
from safeq.merging.offline.training import Quantization
from safeq.merging.placement import Precision
from safeq.nn.merged import Merged, merged_bias
from safeq.report import Finding
from safeq.weights import QuantizedWeight, is_finite
from safeq.weights.format import as_parameter, is_flipped
from safeq.weights.rounding import narrow, pieces, require_finite_sum


class Results:
    """`outline` has their shapes and dtypes, and `packed` the names of those that are quantized."""

    def __init__(
        self, adapted: Adapted, quantization: Quantization, dtype: torch.dtype | None
    ) -> None:
        self.adapted, self.base, self.quantization = adapted, adapted.base, quantization
        self.precision = Precision(adapted.model, dtype)
        self.precision.cast(adapted.model, "")
        everything = adapted.model.state_dict()
        self.outline = {name: everything[name] for name in adapted.names()}
        self.packed = {name for name in quantization.names if self._stays_packed(name)}
        # What a quantized result is written in, unless that is bitsandbytes' layout.
        encoding = self.base.contents.encoding
        as_published = is_as_published(self.base.packed, self.packed)
        self.encoding = encoding if isinstance(encoding, Packed) and as_published else None

    def dense(self, name: str, tally: Tally | None = None) -> Iterator[Tensor]:
        """The tensor's values in the order in which they are stored, a few rows at a time."""
        site, dtype = self.adapted.site(name), self.outline[name].dtype
        if site.layers and not _is_summed(site.layer):
            yield self._merged_by_peft(name, site)
            return
        stored = self._stored(name, site)
        if not isinstance(stored, QuantizedWeight) and not _has_factors(site):
            for whole in [stored] if isinstance(stored, Tensor) else stored:
                yield from self._copied(name, site, whole)
            return
        for total in self._sums(name, site, stored):
            if tally:
                tally.add(total, dtype)
                tally.add_requantized(total, dtype)
            if isinstance(site.module, Conv1D) and not total.transposed:
                yield total.dense(dtype).T
            elif isinstance(stored, QuantizedWeight) and is_flipped(stored.format.kind):
                yield from (matrix.T for matrix in _by_expert(total, dtype))
            else:
                yield from (values for _, values in total.chunks(dtype))

    def whole(self, name: str, tally: Tally | None = None) -> Tensor:
        result, at = torch.empty_like(self.outline[name], device="cpu").contiguous(), 0
        for part in self.dense(name, tally):
            result.view(-1)[at : at + part.numel()] = part.flatten()
            at += part.numel()
        return result

    def quantized(self, name: str, tally: Tally) -> QuantizedWeight:
        site = self.adapted.site(name)
        (total,) = self._sums(name, site, self._stored(name, site))
        result = total.quantized()
        tally.add(total, result)
        return result

    def are_equal(self, first: str, second: str) -> bool:
        sites = [self.adapted.site(name) for name in (first, second)]
        if not any(site.layers or site.saved is not None for site in sites):
            return self.base.sources[first] is self.base.sources[second]
        pairs = zip(self.dense(first), self.dense(second), strict=True)
        return all(torch.equal(*pair) for pair in pairs)

    def findings(self, tally: Tally, quantized: bool) -> Iterator[Finding]:
        """A warning if the rounding that was needed to keep the adapter drowns it."""
        if (noise := tally.noise or 0) <= 1:
            return
        message = (
            f"The rounding noise is {noise:.1f} times the size of the adapter, so the result may "
            "be further from the tuned model than the base alone is."
        )
        dense = "without --quantized" if quantized else "with --dtype float32"
        fix = f"Ship the adapter beside its base, or merge again {dense}."
        yield Finding("noisy-merge", "", message, fix, "warning")

    def _stays_packed(self, name: str) -> bool:
        site = self.adapted.site(name)
        resized = self.base.outline[name].shape != self.outline[name].shape
        return site.saved is None and not site.tokens and not resized

    def _stored(self, name: str, site: Site) -> Stored:
        """What the adapter's factors are added to."""
        loaded = self.adapted.outline[name]
        if site.saved is not None:
            # Loading rounds it, but not in a float32 model, nor in the copy of a quantized layer.
            exact = self.outline[name].dtype == torch.float32 or name in self.quantization.names
            return site.saved if exact else narrow(site.saved, loaded.dtype)
        stored = self.base.read(name)
        if isinstance(stored, QuantizedWeight) and name not in self.packed:
            values = Sum(stored).dense(loaded.dtype)
            stacked = loaded.dim() == 3
            stored = as_parameter(values, loaded.shape, stored.format.kind) if stacked else values
        if isinstance(stored, Tensor) and stored.shape != loaded.shape:
            # The vocabulary was resized. The adapter's tokens fill every new row.
            sizes = reversed([*zip(stored.shape, loaded.shape, strict=True)])
            stored = F.pad(stored, [side for old, new in sizes for side in (0, new - old)])
        if name not in self.packed or isinstance(stored, QuantizedWeight):
            return stored
        if isinstance(stored, Tensor) and stored.dim() == 2:
            stored = stored.T if isinstance(site.module, Conv1D) else stored
            return self.quantization.apply([stored], stored.shape)
        return self.quantization.apply(stored, loaded.shape)

    def _sums(self, name: str, site: Site, stored: Stored) -> Iterator[Sum]:
        """One, or for a stack of floats that was saved by expert, one for each."""
        shape, module = self.outline[name].shape, site.module
        if not isinstance(stored, QuantizedWeight | Tensor):
            terms = _terms(site)
            for expert, matrix in enumerate(stored):
                alone = sites.describe(matrix, module, (1, *shape[1:]))
                yield alone.plus(*terms_of_expert(terms, expert, shape[0]))
            return
        as_parameter = len(shape) == 3 or isinstance(site.layer, lora.ParamWrapper)
        total = sites.describe(stored, module, shape if as_parameter else None)
        yield total.plus(*_terms(site, total))

    def _copied(self, name: str, site: Site, values: Tensor) -> Iterator[Tensor]:
        """A tensor that no factors are added to, though rows or a bias may be."""
        dtype = self.outline[name].dtype
        if site.attribute == "bias" and getattr(site.layer, "lora_bias", {}).get(NAME):
            values = merged_bias(values.float(), _terms(site))  # type: ignore[assignment]
        if values.dim() < 2 or not values.numel():
            yield _cast(values, dtype)
            return
        tokens = torch.tensor(site.tokens, dtype=torch.long)
        for rows in pieces(values):
            part = values[rows]
            if site.tokens and (inside := (rows.start <= tokens) & (tokens < rows.stop)).any():
                trained = site.layer.trainable_tokens_delta[NAME][inside].float()
                part = part.float().index_copy(0, tokens[inside] - rows.start, trained)
            yield _cast(part, dtype, rows.start)

    def _merged_by_peft(self, name: str, site: Site) -> Tensor:
        """For convolutions, which are small."""
        path = name.rpartition(".")[0]

        def fill(attribute: str, old: Tensor) -> Any:
            return self._stored(f"{path}.{attribute}", site._replace(attribute=attribute))

        merged = dense.merged(
            with_values(site.layer, fill), None, self.precision, None, path, Tally()
        )
        return getattr(merged, site.attribute).detach()


def _by_expert(total: Sum, dtype: torch.dtype) -> Iterator[Tensor]:
    height = total.base.shape[0] // total.experts
    for _, chunks in groupby(total.chunks(dtype), lambda chunk: chunk[0].start // height):
        yield torch.cat([values for _, values in chunks])


def _is_summed(layer: Any) -> bool:
    known = isinstance(layer, lora.ParamWrapper | TrainableTokensLayer)
    return known or sites.can_copy(layer, [NAME])


def _has_factors(site: Site) -> bool:
    if isinstance(site.layer, lora.ParamWrapper):
        return bool(site.layers)
    return isinstance(site.layer, lora.LoraLayer) and site.attribute == "weight"


def _terms(site: Site, total: Sum | None = None) -> tuple[Merged, ...]:
    """DoRA needs the weight, as `total`."""
    terms = (sites.copy_adapters(layer, [NAME], total) for layer in site.layers)
    return sum(terms, ())


def _cast(values: Tensor, dtype: torch.dtype, first: int = 0) -> Tensor:
    cast = narrow(values, dtype, first)
    if cast is not values and not is_finite(cast) and is_finite(values):
        require_finite_sum(values, dtype)
    return cast
