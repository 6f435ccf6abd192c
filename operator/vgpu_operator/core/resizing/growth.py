"""Whether a running pod may have larger slices now. A growth evicts nobody, and changes nothing."""

import functools
import operator
from collections.abc import Collection, Sequence

import msgspec

from vgpu_api.slices import IDLE, Load
from vgpu_operator.core.cache import quotas
from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.model.allocations import Allocation, Owner, State
from vgpu_operator.core.model.node_info import NodeInfo
from vgpu_operator.core.model.pods import Footprint, PendingPod, Shape
from vgpu_operator.core.model.prospects import Prospects
from vgpu_operator.core.model.reasons import Code, Diagnosis, Reason
from vgpu_operator.core.model.requests import Placement, Plan, Request, Requester
from vgpu_operator.core.nominations.borrowers import would_be_covered
from vgpu_operator.core.nominations.fence import in_place_of
from vgpu_operator.core.nominations.reserved_room import Refusal, ReservedRoom
from vgpu_operator.core.placement import over_limit
from vgpu_operator.core.placement.filters import gpus, resource_quota
from vgpu_operator.core.queue import access

_RESERVED = frozenset([Reason("reserved")])


class Growth:
    """One pod's request for more memory on the GPUs that it has."""

    def __init__(self, cache: Cache, grown: Allocation) -> None:
        self.grown = grown
        self._cache = cache
        self._node = cache.ledger.node_info(grown.node)
        self._now = cache.allocations[grown.uid]
        self._member = member = cache.queue_usage.members[grown.uid]
        self.requester = Requester(
            queue=member.queue,
            priority=member.membership.priority,
            never_borrows=member.membership.never_borrows,
        )

    @functools.cached_property
    def fence(self) -> Allocation:
        """An allocation that keeps the added memory, on top of the pods that are there."""
        more = {
            uuid: Load(load.memory_mib - self._now.loads[uuid].memory_mib)
            for uuid, load in self.grown.loads.items()
            if load != self._now.loads[uuid]
        }
        return msgspec.structs.replace(
            in_place_of(self._member, Owner.GROWTH),
            footprint=Footprint(namespace=self.grown.namespace),
            slices=self.grown.slices,
            loads=more,
            charge=self._added_charge,
        )

    def diagnose(self, reserved: ReservedRoom | None) -> Diagnosis | None:
        """Says why it must wait. None means that it may be granted."""
        return (
            access.diagnose(self._cache.queue_usage, self.requester.queue, self.grown.namespace)
            or self._too_large()
            or self._over_quota()
            or self._over_limit()
            or self._closed()
            or self._lack_of_room(reserved)
        )

    @property
    def _added_charge(self) -> int:
        return max(0, self.grown.charge - self._member.charge)

    def _too_large(self) -> Diagnosis | None:
        for gpu in self._node.gpus:
            own = (s for held in self.grown.slices.values() for s in held if s.gpu == gpu.uuid)
            if gpu.uuid in self.fence.loads and (
                max(each.memory_mib for each in own) > gpu.size_mib
                or self.grown.loads[gpu.uuid].memory_mib > gpu.memory_mib
            ):
                return Diagnosis(
                    Code.NEVER_FITS,
                    f"Never fits: its GPU {gpu.uuid} has {gpu.size_mib} MiB in all. Ask for less, "
                    "or recreate the pod to get another GPU.",
                )
        return None

    def _over_quota(self) -> Diagnosis | None:
        ledger = self._cache.ledger
        after, before = (quotas.spend_of(a.loads, self._node.gpus) for a in (self.grown, self._now))
        more = tuple(map(operator.sub, after, before))
        for cap, left in ledger.quotas.left_for(self.grown.footprint).items():
            if more[cap.measure] > left:
                return resource_quota.diagnose(ledger, self.grown.namespace, cap, more[cap.measure])
        return None

    def _over_limit(self) -> Diagnosis | None:
        usage = self._cache.queue_usage
        prospects = Prospects.exactly({usage.pool_of(self.grown): self._added_charge})
        if prospects.exceed(usage.headroom(self.requester, self._cache.evicting.values())):
            return over_limit.diagnose(usage, self.requester, prospects)
        return None

    def _closed(self) -> Diagnosis | None:
        why = self._node.closure_to(self.fence)
        return Diagnosis(Code.NO_CAPACITY, f"Waiting for its node: {why}.") if why else None

    def _lack_of_room(self, reserved: ReservedRoom | None) -> Diagnosis | None:
        usable, refusals = self._access_to(reserved) if reserved else ((), ())
        node = self._node.without(lambda each: each.uid == self.fence.uid or each.uid in usable)
        if not self._shortage_on(node):
            return None
        if shortage := self._shortage_on(node.without(lambda each: each.state is State.FENCED)):
            return Diagnosis(
                Code.NO_CAPACITY, f"Does not fit now: {shortage}.", frozenset([gpus.NO_ROOM])
            )
        if refusal := next((each for each in refusals if each.lot.is_used_by(self.fence)), None):
            name, queue = refusal.reservation.name, refusal.reservation.queue
            message = f"Reservation {name} keeps the room that it would take for queue {queue}."
            return Diagnosis(Code.RESERVED, message, _RESERVED)
        return Diagnosis(Code.FENCED, "The room that it would take is kept for another request.")

    def _access_to(self, reserved: ReservedRoom) -> tuple[Collection[str], Sequence[Refusal]]:
        """The reserved room that a new pod like this one could use, and who keeps the rest."""
        member = self._member
        shape = Shape(footprint=member.footprint)
        pod = PendingPod(
            uid=member.uid, name=member.name, shape=shape, membership=member.membership
        )
        request = Request([pod], self.requester)
        found = reserved.access_for(self._cache, request)
        grown = msgspec.structs.replace(self.grown, queue=member.queue)
        if found.lent and would_be_covered(self._cache, Plan(request, [Placement(pod, grown)])):
            return found.own, [*found.lent, *found.closed]
        return found.usable, found.closed

    def _shortage_on(self, node: NodeInfo) -> str:
        for gpu in node.gpus:
            more_mib = self.fence.loads.get(gpu.uuid, IDLE).memory_mib
            if more_mib > (free_mib := max(0, gpu.memory_mib - node.load(gpu).memory_mib)):
                return f"it wants {more_mib} MiB more of GPU {gpu.uuid}, where {free_mib} are free"
        return ""
