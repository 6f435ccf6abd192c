"""Checkpoints, at which long work can be stopped or paused."""

import contextvars
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

_ITEMS_BETWEEN_CHECKPOINTS = 256

ON_CHECKPOINT: contextvars.ContextVar[Callable[[], object]] = contextvars.ContextVar(
    "on_checkpoint", default=lambda: None
)


def checkpoint() -> None:
    """Call this only where all changes made so far are inside a trial, since it may raise."""
    ON_CHECKPOINT.get()()


def paced(items: Iterable[T]) -> Iterator[T]:
    """Yields the items, with a checkpoint now and then."""
    for count, item in enumerate(items, 1):
        if not count % _ITEMS_BETWEEN_CHECKPOINTS:
            checkpoint()
        yield item
