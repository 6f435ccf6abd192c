from pathlib import Path
from typing import Annotated

import typer

from vgpu_cli import flags

_NOT_ALL_JUDGED = 3


def check(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(
            help="Manifests as YAML or JSON, or folders of them.",
            show_default="standard input",
            exists=True,
            allow_dash=True,
        ),
    ] = None,
    convert_queues: Annotated[
        bool,
        typer.Option(
            "--convert-queues",
            help="Print Volcano's, KAI's and Koordinator's queues as VGPUQueues instead.",
        ),
    ] = False,
    namespace: Annotated[
        str, typer.Option("--namespace", "-n", help="The namespace of objects that name none.")
    ] = "default",
    scheduler_alias: flags.Aliases = None,
    dialects: flags.Dialects = "",
    output: flags.Output = flags.Format.TEXT,
) -> None:
    """Say what each pod in these manifests would get, in any dialect. Needs no cluster.

    Exits with 1 if a pod would be refused or a file cannot be read, and else with 3 if some GPUs
    may have been missed.
    """
    from vgpu_api import names
    from vgpu_cli.check import files
    from vgpu_cli.views import printing, requests

    options = flags.dialects_in(dialects)
    manifests, errors = files.read_all(paths or [files.STDIN])
    if convert_queues:
        from vgpu_cli.views import conversions

        raise typer.Exit(0 if conversions.show(manifests, errors, options, output) else 1)
    schedulers = (names.SCHEDULER, *flags.split(scheduler_alias))
    report = requests.check(manifests, errors, options, schedulers, namespace)
    printing.show(report, output, requests.draw)
    if report.errors or any(pod.refusal for pod in report.pods):
        raise typer.Exit(1)
    if report.not_judged:
        raise typer.Exit(_NOT_ALL_JUDGED)
