"""What is booked and what waits, read at each scrape. No label names a pod."""

import asyncio
import collections
import datetime
import time
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from typing import TypeVar

from vgpu_api.k8s.quantity import MIB
from vgpu_operator.core.model.node_info import NodeInfo
from vgpu_operator.core.model.policies import Measure
from vgpu_operator.core.model.reasons import Code, Diagnosis, Eviction
from vgpu_operator.core.model.reservations import Phase
from vgpu_operator.status.gauge_table import GaugeTable
from vgpu_operator.watch.event_handlers import EventHandlers

T = TypeVar("T")

_MOST_NAMESPACES = 500
_NO_POOL = "_none"  # Prometheus drops a label that is empty.
_QUANTUM_S = 0.01
_QUOTA_UNITS = {
    Measure.GPUS: ("gpus", 1),
    Measure.MEMORY: ("bytes", MIB),
    Measure.PERCENT: ("memory-percent", 1),
    Measure.CORES: ("cores", 1),
}


class StateMetrics:
    """Works out the gauges. Planning goes on meanwhile, so each part walks through a copy."""

    def __init__(self, handlers: EventHandlers, diagnoses: Mapping[str, Diagnosis]) -> None:
        self._handlers = handlers
        self._view = handlers.planner.view
        self._diagnoses = diagnoses
        self._quantum_ends = 0.0

    async def text(self) -> list[bytes]:
        node_infos = list(self._view.nodes.values())  # Values: they show one moment.
        tables = [
            *await self._waiting(),
            self._reserved(),
            *self._by_queue(),
            *self._by_reservation(),
            await self._by_quota(),
            await self._by_node(node_infos),
            await self._by_gpu(node_infos),
            await self._by_namespace(node_infos),
        ]
        families = (family for table in tables for family in table.families())
        return [family async for family in self._paced(families)]

    async def _paced(self, items: Iterable[T]) -> AsyncIterator[T]:
        for item in items:
            yield item
            if time.monotonic() > self._quantum_ends:
                await asyncio.sleep(0)
                self._quantum_ends = time.monotonic() + _QUANTUM_S

    async def _waiting(self) -> tuple[GaugeTable, GaugeTable]:
        births: dict[Code, list[str]] = {code: [] for code in Code}
        outcomes: collections.Counter[Eviction | None] = collections.Counter()
        async for uid, diagnosis in self._paced(dict(self._diagnoses).items()):
            if pending := self._handlers.pending.get(uid):
                births[diagnosis.code].append(pending.created)
                outcomes[diagnosis.eviction] += 1
        by_reason = GaugeTable(
            ["reason"],
            waiting_pods="Pods that cannot be placed, by reason.",
            longest_wait_seconds="The age of the oldest of them.",
        )
        for code, created in births.items():
            by_reason.add([code], len(created), _age_s(min(created, default="")))
        by_outcome = GaugeTable(
            ["outcome"], waiting_pods_by_eviction="Waiting pods, by what eviction can do."
        )
        for outcome in Eviction:
            by_outcome.add([outcome], outcomes[outcome])
        return by_reason, by_outcome

    def _reserved(self) -> GaugeTable:
        table = GaugeTable(
            [], holds="Requests that have room held.", fences="Starved requests that have a fence."
        )
        table.add([], len(self._view.nominations), self._view.fence_count)
        return table

    def _by_queue(self) -> tuple[GaugeTable, GaugeTable]:
        table = GaugeTable(
            ["queue"],
            queue_used_gpus="What it and the queues below it use.",
            queue_guaranteed_gpus="Its guarantees, in all pools.",
            queue_limit_gpus="Its limit, where it has one.",
        )
        by_pool = GaugeTable(
            ["queue", "pool"],
            queue_pool_used_gpus="What it and the queues below it use of one pool.",
            queue_pool_guaranteed_gpus="Its guarantee there.",
            queue_pool_limit_gpus="Its limit there, where it has one.",
        )
        for name, queue in self._view.queues.declared.items():
            totals = self._view.used_by(name), queue.guaranteed_in_all, queue.limit
            table.add([name], *map(_in_gpus, totals))
            for pool, share in self._view.shares_of(queue).items():
                by_pool.add([name, pool or _NO_POOL], *map(_in_gpus, share))
        return table, by_pool

    def _by_reservation(self) -> tuple[GaugeTable, GaugeTable]:
        by_state = GaugeTable(["state"], reservations="Reservations, by state.")
        table = GaugeTable(
            ["reservation", "queue"],
            reservation_wanted_gpus="What it asks for, until it ends.",
            reservation_gpus="Those that it can count on.",
            reservation_used_gpus="What its queue's pods have on them.",
            reservation_lent_gpus="What other queues' pods have on them.",
        )
        phases = collections.Counter[Phase]()
        for booking, phase, used, lent in self._view.reservations():
            phases[phase] += 1
            if phase is not Phase.ENDED:
                each = booking.reservation
                table.add(
                    [each.name, each.queue], each.gpus, booking.secured, used / 1000, lent / 1000
                )
        for phase in Phase:
            by_state.add([phase], phases[phase])
        return by_state, table

    async def _by_quota(self) -> GaugeTable:
        table = GaugeTable(
            ["namespace", "quota", "key", "unit"],
            quota_used="What counts against a GPU key of a ResourceQuota.",
            quota_limit="What that key allows.",
        )
        async for namespace, caps in self._paced(dict(self._view.caps).items()):
            for cap in caps:
                unit, scale = _QUOTA_UNITS[cap.measure]
                used = self._view.used_of(namespace, cap)
                table.add([namespace, cap.quota, cap.key, unit], used * scale, cap.hard * scale)
        return table

    async def _by_node(self, node_infos: Sequence[NodeInfo]) -> GaugeTable:
        table = GaugeTable(["node"], node_ready="1 while a node with a VGPUNode can take slices.")
        async for node_info in self._paced(node_infos):
            if node_info.inventory:
                table.add([node_info.name], int(not node_info.unready))
        return table

    async def _by_gpu(self, node_infos: Sequence[NodeInfo]) -> GaugeTable:
        table = GaugeTable(
            ["node", "gpu"],
            gpu_bookable_memory_bytes="Memory that can be booked.",
            gpu_booked_memory_bytes="Memory that is booked.",
            gpu_booked_cores="Percent of compute that is booked.",
            gpu_booked_containers="Containers that share the GPU.",
        )
        async for node_info in self._paced(each.settled for each in node_infos):
            for gpu in node_info.gpus:
                mib, cores, containers = node_info.load(gpu)
                table.add(
                    [node_info.name, gpu.uuid], gpu.memory_mib * MIB, mib * MIB, cores, containers
                )
        return table

    async def _by_namespace(self, node_infos: Sequence[NodeInfo]) -> GaugeTable:
        mib: collections.Counter[str] = collections.Counter()
        percent: collections.Counter[str] = collections.Counter()
        async for node_info in self._paced(each.settled for each in node_infos):
            of_instances = {gpu.uuid: gpu.mig.cores for gpu in node_info.gpus if gpu.mig}
            for allocation in node_info.allocations.values():
                for uuid, load in allocation.loads.items():
                    mib[allocation.namespace] += load.memory_mib
                    percent[allocation.namespace] += of_instances.get(uuid, load.cores)
        for namespace, _ in mib.most_common()[_MOST_NAMESPACES:]:
            mib["_other"] += mib.pop(namespace)
            percent["_other"] += percent.pop(namespace)
        table = GaugeTable(
            ["namespace"],
            namespace_booked_memory_bytes="GPU memory that is booked.",
            namespace_booked_cores="Compute booked, at 100 a GPU.",
        )
        for namespace in mib:
            table.add([namespace], mib[namespace] * MIB, percent[namespace])
        return table


def _in_gpus(thousandths: int | None) -> float | None:
    return None if thousandths is None else thousandths / 1000


def _age_s(timestamp: str) -> int:
    """The age is never negative, although the API server's clock may be ahead of ours."""
    if not timestamp:
        return 0
    return max(0, int(time.time() - datetime.datetime.fromisoformat(timestamp).timestamp()))
