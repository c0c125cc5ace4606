"""Working on several weights at once, each on one thread.

A merge's steps are small, so that they stay in the cache. torch's threads would mostly wait for
each other within them, and on a busy machine take many times as long as one thread.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import torch

T = TypeVar("T")

_MOST_WORKERS = 8  # Python's own share of the work leaves nothing to gain from more
_AHEAD = 2 * _MOST_WORKERS  # the same for any number of them, and so is the files' layout


@contextmanager
def taking_torchs_threads() -> Iterator[int]:
    """Holds torch to one thread, and gives the number of workers to use instead."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield min(threads, _MOST_WORKERS)
    finally:
        torch.set_num_threads(threads)


def in_order(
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
