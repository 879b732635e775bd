"""Work in threads that stops promptly on a failure or on Ctrl-C."""

from __future__ import annotations

import os
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")
_BATCHES = 64
_SECONDS_TO_STOP = 5
_current = threading.local()


def cores() -> int:
    """Return how many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def check_stopped() -> None:
    """Raise InterruptedError if this thread's workers were stopped. Long work calls this now and then."""
    if (workers := getattr(_current, "workers", None)) and workers.stopped:
        raise InterruptedError


@contextmanager
def when_stopped(action: Callable[[], object]) -> Iterator[None]:
    """Wrap work that blocks. If this thread's workers are stopped, another thread calls `action` to end the wait."""
    actions = _current.workers.actions if hasattr(_current, "workers") else []
    actions.append(action)
    try:
        check_stopped()
        yield
    finally:
        actions.remove(action)


class Workers:
    """A pool of threads. Leaving the `with` block stops what is not done.

    The threads are daemons, unlike ThreadPoolExecutor's, so that one that waits on a dead server cannot hold up exit.
    """

    def __init__(self, count: int) -> None:
        self.stopped = False
        self.actions: list[Callable[[], object]] = []
        self._count = count
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._futures: list[Future[Any]] = []
        self._threads: list[threading.Thread] = []
        self._outer = ExitStack()

    def __enter__(self) -> Workers:
        self._outer.enter_context(when_stopped(self._stop))
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()
        for _thread in self._threads:
            self._jobs.put(None)
        deadline = time.monotonic() + _SECONDS_TO_STOP
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
        self._outer.close()

    def submit(self, work: Callable[..., R], *arguments: Any) -> Future[R]:
        future: Future[R] = Future()
        self._futures.append(future)
        self._jobs.put((future, partial(work, *arguments)))
        if len(self._threads) < self._count:
            thread = threading.Thread(target=self._serve, daemon=True)
            thread.start()
            self._threads.append(thread)
        return future

    def wait(self, futures: Iterable[Future[Any]] | None = None) -> None:
        """Wait for these, or for all. The failure of any job is raised at once."""
        wanted = set(self._futures if futures is None else futures)
        pending = set(self._futures)
        while pending & wanted:
            done, pending = wait(pending, return_when=FIRST_COMPLETED)
            for future in done:
                future.result()

    def _stop(self) -> None:
        self.stopped = True
        for action in list(self.actions):
            action()

    def _serve(self) -> None:
        _current.workers = self
        while job := self._jobs.get():
            future, work = job
            try:
                check_stopped()
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)


def in_parallel(work: Callable[[T], R], items: Iterable[T], count: int = 8) -> list[R]:
    """Return the result of `work` for each item, in order. The first failure stops the rest."""
    with Workers(count) as workers:
        futures = [workers.submit(work, item) for item in items]
        workers.wait()
        return [future.result() for future in futures]


def for_each_in_parallel(work: Callable[[T], object], items: Sequence[T]) -> None:
    """Do a little work for each of very many items. A thread's job for each would cost more than the work."""

    def work_through(batch: Sequence[T]) -> None:
        for item in batch:
            check_stopped()
            work(item)

    size = max(1, len(items) // _BATCHES)
    batches = [items[start : start + size] for start in range(0, len(items), size)]
    in_parallel(work_through, batches, min(cores() + 1, 8))
