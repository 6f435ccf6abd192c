"""Sends Bindings. A booking is taken back only on evidence that its Binding did not land."""

import asyncio
import time
from typing import Any

from vgpu_api import names, paths, pods, slices, tasks
from vgpu_api.kube import Kube, KubeError
from vgpu_api.slices import Assignment
from vgpu_operator.cluster import marks, metrics
from vgpu_operator.cluster.election import Election
from vgpu_operator.cluster.intake import Intake
from vgpu_operator.cluster.pod_reports import PodReports
from vgpu_operator.cluster.sources import Sources
from vgpu_operator.cluster.throttle import Throttle
from vgpu_operator.cluster.volume_binding import VolumeBinder, VolumeError
from vgpu_operator.core.decisions import Bind
from vgpu_operator.core.filters import volumes
from vgpu_operator.core.placing import Seat
from vgpu_operator.core.pods import Booking
from vgpu_operator.core.refusals import Code, Wait
from vgpu_operator.core.sharing.members import Claimant
from vgpu_operator.parsing import pinning

Annotations = dict[str, str]

_MOST_IN_FLIGHT = 64
_REST_AFTER_REFUSAL_S = 10
_REST_AFTER_VOLUME_ERROR_S = 1
_LAST_ANSWERS_S = 1


class _OutdatedError(Exception):
    """The Binding named an older version of its pod."""


