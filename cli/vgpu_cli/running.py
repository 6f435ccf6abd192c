"""Runs a command, and turns the errors that a person can fix into one line."""

from collections.abc import Coroutine
from typing import Any, NoReturn

import typer

from vgpu_api import text
from vgpu_api.errors import InvalidError, SetupError


def run(command: Coroutine[Any, Any, None]) -> None:
    import uvloop

    from vgpu_api.kube import KubeError

    try:
        uvloop.run(command)
    except (InvalidError, SetupError, KubeError) as error:
        fail(str(error))


def fail(message: str) -> NoReturn:
    typer.echo("\n".join(map(text.printable, f"error: {message}".splitlines())), err=True)
    raise typer.Exit(1)
