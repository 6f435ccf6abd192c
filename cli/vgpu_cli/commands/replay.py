import enum
import functools
import importlib.util
from pathlib import Path
from typing import Annotated

import typer

from vgpu_api.errors import InvalidError, SetupError
from vgpu_cli import flags, running


class PolicyName(enum.StrEnum):
    """The values of --policy."""

    ROOM = "room"
    ROOM_GPU_ONLY = "room-gpu-only"
    FGD = "fgd"
    BEST_FIT = "best-fit"
    HAMI = "hami"
    ALL = "all"


def replay(
    nodes: Annotated[Path, typer.Option(help="CSV: sn, cpu_milli, memory_mib, gpu, model.")],
    pods: Annotated[
        Path,
        typer.Option(
            help="CSV: name, cpu_milli, memory_mib, num_gpu, gpu_milli, and maybe gpu_spec."
        ),
    ],
    placements: Annotated[
        Path | None, typer.Option(help="Write where each pod went, under the first policy.")
    ] = None,
    policy: Annotated[
        list[PolicyName] | None,
        typer.Option(case_sensitive=False, show_default="room", help="May be given several times."),
    ] = None,
    load: Annotated[
        float | None,
        typer.Option(
            min=1, max=1000, help="Shuffle, and copy or drop pods to this percent of the GPUs."
        ),
    ] = None,
    departures: Annotated[
        float,
        typer.Option(min=0, max=100, help="Then replace pods at random, this many times over."),
    ] = 0,
    moves: Annotated[
        bool, typer.Option("--moves", help="Take every pod to be movable, and count the moves.")
    ] = False,
    seed: Annotated[int, typer.Option(min=0, help="For --load and --departures.")] = 0,
    plot: Annotated[
        Path | None, typer.Option(help="Draw idle GPUs against load, as PNG or SVG.")
    ] = None,
    output: flags.Output = flags.Format.TEXT,
) -> None:
    """Run a trace of pods through the planner, and see how many GPUs stay idle."""
    if plot and not importlib.util.find_spec("matplotlib"):
        running.fail('--plot needs its extra. In a checkout, run: pip install ".[plot]"')
    for written in filter(None, (placements, plot)):
        if written.resolve() in (nodes.resolve(), pods.resolve()):
            running.fail(f"{written} is an input; write the result to another file")

    from rich.console import Console
    from rich.progress import Progress

    from vgpu_cli.replay import output as results
    from vgpu_cli.replay import playing, traces
    from vgpu_cli.views import printing

    chosen = policy or [PolicyName.ROOM]
    if PolicyName.ALL in chosen:
        chosen = [name for name in PolicyName if name is not PolicyName.ALL]
    console = Console(stderr=True)
    try:
        cluster, trace = traces.read_nodes(nodes), traces.read_pods(pods)
        capacity = playing.capacity_of(cluster)
        script = playing.script_of(trace, capacity, load, departures, seed)
        arrivals = sum(not isinstance(event, playing.Departure) for event in script)
        report = results.Replay(
            nodes=len(cluster),
            gpus=capacity // traces.MILLI,
            pods=arrivals,
            allows_moves=moves,
            outcomes=[],
        )
        with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
            for name in dict.fromkeys(chosen):
                advance = functools.partial(bar.advance, bar.add_task(name, total=len(script)))
                packing = playing.policy_named(name, cluster, trace, seed)
                outcome, placed = playing.play(
                    name.value, packing, cluster, script, advance, moves=moves
                )
                if placements and not report.outcomes:
                    results.write_placements(placements, script, placed)
                report.outcomes.append(outcome)
        printing.show(report, output, results.draw)
        if plot:
            results.write_plot(plot, report)
    except (InvalidError, SetupError, OSError) as error:
        running.fail(str(error))
