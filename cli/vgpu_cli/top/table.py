"""`vgpu top` as text."""

from collections.abc import Callable, Iterator
from typing import Any

from vgpu_api import text
from vgpu_api.k8s import duration
from vgpu_api.k8s.quantity import format_mib
from vgpu_cli.top.report import GroupRow, PodRow, Row, Size, Top
from vgpu_cli.views import printing

_MISSING = "?"
_AMOUNTS = ("GPUS", "SPARE", "MEMORY", "USED", "PEAK", "COMPUTE", "USED", "PEAK")
_OF_POD = ("NAMESPACE", "POD", *_AMOUNTS, "IDLE", "WOULD DO")
_OF_GROUP = (*_AMOUNTS, "PODS", "IDLE", "UNMEASURED")


def draw(top: Top) -> Iterator[str]:
    where = text.printable(f" in namespace {top.namespace}") if top.namespace else ""
    if not top.rows:
        yield f"No pod{where} has a slice."
        return
    header = _OF_POD if top.by == "pod" else (top.by.upper(), *_OF_GROUP)
    rows = (_of_pod(row) if isinstance(row, PodRow) else _of_group(row) for row in top.rows)
    yield from printing.table([header, *rows])
    yield ""
    total, idle_after = top.total, duration.text(top.idle_after_seconds)
    if total.spare_gpus is not None:
        yield (
            f"{total.spare_gpus:.2f} of {total.booked_gpus:.2f} booked GPUs{where} could be had "
            f"back: {total.idle_gpus:.2f} from {text.count(total.idle_pods, 'pod')} idle for "
            f"{idle_after} or more, and {total.spare_gpus - total.idle_gpus:.2f} by smaller slices."
        )
    if total.unmeasured_pods:
        yield (
            f"{_MISSING} is not measured, for {text.count(total.unmeasured_pods, 'pod')}: it has "
            "not started, its agent does not report, or NVML does not say."
        )


def _of_pod(row: PodRow) -> tuple[str, ...]:
    sizes = "; ".join(_size(each, is_named=len(row.would_do) > 1) for each in row.would_do)
    idle = _cell(row.idle_seconds, _roughly)
    return row.namespace, row.name, *_amounts(row), idle, sizes or _MISSING


def _of_group(row: GroupRow) -> tuple[str, ...]:
    return row.name, *_amounts(row), *map(str, (row.pods, row.idle_pods, row.unmeasured_pods))


def _amounts(row: Row) -> tuple[str, ...]:
    memory, cores = row.memory, row.cores
    return (
        *(_cell(gpus, "{:.2f}".format) for gpus in (row.booked_gpus, row.spare_gpus)),
        *(_cell(mib, format_mib) for mib in (memory.booked, memory.used, memory.peak)),
        *(_cell(percent, "{}%".format) for percent in (cores.booked, cores.used, cores.peak)),
    )


def _size(size: Size, *, is_named: bool) -> str:
    """The memory is exact, so that it can be asked for as it is written."""
    name = f"{size.container}=" if is_named else ""
    return name + _cell(size.memory_mib, "{}Mi".format) + (f", {size.cores}%" if size.cores else "")


def _roughly(seconds: int) -> str:
    return duration.text(seconds if seconds < 60 else seconds - seconds % 60)


def _cell(amount: float | None, in_words: Callable[[Any], str]) -> str:
    return _MISSING if amount is None else in_words(amount)
