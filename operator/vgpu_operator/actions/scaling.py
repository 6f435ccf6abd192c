"""Tells the autoscaler what each review found, by stand-in pods and by marks on the nodes."""

import asyncio
import functools
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence

from vgpu_api import autoscaling, text
from vgpu_api.client import paths
from vgpu_api.client.events import Event
from vgpu_api.client.failures import KubeError
from vgpu_api.client.watching import OptionalStore, Store
from vgpu_api.k8s import objects, pods
from vgpu_api.k8s.objects import Body
from vgpu_api.process import tasks
from vgpu_operator.actions import node_marks, stand_ins
from vgpu_operator.core.model.scaling import Marks, Outlook, StandIn
from vgpu_operator.watch.event_handlers import EventHandlers
from vgpu_operator.writing.writer import Writer

log = logging.getLogger(__name__)

_EVERY_S = 1
_PAUSE_FOR_EACH_CPU_S = 20
_PODS = paths.pods(autoscaling.STAND_INS)


class Scaling:
    """Has the planner review the cluster again and again, for one term as leader."""

    def __init__(
        self,
        writer: Writer,
        handlers: EventHandlers,
        post: Callable[[Event], None],
    ) -> None:
        self._writer, self._kube = writer.share(), writer.kube
        self._handlers = handlers
        self._autoscaler = handlers.planner.autoscaling.autoscaler
        self._post = post
        self._nodes = Store(self._kube, paths.NODES, objects.Node)
        self._pods = OptionalStore(self._kube, _PODS, pods.Pod, labels=autoscaling.STAND_IN_GROUP)
        self._made: set[str] = set()  # The watch may not show them yet.
        self._told: set[str] = set()
        self._refusal: KubeError | None = None
        self._has_failed = False

    async def run(self) -> None:
        await tasks.race(self._nodes.run(), self._pods.run(), self._keep_reviewing())

    async def _keep_reviewing(self) -> None:
        await self._nodes.synced.wait()
        await self._pods.synced.wait()
        while True:
            outlook = await self._review()
            if outlook:
                await self._carry_out(outlook)
            cpu_s = outlook.cpu_s if outlook else 0
            await asyncio.sleep(_EVERY_S + _PAUSE_FOR_EACH_CPU_S * cpu_s)

    async def _review(self) -> Outlook | None:
        done = asyncio.Queue[Outlook | None]()
        self._handlers.planner.review_scale(done.put_nowait)
        return await done.get()

    async def _carry_out(self, outlook: Outlook) -> None:
        """Marks the nodes last, so that a new one opens only once its stand-ins have gone."""
        if outlook.error and not self._has_failed:
            log.error("the review for the autoscaler failed", exc_info=outlook.error)
        self._has_failed = outlook.error is not None
        if outlook.stand_ins is None:
            return
        earlier, self._refusal = self._refusal, None
        await self._set_stand_ins(outlook.stand_ins)
        await self._mark_nodes(outlook.marks)
        if self._refusal and not earlier:
            log.warning("cannot tell the autoscaler: %s; see docs/autoscalers.md", self._refusal)

    async def _set_stand_ins(self, wanted: Sequence[StandIn]) -> None:
        """The old ones go first, so that no pod ever has two."""
        by_name = {stand_ins.name_of(each): each for each in wanted}
        found = {pod.metadata.name: pod for pod in self._pods.items.values()}
        stale = (found.keys() | self._made) - by_name.keys()
        self._made.clear()
        await asyncio.gather(*map(self._delete, stale))
        await asyncio.gather(
            *(self._create(name, each) for name, each in by_name.items() if name not in found)
        )
        # The autoscaler acts on each as soon as it has this, so a gang's get it close together.
        silent = (name for name, pod in found.items() if not pod.status.condition("PodScheduled"))
        await asyncio.gather(*map(self._refuse, self._made | (by_name.keys() & silent)))
        self._told &= {each.pod for each in wanted}

    async def _delete(self, name: str) -> None:
        await self._send(functools.partial(self._kube.request, "DELETE", f"{_PODS}/{name}"))

    async def _create(self, name: str, stand_in: StandIn) -> None:
        if not await self._send(lambda: self._kube.post(_PODS, stand_ins.manifest_of(stand_in))):
            return
        self._made.add(name)
        if stand_in.pod not in self._told and (pending := self._handlers.pending.get(stand_in.pod)):
            self._told.add(stand_in.pod)
            message = f"Asked the autoscaler for a node: {text.some(stand_in.templates)}"
            self._post(Event(pending.subject, "NodeRequested", message, warning=False))

    async def _refuse(self, name: str) -> None:
        patch = {"status": {"conditions": [stand_ins.UNSCHEDULABLE]}}
        await self._send(lambda: self._kube.patch(f"{_PODS}/{name}/status", patch))

    async def _mark_nodes(self, marks: Mapping[str, Marks]) -> None:
        """Nodes are kept before others are let go, since those may count on their room."""
        due = {
            name: wanted
            for name, node in self._nodes.items.items()
            if (wanted := marks.get(name) or _without_marks(node)) and self._differs(node, wanted)
        }
        for is_kept in True, False:
            batch = (name for name, wanted in due.items() if bool(wanted.kept) == is_kept)
            await asyncio.gather(*(self._mark(name, due[name]) for name in batch))

    def _differs(self, node: objects.Node, marks: Marks) -> bool:
        return any(
            node_marks.changes(
                marks,
                self._autoscaler,
                labels=node.metadata.labels,
                annotations=node.metadata.annotations,
                taint_keys=[each.key for each in node.spec.taints],
            )
        )

    async def _mark(self, name: str, marks: Marks) -> None:
        async def write() -> None:
            node = await self._kube.get(f"{paths.NODES}/{name}", Body)
            if patch := node_marks.patch_for(node, marks, self._autoscaler):
                await self._kube.patch(f"{paths.NODES}/{name}", patch)
                log.info("node %s %s", name, _in_words(marks), extra={"node": name})

        await self._send(write)

    async def _send(self, write: Callable[[], Awaitable[object]]) -> bool:
        """Tries the write once. If it fails, the next review asks for it again."""
        try:
            await self._writer.send(write, retry_if=lambda error: False)
        except KubeError as error:
            if not error.is_outdated or autoscaling.STAND_INS in str(error):
                self._refusal = error
            return False
        return True


def _without_marks(node: objects.Node) -> Marks | None:
    """For a node that the review left out. None where it is new, and the next will mark it."""
    is_new = any(each.key == autoscaling.STARTING.key for each in node.spec.taints)
    return None if is_new or autoscaling.TEMPLATE in node.metadata.labels else node_marks.UNMARKED


def _in_words(marks: Marks) -> str:
    if marks.is_starting:
        return "is starting"
    return f"is kept: {marks.kept}" if marks.kept else "may be removed"
