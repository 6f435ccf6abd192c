"""Carries out a plan that needs other pods to leave: dry run, record, mark, evict.

The record comes before the first eviction, so that a new leader resumes the plan and chooses no
further victims.
"""

import asyncio
import copy
import functools
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from typing import Any

import msgspec

from vgpu_api import names
from vgpu_api.client import paths
from vgpu_api.client.events import Event, Subject
from vgpu_api.client.failures import Failure, KubeError
from vgpu_api.holds import HoldRecord
from vgpu_operator import metrics
from vgpu_operator.actions import barring, evicting, gang_marks
from vgpu_operator.core.decisions import ConfirmGang, Disband, Nominate
from vgpu_operator.core.model.allocations import Allocation
from vgpu_operator.core.model.reasons import Rule
from vgpu_operator.core.model.requests import Victim
from vgpu_operator.status.pod_status import PodStatus
from vgpu_operator.watch.event_handlers import EventHandlers
from vgpu_operator.writing.writer import Writer

log = logging.getLogger(__name__)

Wanted = Callable[[], bool]
Headline = Callable[[str | None], str]
"""How a victim's message begins, for a reader in this namespace. None is for the log."""

_BACKOFF_S = 10
_REPORTS_AT_ONCE = 50


class Preemptor:
    """Starts the writes of nominations, evictions and gang marks, for one term as leader."""

    def __init__(
        self, writer: Writer, lease: evicting.Permit, handlers: EventHandlers, pod_status: PodStatus
    ) -> None:
        """`lease` returns while the Lease is surely ours. An eviction takes several requests."""
        self._writer = writer
        self._lease = lease
        self._kube = writer.kube
        self._pending = handlers.pending
        self._planner = handlers.planner
        self._view = handlers.planner.view
        self._pod_status = pod_status
        self._tasks: set[asyncio.Task[None]] = set()

    def nominate(self, decision: Nominate) -> None:
        self._spawn(self._for_one_plan()._nominate(decision))

    def disband(self, decision: Disband) -> None:
        self._spawn(self._for_one_plan()._disband(decision))

    def confirm(self, decision: ConfirmGang) -> None:
        writer = self._writer.share()
        for member in decision.members:
            wanted = functools.partial(self._view.is_confirmed, member)
            self._spawn(gang_marks.lift(writer, member, wanted))

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _spawn(self, job: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(job))
        task.add_done_callback(self._tasks.discard)

    def _for_one_plan(self) -> "Preemptor":
        """Returns a copy with its own share of the writer, so that no plan holds up the others."""
        twin = copy.copy(self)
        twin._writer = self._writer.share()
        return twin

    async def _nominate(self, decision: Nominate) -> None:
        def is_open() -> bool:
            return decision.id in self._view.nominations

        for count, (pod, diagnosis) in enumerate(decision.diagnoses(), 1):
            if is_open():
                self._pod_status.waiting(pod.uid, diagnosis)
            if not count % _REPORTS_AT_ONCE:
                await asyncio.sleep(0)
        victims = [victim.allocation for victim in decision.victims]
        records = () if decision.is_recorded else decision.records()
        destinations = {victim.held.node for victim in decision.victims if victim.held}
        if not (
            await _all(self._dry_run(victim, is_open) for victim in victims)
            and await _all(self._record_moves(node, is_open) for node in destinations)
            and await _all(self._record(record, is_open) for record in records)
            and is_open()
        ):
            self._planner.nomination_failed(decision.id)
            return
        self._planner.nomination_recorded(decision.id)
        await barring.until_barred(self._view, {a.node for _, a in decision.placements})
        warnings = self._pod_status.idle_warnings
        await asyncio.gather(*(warnings.hurry(victim.uid, self._writer) for victim in victims))
        await self._mark(decision.id, victims, is_open)
        await self._evict_all(
            decision.victims,
            lambda reader: f"Evicted for {decision.requester_for(reader)}",
            is_open,
        )

    async def _disband(self, decision: Disband) -> None:
        def is_wanted() -> bool:
            return not decision.reservation or self._view.is_current(decision.reservation)

        victims = [victim.allocation for victim in decision.victims]
        if not await _all(self._dry_run(victim, is_wanted) for victim in victims):
            self._planner.victims_spared(victim.uid for victim in victims)
            return
        if decision.reservation:  # A gang that was cut short has its marks already.
            await self._mark(decision.reservation, victims, is_wanted)
        await self._evict_all(decision.victims, lambda reader: "Evicted", is_wanted)

    async def _mark(self, plan: str, victims: Iterable[Allocation], wanted: Wanted) -> None:
        marks = self._view.marks_for(plan, victims)
        await asyncio.gather(*(gang_marks.write(self._writer, *mark, wanted) for mark in marks))

    async def _dry_run(self, victim: Allocation, wanted: Wanted) -> bool:
        """Asks whether the pod can be evicted, since our copy of its budget may be behind."""
        try:
            await self._writer.send(
                lambda: evicting.evict(self._kube, _subject_of(victim), dry_run=True),
                wanted=wanted,
                retry_if=lambda error: error.retryable or error.failure is Failure.CONFLICT,
            )
        except KubeError as error:
            log.info("%s cannot be evicted for now: %s", victim.key, error)
            self._planner.eviction_refused(victim.uid)
            return False
        return True

    async def _record(self, record: HoldRecord, wanted: Wanted) -> bool:
        def write() -> Awaitable[bytes]:
            pending = self._pending[record.uid]
            annotations = {names.HOLD: msgspec.json.encode(record).decode()}
            patch = {
                "metadata": {"resourceVersion": pending.version, "annotations": annotations},
                "status": {"nominatedNodeName": record.node},
            }
            path = paths.pod(pending.subject.namespace, pending.subject.name)
            return self._kube.patch(f"{path}/status", patch)

        return await self._store(write, wanted, lambda error: error.retryable or error.is_outdated)

    async def _record_moves(self, node: str, wanted: Wanted) -> bool:
        """Records them on the VGPUNode, which outlasts both the moved pod and the request."""

        def write() -> Awaitable[bytes]:
            usage = {"moves": msgspec.to_builtins(self._view.moves_to(node))}
            return self._kube.patch(
                f"{paths.VGPUNODES}/{node}/status", {"status": {"usage": usage}}
            )

        return await self._store(write, wanted, lambda error: error.retryable)

    async def _store(
        self,
        write: Callable[[], Awaitable[bytes]],
        wanted: Wanted,
        retry_if: Callable[[KubeError], bool],
    ) -> bool:
        try:
            reply = await self._writer.send(write, wanted=wanted, retry_if=retry_if)
        except KubeError as error:
            log.warning("cannot record a hold: %s", error)
            await asyncio.sleep(_BACKOFF_S)
            return False
        return reply is not None

    async def _evict_all(
        self, victims: Sequence[Victim], headline: Headline, wanted: Wanted
    ) -> None:
        prepare = functools.partial(evicting.prepare, self._kube, permit=self._lease)
        members = (_subject_of(v.allocation) for v in victims if v.allocation.membership.gang)
        await asyncio.gather(
            *(self._writer.send(functools.partial(prepare, m), wanted=wanted) for m in members)
        )
        begun: set[str] = set()
        await asyncio.gather(*(self._evict(victim, headline, wanted, begun) for victim in victims))

    async def _evict(
        self, victim: Victim, headline: Headline, wanted: Wanted, begun: set[str]
    ) -> None:
        """Evicts one pod. `begun` has the gangs that may have lost one, whose rest must go too."""
        pod, gang = victim.allocation, victim.allocation.membership.gang

        def is_wanted() -> bool:
            if victim.rule is Rule.MOVE:  # Its gang stays whole, so nothing needs finishing off.
                return wanted() and self._view.may_move(pod.uid)
            return self._view.is_victim(pod.uid) and (wanted() or bool(gang and gang in begun))

        def note_and_go_on(error: KubeError) -> bool:
            if error.may_have_landed:
                begun.add(gang)
            return True

        def is_still_wanted() -> bool:
            """The evictions of its peers may be on their way already."""
            return bool(gang and victim.rule is not Rule.MOVE) or is_wanted()

        evict = functools.partial(
            evicting.evict, self._kube, _subject_of(pod), permit=self._lease, wanted=is_still_wanted
        )
        evicted = await self._writer.send(evict, wanted=is_wanted, retry_if=note_and_go_on)
        if evicted is None:
            self._planner.victims_spared([pod.uid])
            return
        begun.add(gang)
        if evicted:
            metrics.EVICTIONS.labels(victim.rule).inc()
            why = f"by {victim.rule}: {victim.why}."
            fields = {"decision": "evicted", "pod": pod.key, "reason": victim.rule}
            log.info("%s: %s, %s", pod.key, headline(None), why, extra=fields)
            message = f"{headline(pod.namespace)}, {why}"
            reason = "Moved" if victim.rule is Rule.MOVE else "Preempted"
            self._pod_status.post(Event(_subject_of(pod), reason, message))


def _subject_of(pod: Allocation) -> Subject:
    return Subject("Pod", pod.namespace, pod.name, pod.uid)


async def _all(jobs: Iterable[Awaitable[bool]]) -> bool:
    return all(await asyncio.gather(*jobs))
