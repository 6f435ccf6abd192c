import importlib.util
from pathlib import Path
from typing import Annotated

import typer

from vgpu_cli import running


def demo(
    keep: Annotated[bool, typer.Option("--keep", help="Leave the cluster running.")] = False,
    stop: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Stop a cluster that --keep left running.")
    ] = None,
) -> None:
    """Run a workload on a local cluster with simulated GPUs. Needs no root, Docker or GPU."""
    if not all(map(importlib.util.find_spec, ("rattler", "psutil"))):
        running.fail('the demo needs its extra. In a checkout, run: pip install ".[demo]"')

    from vgpu_cli.demo import tour

    running.run(tour.stop(stop) if stop else tour.run(keep=keep))