class Binder:
    """Lives for one term as leader."""

    def __init__(
        self,
        kube: Kube,
        *,
        intake: Intake,
        sources: Sources,
        reports: PodReports,
        throttle: Throttle,
        election: Election,
    ) -> None:
        self.room = asyncio.Semaphore(_MOST_IN_FLIGHT)
        """The planner takes one for each placement, so that it never runs far ahead."""
        self._kube = kube
        self._intake = intake
        self._bound_pods = sources.bound_pods
        self._reports = reports
        self._throttle = throttle
        self._election = election
        self._ledger = intake.planner.ledger
        self._volumes = VolumeBinder(kube, self._ledger.storage, sources.storage_changed, self.turn)
        self._tasks: dict[asyncio.Task[None], Bind] = {}

    def start(self, bind: Bind) -> None:
        """The caller has taken `room` once, which this gives back."""
        for seat in bind.seats:
            self._intake.unconfirmed.add(seat.pod.uid)
            self._reports.placed(seat.pod.uid)
        task = asyncio.create_task(self._see_through(bind))
        self._tasks[task] = bind
        task.add_done_callback(self._tasks.pop)

    async def stop(self) -> None:
        """Whoever leads next lists the bound pods afresh, and so learns what did land."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_LAST_ANSWERS_S)
        for task, bind in self._tasks.items():
            self._election.loose_ends = True
            task.cancel()
            for seat in bind.seats:
                self._intake.unplace(seat.pod.uid)

    async def _see_through(self, bind: Bind) -> None:
        """No pod of a gang is bound until all of them have their volumes."""
        began, bookings = time.monotonic(), [seat.booking for seat in bind.seats]
        if len(bookings) == 1 and not bookings[0].volume_choices:
            return await self._bind_and_tell(bind.seats[0], bind.claimant, began)
        self.room.release()
        if all(
            await asyncio.gather(*(self._bind_volumes(b) for b in bookings if b.volume_choices))
        ):
            async with asyncio.TaskGroup() as members:
                for seat in bind.seats:
                    await self.room.acquire()
                    members.create_task(self._bind_and_tell(seat, bind.claimant, began))
        else:
            for booking in bookings:
                self._intake.unplace(booking.uid, rest_s=_REST_AFTER_VOLUME_ERROR_S)
        return None

    async def _bind_and_tell(self, seat: Seat, claimant: Claimant, began: float) -> None:
        booking = seat.booking
        assignment = Assignment(1, booking.uid, booking.slices, claimant.queue, seat.charge)
        # The API server copies a Binding's annotations onto the pod in the same write.
        noted = {names.SLICES: slices.encode(assignment)} if booking.slices or claimant.gang else {}
        if seat.pod.with_env_from:
            gpus = self._ledger.host(booking.node).gpus
            noted |= pinning.annotations(seat.pod, booking.slices, gpus)
        if claimant.gang:
            noted[names.PROVISIONAL] = marks.ON_BINDING
        if await self._bind(booking, noted):
            metrics.BOUND.inc()
            metrics.BIND_SECONDS.observe(time.monotonic() - began)
            self._reports.bound(booking)

    async def _bind_volumes(self, booking: Booking) -> bool:
        claims = ", ".join(choice.claim for choice in booking.volume_choices)
        message = f"Waiting for a volume: placed on {booking.node}, until {claims} is bound there."
        self._reports.waiting(booking.uid, Wait(Code.PROVISIONING, message))
        try:
            await self._volumes.bind(booking, lambda: booking.uid in self._intake.pending)
            if not volumes.in_reach(self._ledger, booking):
                raise VolumeError(f"a new volume is out of reach of {booking.node}")
        except VolumeError as error:
            self._give_up(booking, str(error), _REST_AFTER_VOLUME_ERROR_S)
            return False
        return True

    async def _bind(self, booking: Booking, noted: Annotations) -> bool:
        """Repeats the same Binding until its fate is known. Returns whether it landed."""
        may_have_landed = False
        pauses = tasks.backoff()
        while True:
            try:
                return await self._try(booking, noted, may_have_landed=may_have_landed)
            except _OutdatedError:
                pause_s = 0.0
            except KubeError as error:
                if not (error.may_pass or may_have_landed):
                    self._give_up(booking, str(error), _REST_AFTER_REFUSAL_S)
                    return False
                may_have_landed |= not error.is_refusal
                metrics.FAILED.inc()
                pause_s = max(next(pauses), error.retry_after_s)
                self._reports.waiting(booking.uid, _failure(booking, f"{error}; trying again"))
                if error.status in (0, 429):
                    # The server is down or busy. Keeping our room slows everyone down with us.
                    await asyncio.sleep(pause_s)
                    pause_s = 0
            finally:
                self.room.release()
            await asyncio.sleep(pause_s)
            await self.room.acquire()

    async def _try(self, booking: Booking, noted: Annotations, *, may_have_landed: bool) -> bool:
        path = paths.pod(booking.footprint.namespace, booking.name)
        await self.turn()
        if booking.uid not in self._intake.unconfirmed:  # The watch has settled it.
            return may_have_landed and self._is_booked(booking)
        if (pending := self._intake.pending.get(booking.uid)) is None:
            return await self._settle(booking, noted, path)  # Only a read tells bound from deleted.
        listings = self._bound_pods.listings
        try:
            with self._throttle.binding():
                await self._kube.post(f"{path}/binding", _binding(booking, noted, pending.version))
        except KubeError as error:
            if error.status not in (404, 409):
                raise
            return await self._settle(booking, noted, path, pending.version)
        self._leave_to_watch(booking.uid, listings)
        return True

    async def _settle(
        self, booking: Booking, noted: Annotations, path: str, sent: str = ""
    ) -> bool:
        uid, listings = booking.uid, self._bound_pods.listings
        pod = await self._kube.find(path, pods.Pod)
        if pod and pod.metadata.uid == uid and not pod.finished:
            if pod.spec.node_name:
                self._leave_to_watch(uid, listings)
                ours = noted.get(names.SLICES) == pod.metadata.annotations.get(names.SLICES)
                return ours and pod.spec.node_name == booking.node
            if not pod.metadata.deletion_timestamp:
                if uid in self._intake.pending and pod.metadata.resource_version != sent:
                    self._intake.pending_pod(pod)
                    raise _OutdatedError
                raise KubeError(503, "the pod changed while it was being bound")
        self._intake.pending_pod_gone(uid)
        self._intake.unplace(uid)
        return False

    def _leave_to_watch(self, uid: str, listings: int) -> None:
        self._intake.pending_pod_gone(uid)
        if uid in self._intake.unconfirmed:
            self._bound_pods.expect(uid, since_listing=listings)

    def _is_booked(self, booking: Booking) -> bool:
        seen = self._ledger.bookings.get(booking.uid)
        return seen is not None and (seen.node, seen.slices) == (booking.node, booking.slices)

    def _give_up(self, booking: Booking, why: str, rest_s: float) -> None:
        metrics.FAILED.inc()
        self._intake.unplace(booking.uid, rest_s=rest_s)
        self._reports.waiting(booking.uid, _failure(booking, why))

    async def turn(self) -> None:
        await self._throttle.admit_bind()
        await self._election.permit()


def _failure(booking: Booking, why: str) -> Wait:
    return Wait(Code.BIND_FAILED, f"Could not be bound to {booking.node}: {why}")


def _binding(booking: Booking, noted: Annotations, version: str) -> dict[str, Any]:
    """The version lets a later leader void it."""
    identity = {"name": booking.name, "uid": booking.uid, "resourceVersion": version}
    return {
        "metadata": {**identity, "annotations": noted},
        "target": {"kind": "Node", "name": booking.node},
    }
