"""Keeps the ResourceClaims and DeviceClasses, and has a pod parsed again when its own change."""

import asyncio
import math
from collections.abc import Callable, Iterable

import msgspec

from vgpu_api.k8s.pods import Pod
from vgpu_api.k8s.resource_claims import (
    MOST_CONSUMERS,
    DeviceClass,
    DeviceId,
    ResourceClaim,
    claim_names,
)
from vgpu_operator.core.model.allocations import Allocation, Owner
from vgpu_operator.core.model.pods import PendingPod
from vgpu_operator.core.model.resizes import Wish
from vgpu_operator.core.model.resource_claims import ClaimRef
from vgpu_operator.core.planner import Planner
from vgpu_operator.parsing import pod_claims
from vgpu_operator.watch.device_offers import DeviceOffers


class ClaimUsers:
    """Pods that name claims, with the handler that parses them."""

    def __init__(self, handler: Callable[[Pod], None]) -> None:
        self.pods: dict[str, Pod] = {}
        self.by_claim: dict[str, set[str]] = {}
        self._handler = handler

    def seen(self, pod: Pod) -> None:
        self.gone(pod.metadata.uid)
        self.pods[pod.metadata.uid] = pod
        for key in pod_claims.keys_of(pod).values():
            self.by_claim.setdefault(key, set()).add(pod.metadata.uid)

    def gone(self, uid: str) -> None:
        if pod := self.pods.pop(uid, None):
            for key in set(pod_claims.keys_of(pod).values()):
                self.by_claim[key].remove(uid)
                if not self.by_claim[key]:
                    del self.by_claim[key]

    def parse_again(self, uids: Iterable[str]) -> None:
        for pod in filter(None, map(self.pods.get, sorted(uids))):
            self._handler(pod)


