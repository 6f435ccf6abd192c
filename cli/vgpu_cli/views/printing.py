"""Prints a report as text, JSON or YAML."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec
import typer

from vgpu_api import text
from vgpu_cli.flags import Format
from vgpu_cli.views import yaml_output


class Report(msgspec.Struct, rename="camel", kw_only=True):
    """The base of what a command prints, as a table or as JSON or YAML."""


def show(report: Any, output: Format, draw: Callable[[Any], Iterable[str]]) -> None:
    """A list of reports is drawn one by one."""
    if output is Format.JSON:
        typer.echo(msgspec.json.format(msgspec.json.encode(report)))
    elif output is Format.YAML:
        typer.echo(yaml_output.encode(report), nl=False)
    else:
        parts = report if isinstance(report, list) else [report]
        typer.echo("\n\n".join("\n".join(draw(part)) for part in parts))


def table(rows: Sequence[Sequence[str]], *, indent: str = "") -> list[str]:
    """Never wrapped, like kubectl's, so that grep finds whole rows."""
    if not "".join(map("".join, rows)).isprintable():
        rows = [[text.printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
