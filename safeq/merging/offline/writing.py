"""Writing the merged weights under the keys that `save_pretrained` would give them.

Several weights are merged at once, each on one thread. A merge's steps are small, so that they stay
in the cache. torch's threads would mostly wait for each other within them, and on a busy machine
take many times as long as one thread.
"""

import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers.core_model_loading import (
    WeightConverter,
    rename_source_key,
    revert_weight_conversion,
)

from safeq.checkpoints.shards import Place, Shards
from safeq.experts.interface import save_as_they_are
from safeq.loading.keys import only_lines_up
from safeq.loading.published import Writer
from safeq.merging.config import reconcile_ties
from safeq.merging.math import Tally
from safeq.merging.offline.refusal import refusing
from safeq.merging.offline.results import Results
from safeq.private.transformers import CONVERSIONS
from safeq.weights.bnb.checks import Reading, Sample
from safeq.weights.bnb.stacks import as_stack_keys
from safeq.weights.bnb.state_dict import stock_tensors

T = TypeVar("T")

_MOST_WORKERS = 8  # Python's own share of the work leaves nothing to gain from more
_AHEAD = 2 * _MOST_WORKERS  # the same for any number of them, and so is the files' layout


class _Done(NamedTuple):
    unwritten: dict[str, Tensor]  # under the model's names
    tally: Tally
    values: int


def write_weights(
    results: Results,
    quantized: bool,
    folder: Path,
    workers: int,
    carried: Iterable[Mapping[str, Tensor]] = (),
) -> Tally:
    """Also makes the config of `results`' model say which weights are still tied.

    `carried` are tensors outside the model, which are written as they are.
    """
    model, shards, tally = results.adapted.model, Shards(folder), Tally()
    packed = results.packed if quantized else set()
    with refusing():
        copies = _reconcile_ties(model, results)
    outline = {name: tensor for name, tensor in results.outline.items() if name not in copies}
    vars(model).pop(CONVERSIONS, None)  # the architecture's usual ones, not the base's
    save_as_they_are(model, () if results.encoding else packed)  # `Writer` has keys of its own
    writer = Writer(model, results.encoding) if results.encoding else None

    def jobs() -> Iterator[tuple[Callable[[], _Done], int]]:
        for group, converter in _groups(model, list(outline)):
            name, place = group[0], None
            if name not in packed and (converter is None or only_lines_up(converter.operations)):
                place = shards.reserve(_in_stored_order(model, name, outline[name]))
            size = sum(outline[name].nbytes for name in group)
            yield partial(_compute, results, group, name in packed, place, writer), size

    largest_shard = max(path.stat().st_size for path in results.base.contents.files.shards)
    total = sum(tensor.numel() for tensor in outline.values())
    pause = 0.1 if sys.stderr.isatty() else 30  # a log gets a line now and then
    progress = tqdm(None, "Merging", total, unit=" weights", unit_scale=True, mininterval=pause)
    with progress, closing(_in_order(jobs(), workers, largest_shard)) as finished:
        for done in finished:
            if done.unwritten:
                shards.add(revert_weight_conversion(model, done.unwritten))
            tally.include(done.tally)
            progress.update(done.values)
    for tensors in carried:
        shards.add(tensors)
    shards.finish()
    return tally


@torch.no_grad()
def _compute(
    results: Results, group: list[str], packed: bool, place: Place | None, writer: Writer | None
) -> _Done:
    tally, unwritten = Tally(), {}
    with refusing(group[0]):
        if place:
            place.fill(results.dense(group[0], tally))
        elif packed and writer:
            weight, shape = results.quantized(group[0], tally), results.outline[group[0]].shape
            unwritten = writer.tensors(group[0], weight, shape)
        elif packed:
            unwritten = _packed(results, group[0], tally)
        else:
            unwritten = {name: results.whole(name, tally) for name in group}
    return _Done(unwritten, tally, sum(results.outline[name].numel() for name in group))


def _reconcile_ties(model: Any, results: Results) -> set[str]:
    """The names that loading will tie to another.

    `reconcile_ties` compares values, so each tied tensor gets a number, the same for equal ones.
    """
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    names = [n for n in dict.fromkeys([*ties.values(), *ties]) if n in results.outline]
    numbers: dict[str, int] = {}
    for name in names:
        source = ties.get(name)
        is_same = source in numbers and results.are_equal(source, name)
        numbers[name] = numbers[source] if is_same else len(numbers)
    for name in {*ties, *ties.values()}:
        owner, _, attribute = name.rpartition(".")
        number = nn.Parameter(torch.tensor(numbers.get(name, -1)), requires_grad=False)
        setattr(model.get_submodule(owner), attribute, number)
    reconcile_ties(model)
    return {
        n
        for n, source in model.all_tied_weights_keys.items()
        if numbers.get(n) == numbers.get(source)
    }


def _groups(model: Any, names: list[str]) -> list[tuple[list[str], Any]]:
    """The parameters that saving joins or splits together, with the converter that it undoes."""
    converters = [c for c in vars(model)[CONVERSIONS] if isinstance(c, WeightConverter)]
    undoing: Any = [(c.reverse_transform(), c) for c in reversed(converters)]
    groups: dict[str, tuple[list[str], Any]] = {}
    for name in names:
        matches = ((rename_source_key(name, [], [undo]), c) for undo, c in undoing)
        found = ((key, c) for (key, pattern), c in matches if pattern is not None)
        key, converter = next(found, (name, None))
        groups.setdefault(key, ([], converter))[0].append(name)
    return list(groups.values())


def _in_stored_order(model: Any, name: str, outline: Tensor) -> dict[str, Tensor]:
    """What a parameter is saved as. A stack's keys come part by part, and its values by expert."""
    pieces = list(revert_weight_conversion(model, {name: outline}).items())
    experts = len(outline) if len(pieces) > 1 else 1
    return dict(piece for expert in range(experts) for piece in pieces[expert::experts])


def _packed(results: Results, name: str, tally: Tally) -> dict[str, Tensor]:
    storage = results.quantization.settings.bnb_4bit_quant_storage
    tensors = stock_tensors(Reading(results.quantized(name, tally), Sample([], []), [], storage))
    if (shape := results.outline[name].shape) and len(shape) == 3:
        return as_stack_keys(tensors, name, tuple(shape))
    return {name.removesuffix("weight") + key: tensor for key, tensor in tensors.items()}


@contextmanager
def taking_torchs_threads() -> Iterator[int]:
    """Holds torch to one thread, and gives the number of workers to use instead."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield min(threads, _MOST_WORKERS)
    finally:
        torch.set_num_threads(threads)


def _in_order(
    jobs: Iterable[tuple[Callable[[], T], int]], workers: int, budget: int
) -> Generator[T, None, None]:
    """The jobs' results. Each job has a size, and those under way stay within `budget` together."""
    started: deque[tuple[Future[T], int]] = deque()
    pool = ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(1,))
    try:
        for job, size in jobs:
            while started and (
                len(started) == _AHEAD or size + sum(s for _, s in started) > budget
            ):
                yield started.popleft()[0].result()
            started.append((pool.submit(job), size))
        while started:
            yield started.popleft()[0].result()
    finally:
        pool.shutdown(cancel_futures=True)
