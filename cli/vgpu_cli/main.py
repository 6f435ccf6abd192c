"""The `vgpu` command, which is also `kubectl vgpu`."""

from typing import Annotated

import typer

from vgpu_cli import running
from vgpu_cli.commands import (
    agent,
    check,
    clear_fault,
    cordon,
    demo,
    doctor,
    explain,
    node_template,
    operator,
    probe,
    replay,
    resize,
    status,
    top,
)

_BRIEF = ("status", "top", "explain", "check", "doctor")

app = typer.Typer(
    help="Share NVIDIA GPUs between Kubernetes pods.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        import importlib.metadata

        typer.echo(importlib.metadata.version("vgpu-operator"))
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    if context.invoked_subcommand in _BRIEF:
        context.with_resource(running.briefly())


app.command()(demo.demo)
app.command()(status.status)
app.command()(top.top)
app.command()(explain.explain)
app.command()(resize.resize)
app.command()(check.check)
app.command()(doctor.doctor)
app.command()(cordon.cordon)
app.command()(cordon.uncordon)
app.command()(cordon.drain)
app.command()(clear_fault.clear_fault)
app.command()(node_template.node_template)
app.command()(replay.replay)
app.command()(operator.operator)
app.command()(agent.agent)
app.command(hidden=True)(probe.probe)
