"""Keeps each VGPUQueue's status, and answers the controllers that wait on a PodGroup."""

import asyncio
import collections
import functools
from typing import Any

from vgpu_api import paths
from vgpu_api.events import Event, Subject
from vgpu_api.sharing import ForeignObject
from vgpu_operator.cluster.groups import Groups
from vgpu_operator.cluster.intake import Intake
from vgpu_operator.cluster.outbox import Lane, Outbox
from vgpu_operator.cluster.sharing_sources import SharingSources
from vgpu_operator.core.planner import Planner
from vgpu_operator.core.sharing import queues
from vgpu_operator.core.sharing.members import State
from vgpu_operator.parsing import declarations, sharing

_EVERY_S = 1


class SharingReports:
    def __init__(self, intake: Intake, sources: SharingSources, outbox: Outbox) -> None:
        self._intake = intake
        self._sources = sources
        self._outbox = outbox
        self._warned: set[str] = set()

    async def run(self, changed: asyncio.Event) -> None:
        while True:
            changed.clear()
            self._report_queues()
            self._report_groups()
            await asyncio.sleep(_EVERY_S)
            await changed.wait()

    def _report_queues(self) -> None:
        items = self._sources.queues.items
        for name, status in summaries(self._intake.planner).items() if items else ():
            if name in items and items[name].status != status:
                self._patch(f"{paths.VGPUQUEUES}/{name}/status", status)
                if status["reason"] and status["reason"] != items[name].status.get("reason"):
                    message = f"It admits nothing: {status['reason']}."
                    self._intake.listener.warn(
                        Event(Subject.of("VGPUQueue", items[name]), "InvalidQueue", message)
                    )

    def _report_groups(self) -> None:
        planner = self._intake.planner
        tenancy, warned = planner.books.tenancy, set()
        gangs = (next(iter(members.values())) for members in tenancy.by_gang.values())
        in_use = {each.tenure.group for each in gangs if each.state is not State.ELSEWHERE}
        in_use |= (
            {pod.tenure.group for pod in planner.roster.pods.values()} if tenancy.groups else set()
        )
        for groups in self._sources.groups:
            for source in groups.items.values():
                self._admit(groups, source)
                key = groups.kind.key(source.metadata.namespace, source.metadata.name)
                if key in in_use and (fields := sharing.ignored_fields(groups.kind, source)):
                    warned.add(source.metadata.uid)
                    if source.metadata.uid not in self._warned:
                        message = (
                            f"vgpu ignores spec.{', spec.'.join(fields)}: it is not supported."
                        )
                        self._intake.listener.warn(
                            Event(Subject.of("PodGroup", source), "Unsupported", message)
                        )
        self._warned = warned

    def _admit(self, groups: Groups, source: ForeignObject) -> None:
        """Some controllers create no pods while a Volcano PodGroup is Pending.

        Where Volcano itself is installed, that is its business, unless we answer to its name.
        """
        namespace, name = source.metadata.namespace, source.metadata.name
        ours = "volcano" in self._intake.schedulers or "queues" not in groups.neighbours
        if (
            groups.kind == declarations.VOLCANO
            and ours
            and source.status.get("phase", "Pending") == "Pending"
        ):
            path = f"{groups.base}/namespaces/{namespace}/podgroups/{name}"
            self._patch(
                f"{path}/status" if "podgroups/status" in groups.neighbours else path,
                {"phase": "Inqueue"},
            )

    def _patch(self, path: str, status: dict[str, Any]) -> None:
        self._outbox.put(Lane.USAGE, path, functools.partial(self._write, path, status))

    async def _write(self, path: str, status: dict[str, Any]) -> None:
        await self._outbox.turn()
        await self._outbox.kube.patch(path, {"status": status})


def summaries(planner: Planner) -> dict[str, dict[str, Any]]:
    """By queue."""
    tenancy = planner.books.tenancy
    waiting: collections.Counter[str] = collections.Counter()
    held = (seat.pod for hold in planner.holds for seat in hold.seats)
    leaves = collections.Counter(
        tenancy.home_of(pod.tenure.gang) or tenancy.queue_of(pod.tenure, pod.namespace)
        for pod in (*planner.roster.pods.values(), *held)
    )
    for leaf, count in leaves.items():
        for queue in tenancy.tree.path(leaf):
            waiting[queue.name] += count
    return {
        name: {
            "used": queues.gpus(tenancy.used[name]),
            "guaranteed": queues.gpus(queue.guaranteed),
            "limit": "none" if queue.limit is None else queues.gpus(queue.limit),
            "waiting": waiting[name],
            "valid": str(name not in tenancy.tree.problems),
            "reason": tenancy.tree.problems.get(name, ""),
        }
        for name, queue in tenancy.tree.declared.items()
    }
