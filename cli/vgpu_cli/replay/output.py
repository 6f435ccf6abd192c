"""A replay's table, placements and plot."""

import csv
from collections.abc import Iterator, Mapping
from pathlib import Path

from vgpu_api.errors import SetupError
from vgpu_cli.replay.playing import Outcome, Script
from vgpu_cli.views import printing
from vgpu_cli.views.printing import Report
from vgpu_operator.core.model.allocations import Allocation
from vgpu_operator.core.model.pods import PendingPod

_PLOT_FROM_LOAD = 70  # Below this, every policy places every pod.


class Replay(Report, kw_only=True):
    """The report of a replay: the size of the trace, and each policy's outcome."""

    nodes: int
    gpus: int
    pods: int
    allows_moves: bool
    outcomes: list[Outcome]


def draw(replay: Replay) -> Iterator[str]:
    yield f"{replay.pods} pods onto {replay.nodes} nodes with {replay.gpus} GPUs"
    counts = ["placed", "refused", *(["moves"] if replay.allows_moves else [])]
    rows = [("POLICY", "IDLE", "IDLE GPUS", *map(str.upper, counts), "SECONDS", "REFUSED BY CLASS")]
    for each in replay.outcomes:
        idle = f"{each.idle_percent:.2f}%", f"{each.idle_percent * replay.gpus / 100:.1f}"
        classes = ", ".join(f"{kind}: {count}" for kind, count in each.refused_by_class.items())
        numbers = (str(getattr(each, count)) for count in counts)
        rows.append((each.policy, *idle, *numbers, f"{each.seconds}", classes))
    yield from printing.table(rows)


def write_placements(path: Path, script: Script, placed: Mapping[str, Allocation]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["name", "node", "gpus"])
        for pod in (event for event in script if isinstance(event, PendingPod)):
            node = gpus = ""
            if allocation := placed.get(pod.uid):
                node, gpus = allocation.node, "|".join(allocation.loads)
            writer.writerow([_as_text(pod.name), _as_text(node), gpus])


def _as_text(cell: str) -> str:
    """Escapes a cell that a spreadsheet would run as a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@")) else cell


def write_plot(path: Path, replay: Replay) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for outcome in replay.outcomes:
        loaded = [point for point in outcome.curve if point[0] >= _PLOT_FROM_LOAD] or outcome.curve
        loads, idle = zip(*loaded, strict=True)
        axes.plot(loads, [percent * replay.gpus / 100 for percent in idle], label=outcome.policy)
    axes.set(xlabel="GPUs requested, % of capacity", ylabel=f"Idle GPUs, of {replay.gpus}")
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.3)
    axes.legend()
    try:
        figure.savefig(path)
    except ValueError as error:
        raise SetupError(f"cannot write {path}: {error}") from None
