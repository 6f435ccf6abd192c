"""Prints converted queues for kubectl, and what became of their fields for people."""

import typer

from vgpu_api import text
from vgpu_cli.check import kubectl_yaml
from vgpu_cli.check.files import Manifest
from vgpu_cli.conversion import tree
from vgpu_cli.flags import Format
from vgpu_cli.views import printing
from vgpu_operator.parsing.dialects.options import DialectOptions


def show(
    manifests: list[Manifest], errors: list[str], options: DialectOptions, output: Format
) -> bool:
    """Says whether all went well. `errors` are those of reading the files."""
    converted = tree.convert(manifests, options)
    errors = [*errors, *converted.errors]
    if not (converted.queues or errors):
        errors.append("the inputs hold no Queue of Volcano or KAI, and no ElasticQuota, to convert")
    if output is Format.JSON:
        listed = {"apiVersion": "v1", "kind": "List", "items": converted.queues}
        printing.show(listed, output, list)
    else:
        typer.echo(kubectl_yaml.dump(converted.queues), nl=False)
    for level, remarks in ("note", converted.notes), ("error", errors):
        for remark in remarks:
            typer.echo(text.printable(f"{level}: {remark}"), err=True)
    return not errors
