"""Runs a command, and turns the errors that a person can fix into one line."""

import contextlib
import gc
import os
from collections.abc import Coroutine, Iterator
from typing import Any, NoReturn, TypeVar

import typer

from vgpu_api import text
from vgpu_api.errors import InvalidError, SetupError

T = TypeVar("T")


def run(command: Coroutine[Any, Any, None]) -> None:
    import uvloop

    from vgpu_api.client.failures import KubeError

    try:
        uvloop.run(command)
    except (InvalidError, SetupError, KubeError) as error:
        fail(str(error))


@contextlib.contextmanager
def briefly() -> Iterator[None]:
    """For a command that makes many objects, keeps nearly all of them, and exits."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy would start one for each core.
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # Or else Python goes through them all as it exits.
        gc.enable()


async def unless_interrupted(job: Coroutine[Any, Any, T]) -> T:
    """Runs the job until a signal cancels it. Further signals do not cut its clean-up short."""
    import asyncio
    import signal

    from vgpu_api.process import tasks

    stop = tasks.set_on_signal(asyncio.Event())
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, stop.set)
    task = asyncio.create_task(job)
    await tasks.first_of([task, asyncio.create_task(stop.wait())])
    if task.cancelled():
        raise typer.Exit(128 + signal.SIGINT)
    return task.result()


def fail(message: str) -> NoReturn:
    typer.echo("\n".join(map(text.printable, f"error: {message}".splitlines())), err=True)
    raise typer.Exit(1)