class ResourceClaims:
    """The one copy of each claim, which our own writes advance before the watch does."""

    def __init__(
        self, planner: Planner, pending_pod: Callable[[Pod], None], bound_pod: Callable[[Pod], None]
    ) -> None:
        self.items: dict[str, ResourceClaim] = {}
        self.classes: dict[str, DeviceClass] = {}
        self.waiting = ClaimUsers(pending_pod)
        self.bound = ClaimUsers(bound_pod)
        self.offers = DeviceOffers(planner, self._is_adrift)
        self.reserved: set[str] = set()
        """The waiting pods for which some claim is reserved."""
        self.has_reserved = asyncio.Event()
        self.are_used = asyncio.Event()
        """Set once a pod of ours has a claim. Only then are classes and devices worth reading."""
        self.knows_devices = True
        self.patience_s = 0.0
        """How long a new pod waits in silence for its claims, which are often made just after."""
        self.settling_s = 0.0
        """How long a write can still land that a webhook let through before it knew of ours."""
        self._planner = planner
        self._new: set[str] = set()
        self._by_device: dict[DeviceId, set[str]] = {}
        self._ahead: dict[str, int] = {}
        """By claim, the version that we have and that the watch has yet to reach."""
        self._watched = asyncio.Event()
        self._askers: dict[str, dict[str, tuple[float, int, str, str]]] = {}
        """By shared claim and gang, the pod that asks for its GPUs, as its place in the gang."""

    # Claims and classes.

    def claim_seen(self, claim: ResourceClaim) -> None:
        if _version_of(claim) >= self._ahead.get(claim.key, 0):
            self._set(claim.key, claim)
            self._caught_up(claim.key)

    def claim_gone(self, key: str) -> None:
        self._set(key, None)
        self._caught_up(key)

    def claim_read(self, claim: ResourceClaim) -> None:
        """Takes the answer to a call of our own, unless the watch has been quicker."""
        if (known := self.items.get(claim.key)) and _version_of(claim) > _version_of(known):
            self._ahead[claim.key] = _version_of(claim)
            self._set(claim.key, claim)

    async def watched(self, key: str) -> None:
        """Returns once the watch has reported our last write to it, and any that raced with it."""
        while key in self._ahead:
            await self._watched.wait()
        await asyncio.sleep(self.settling_s)

    def is_contested(self, key: str, device: DeviceId) -> bool:
        """Whether another claim than this one has the device."""
        return bool(self._by_device.get(device, set()) - {key})

    def class_seen(self, source: DeviceClass) -> None:
        before, self.classes[source.key] = self.classes.get(source.key), source
        if before is None or before.spec != source.spec:
            self.parse_all_again()

    def class_gone(self, name: str) -> None:
        self.classes.pop(name, None)
        self.parse_all_again()

    def parse_all_again(self) -> None:
        if self.knows_devices:
            for users in self.bound, self.waiting:
                users.parse_again(users.pods)

    # Pods.

    def pending_seen(self, source: Pod) -> None:
        uid = source.metadata.uid
        self.are_used.set()
        if self.patience_s and uid not in self.waiting.pods:
            self._new.add(uid)
            asyncio.get_running_loop().call_later(self.patience_s, self._lose_patience, uid)
        self.waiting.seen(source)
        self.reserved.discard(uid)
        if self.reserved_for(uid):
            self.reserved.add(uid)
            self.has_reserved.set()

    def reserved_for(self, uid: str) -> list[ResourceClaim]:
        """The claims that are reserved for a pod that waits."""
        keys = pod_claims.keys_of(pod).values() if (pod := self.waiting.pods.get(uid)) else ()
        return [each for each in map(self.items.get, keys) if each and each.is_reserved_for(uid)]

    def of_pending(self, source: Pod, pod: PendingPod) -> PendingPod | None:
        """Returns the pod with its claims, or None while it is too early to judge it."""
        if not self.knows_devices or (pod.uid in self._new and self._lacks_claims(source)):
            return None
        shape = pod_claims.shape_of(
            pod.shape, source, self.items, self.classes, lambda key: self._follows(key, pod)
        )
        found = ((own, self.items.get(key)) for own, key in pod_claims.keys_of(source).items())
        refs = tuple(ClaimRef(own, each.key, each.metadata.uid) for own, each in found if each)
        return msgspec.structs.replace(pod, shape=shape, claim_refs=refs)

    def pending_gone(self, uid: str) -> None:
        if source := self.waiting.pods.get(uid):
            self.waiting.gone(uid)
            self.reserved.discard(uid)
            for key in pod_claims.keys_of(source).values():
                if any(order[-1] == uid for order in self._askers.get(key, {}).values()):
                    del self._askers[key]
                    self.waiting.parse_again(self.waiting.by_claim.get(key, ()))

    def of_bound(
        self, source: Pod, allocation: Allocation, wish: Wish | None
    ) -> tuple[Allocation, Wish | None]:
        self.bound.seen(source)
        if allocation.successor and allocation.owner is Owner.POD:
            self.are_used.set()
            shape = pod_claims.successor_of(allocation.successor, source, self.items, self.classes)
            allocation = msgspec.structs.replace(allocation, successor=shape)
        return pod_claims.bound(allocation, wish, source, self.items)

    def _lacks_claims(self, pod: Pod) -> bool:
        made = filter(self.items.__contains__, pod_claims.keys_of(pod).values())
        return len(list(made)) < len(claim_names(pod))

    def _lose_patience(self, uid: str) -> None:
        self._new.discard(uid)
        if (pod := self.waiting.pods.get(uid)) and self._lacks_claims(pod):
            self.waiting.parse_again([uid])

    def _follows(self, key: str, pod: PendingPod) -> bool:
        """Whether another pod of its gang asks for the claim's GPUs. A lone pod always asks."""
        if not (gang := pod.membership.gang):
            return False
        own = (pod.membership.wave_size or math.inf, *pod.order)
        askers = self._askers.setdefault(key, {})
        if own < (asker := askers.setdefault(gang, own)):
            askers[gang] = own
            self.waiting.parse_again({asker[-1]} - {pod.uid})
        return askers[gang][-1] != pod.uid

    def _set(self, key: str, claim: ResourceClaim | None) -> None:
        before = self.items.pop(key, None)
        if claim:
            self.items[key] = claim
        if _essence_of(before) == _essence_of(claim):
            uids = _consumers_of(before) ^ _consumers_of(claim)
        else:
            self._index(key, before, claim)
            uids = self.waiting.by_claim.get(key, set()) | self.bound.by_claim.get(key, set())
        self.bound.parse_again(uids)
        self._planner.set_allocated_claim(key, pod_claims.allocated(claim) if claim else None)
        self.waiting.parse_again(uids)

    def _index(self, key: str, before: ResourceClaim | None, after: ResourceClaim | None) -> None:
        old, new = (
            {d.id for d in pod_claims.devices_of(c)} if c else set() for c in (before, after)
        )
        for device in old - new:
            self._by_device[device].remove(key)
            if not self._by_device[device]:
                del self._by_device[device]
        for device in new:
            self._by_device.setdefault(device, set()).add(key)
        if any(c and c.status.allocation and not pod_claims.allocated(c) for c in (before, after)):
            self.offers.devices_changed(old | new)

    def _is_adrift(self, device: DeviceId) -> bool:
        """Whether a claim that is allocated on no single node has the device."""
        holders = (self.items[key] for key in self._by_device.get(device, ()))
        return not all(map(pod_claims.allocated, holders))

    def _caught_up(self, key: str) -> None:
        if self._ahead.pop(key, None):
            self._watched.set()
            self._watched.clear()


def _version_of(claim: ResourceClaim) -> int:
    return int(claim.metadata.resource_version)


def _consumers_of(claim: ResourceClaim | None) -> set[str]:
    return {each.uid for each in claim.status.reserved_for} if claim else set()


def _essence_of(claim: ResourceClaim | None) -> object:
    """The parts of a claim that matter to all of its pods, and not just to one."""
    if claim is None:
        return None
    metadata, status = claim.metadata, claim.status
    is_full = len(status.reserved_for) >= MOST_CONSUMERS
    identity = metadata.uid, metadata.deletion_timestamp, metadata.owner_references
    return *identity, status.allocation, is_full
