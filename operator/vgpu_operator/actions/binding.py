"""Sends Bindings. An assumed pod is forgotten only on evidence that its Binding did not land."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from typing import Any

from vgpu_api import names, slices
from vgpu_api.client import paths
from vgpu_api.client.failures import Failure, KubeError
from vgpu_api.k8s import pods
from vgpu_api.process import tasks
from vgpu_api.slices import Assignment
from vgpu_operator import metrics
from vgpu_operator.actions import gang_marks
from vgpu_operator.actions.claim_binding import ClaimBinder
from vgpu_operator.actions.volume_binding import VolumeBinder, VolumeError
from vgpu_operator.core.decisions import Bind
from vgpu_operator.core.model.allocations import Allocation, State
from vgpu_operator.core.model.reasons import Code, Diagnosis
from vgpu_operator.core.model.requests import Placement
from vgpu_operator.core.model.rivals import Permit
from vgpu_operator.parsing import pinning
from vgpu_operator.status.pod_status import PodStatus
from vgpu_operator.watch.event_handlers import EventHandlers
from vgpu_operator.watch.informers import Informers
from vgpu_operator.writing.intents import Intent, Intents
from vgpu_operator.writing.throttle import Throttle
from vgpu_operator.writing.writer import Writer

Annotations = dict[str, str]

_MOST_IN_FLIGHT = 64
_MOST_OF_ONE_GANG = 16  # The rest is left for other pods.
_MOST_IN_ONE_INTENT = 256
_BACKOFF_AFTER_REFUSAL_S = 10
_BACKOFF_AFTER_VOLUME_ERROR_S = 1
_BACKOFF_AFTER_CLAIM_ERROR_S = 2
_LAST_ANSWERS_S = 1
_ASK_EVERY_S = 0.05
_MOST_ASKS_PER_S = 500


class _OutdatedError(Exception):
    """The Binding named an older version of its pod."""


class Binder:
    """Binds the pods that the planner has assumed, for one term as leader."""

    def __init__(
        self,
        writer: Writer,
        intents: Intents,
        throttle: Throttle,
        handlers: EventHandlers,
        informers: Informers,
        pod_status: PodStatus,
    ) -> None:
        self.left_loose_ends = False
        """Whether it was stopped with Bindings still on their way."""
        self._writer = writer
        self._intents = intents
        self._kube = writer.kube
        self._throttle = throttle
        self._handlers = handlers
        self._planner = handlers.planner
        self._view = handlers.planner.view
        self._bound_pods = informers.bound_pods
        self._pod_status = pod_status
        self._volumes = VolumeBinder(writer, self._view.storage, informers.storage_changed)
        self._claims = ClaimBinder(writer, handlers)
        self._in_flight = asyncio.Semaphore(_MOST_IN_FLIGHT)
        self._tasks: dict[asyncio.Task[None], Bind] = {}

    @property
    def is_saturated(self) -> bool:
        """The planner should then wait, so that it never runs far ahead of the API server."""
        return self._in_flight.locked() or self._intents.is_behind

    async def has_capacity(self) -> None:
        if self._intents.is_behind:
            await self._intents.record()
        async with self._in_flight:
            pass

    def bind(self, decision: Bind) -> None:
        for pod, _ in decision.placements:
            self._pod_status.placed(pod.uid)
        task = asyncio.create_task(self._see_through(decision))
        self._tasks[task] = decision
        task.add_done_callback(self._tasks.pop)

    async def stop(self) -> None:
        """Whoever leads next lists the bound pods afresh, and so learns what did land."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_LAST_ANSWERS_S)
        for task, decision in self._tasks.items():
            self.left_loose_ends = True
            task.cancel()
            for pod, _ in decision.placements:
                self._planner.bind_failed(pod.uid)

    async def _see_through(self, decision: Bind) -> None:
        """No pod of a gang is bound until all of them have their volumes and their claims."""
        began, placements = time.monotonic(), decision.placements
        with_volumes = [allocation for _, allocation in placements if allocation.volume_choices]
        if with_volumes and not all(await asyncio.gather(*map(self._bind_volumes, with_volumes))):
            for pod, _ in placements:
                self._planner.bind_failed(pod.uid, _BACKOFF_AFTER_VOLUME_ERROR_S)
        elif any(each.resource_claims for _, each in placements) and (
            why := await self._bind_claims(placements)
        ):
            for _, allocation in placements:
                self._give_up(allocation, why, _BACKOFF_AFTER_CLAIM_ERROR_S)
        elif not await self._is_permitted(decision):
            for pod, _ in placements:
                self._planner.bind_failed(pod.uid)
        else:
            for at in range(0, len(placements), _MOST_IN_ONE_INTENT):
                await self._bind_all(placements[at : at + _MOST_IN_ONE_INTENT], began)

    async def _bind_claims(self, placements: Sequence[Placement]) -> str:
        claims = [hold.key for _, each in placements for hold in each.resource_claims]
        intent = Intent(claims=claims, created=max(pod.created for pod, _ in placements))
        # Unless these writes count as in flight, the planner runs far ahead of them.
        async with self._intents.declared(intent), self._in_flight:
            return await self._claims.bind(placements)

    async def _bind_all(self, placements: Sequence[Placement], began: float) -> None:
        keys = [allocation.key for _, allocation in placements]
        intent = Intent(pods=keys, created=max(pod.created for pod, _ in placements))
        async with self._intents.declared(intent):
            if len(placements) == 1:
                await self._bind_each(iter(placements), began)
            else:
                shared, workers = iter(placements), min(len(placements), _MOST_OF_ONE_GANG)
                await asyncio.gather(*(self._bind_each(shared, began) for _ in range(workers)))

    async def _is_permitted(self, decision: Bind) -> bool:
        """Waits while another scheduler could be giving the same room to a pod of its own."""
        while (permit := self._planner.permit(decision)) is Permit.WAIT:
            # Asking costs time for each pod, and for each other request that asks too.
            askers = len(self._tasks) + len(decision.placements)
            await asyncio.sleep(max(_ASK_EVERY_S, askers / _MOST_ASKS_PER_S))
        return permit is Permit.ALLOW

    async def _bind_each(self, placements: Iterator[Placement], began: float) -> None:
        for placement in placements:
            if await self._bind(placement.allocation, self._annotations_of(placement)):
                metrics.BOUND.inc()
                metrics.BIND_SECONDS.observe(time.monotonic() - began)
                self._pod_status.bound(placement.allocation)

    def _annotations_of(self, placement: Placement) -> Annotations:
        """The API server copies a Binding's annotations onto the pod in the same write."""
        pod, given = placement
        noted = {}
        replaces = self._view.predecessor_of(pod.uid)
        if given.slices or given.resource_claims or pod.membership.gang or replaces:
            assignment = Assignment(
                1,
                given.uid,
                self._claims.slices_of(given) if given.resource_claims else given.slices,
                given.queue,
                given.charge,
                given.gang_size,
                given.gang_started,
                replaces,
            )
            noted[names.SLICES] = slices.encode(assignment)
        if pod.with_env_from:
            noted |= pinning.annotations(pod, given.slices, self._view.node(given.node).gpus)
        if pod.membership.gang:
            noted[names.PROVISIONAL] = gang_marks.ON_BINDING
        return noted

    async def _bind_volumes(self, allocation: Allocation) -> bool:
        uid, node = allocation.uid, allocation.node
        claims = ", ".join(choice.claim for choice in allocation.volume_choices)
        message = f"Waiting for a volume: placed on {node}, until {claims} is bound there."
        self._pod_status.waiting(uid, Diagnosis(Code.PROVISIONING, message))
        try:
            await self._volumes.bind(allocation, lambda: uid in self._handlers.pending)
            if not self._view.volumes_in_reach(allocation):
                raise VolumeError(f"a new volume is out of reach of {node}")
        except VolumeError as error:
            self._give_up(allocation, str(error), _BACKOFF_AFTER_VOLUME_ERROR_S)
            return False
        return True

    async def _bind(self, allocation: Allocation, noted: Annotations) -> bool:
        """Repeats the same Binding until its fate is known. Returns whether it landed."""
        may_have_landed = False
        pauses = tasks.backoff()
        while True:
            async with self._in_flight:
                try:
                    return await self._try(allocation, noted, may_have_landed=may_have_landed)
                except _OutdatedError:
                    continue
                except KubeError as error:
                    if not (error.retryable or may_have_landed):
                        self._give_up(allocation, str(error), _BACKOFF_AFTER_REFUSAL_S)
                        return False
                    may_have_landed |= error.may_have_landed
                    self._report_failure(allocation, f"{error}; trying again")
                    pause_s = max(next(pauses), error.retry_after_s)
                    if error.failure in (Failure.NO_ANSWER, Failure.BUSY):
                        # The server is down or busy, so this stays in flight and slows the others.
                        await asyncio.sleep(pause_s)
                        continue
            await asyncio.sleep(pause_s)

    async def _try(
        self, allocation: Allocation, noted: Annotations, *, may_have_landed: bool
    ) -> bool:
        uid, path = allocation.uid, paths.pod(allocation.namespace, allocation.name)
        await self._writer.permit()
        if self._view.state_of(uid) is not State.ASSUMED:  # The watch has settled it.
            return may_have_landed and self._has_landed(allocation)
        if (pending := self._handlers.pending.get(uid)) is None:
            return await self._settle(allocation, noted, path)
        # The node may have closed while this Binding waited for its turn or for a volume.
        if not may_have_landed and (why := self._obstacle_to(allocation)):
            self._give_up(allocation, why, backoff_s=0)
            return False
        listings, body = self._bound_pods.listings, _binding(allocation, noted, pending.version)
        try:
            with self._throttle.binding():
                await self._kube.post(f"{path}/binding", body)
        except KubeError as error:
            if not error.is_outdated:
                raise
            return await self._settle(allocation, noted, path, pending.version)
        self._leave_to_watch(uid, listings)
        return True

    async def _settle(
        self, allocation: Allocation, noted: Annotations, path: str, sent: str = ""
    ) -> bool:
        """Reads the pod, since nothing else tells one that is bound from one that is deleted."""
        uid, listings = allocation.uid, self._bound_pods.listings
        pod = await self._kube.find(path, pods.Pod)
        if pod and pod.metadata.uid == uid and not pod.finished:
            if pod.spec.node_name:
                self._leave_to_watch(uid, listings)
                ours = noted.get(names.SLICES) == pod.metadata.annotations.get(names.SLICES)
                return ours and pod.spec.node_name == allocation.node
            if not pod.metadata.deletion_timestamp:
                if uid in self._handlers.pending and pod.metadata.resource_version != sent:
                    self._handlers.pending_pod(pod)
                    raise _OutdatedError
                raise KubeError(503, "the pod changed while it was being bound")
        self._handlers.pending_pod_gone(uid)
        self._planner.bind_failed(uid)
        return False

    def _obstacle_to(self, allocation: Allocation) -> str:
        closure = self._view.node(allocation.node).closure_to(allocation)
        return closure or self._claims.obstacle_to(allocation)

    def _leave_to_watch(self, uid: str, listings: int) -> None:
        self._handlers.pending_pod_gone(uid)
        if self._view.state_of(uid) is State.ASSUMED:
            self._bound_pods.expect(uid, since_listing=listings)

    def _has_landed(self, sent: Allocation) -> bool:
        seen = self._view.allocations.get(sent.uid)
        return seen is not None and (seen.node, seen.slices) == (sent.node, sent.slices)

    def _give_up(self, allocation: Allocation, why: str, backoff_s: float) -> None:
        self._planner.bind_failed(allocation.uid, backoff_s)
        self._report_failure(allocation, why)

    def _report_failure(self, allocation: Allocation, why: str) -> None:
        metrics.FAILED.inc()
        message = f"Could not be bound to {allocation.node}: {why}"
        self._pod_status.waiting(allocation.uid, Diagnosis(Code.BIND_FAILED, message))


def _binding(allocation: Allocation, noted: Annotations, version: str) -> dict[str, Any]:
    """The version lets a later leader void it."""
    identity = {"name": allocation.name, "uid": allocation.uid, "resourceVersion": version}
    return {
        "metadata": {**identity, "annotations": noted},
        "target": {"kind": "Node", "name": allocation.node},
    }
