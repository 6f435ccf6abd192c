"""Keeps each allocated claim in the ledger exactly once, as its pods come and go."""

from collections.abc import Callable, Collection

import msgspec

from vgpu_api import slices
from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.model.allocations import Allocation, Owner, State
from vgpu_operator.core.model.pods import Footprint
from vgpu_operator.core.model.resizes import Wish
from vgpu_operator.core.model.resource_claims import AllocatedClaim, ClaimHold, GpuRequest

_NO_POD = (Owner.GPU_CLAIM, Owner.DEVICE_CLAIM)


class ClaimHolders:
    """Chooses each claim's bearer among its pods. Without one, the claim is its own owner."""

    def __init__(self, cache: Cache, observe: Callable[[Allocation, Wish | None], None]) -> None:
        """`observe` books a bound pod."""
        self._cache = cache
        self._observe = observe
        self._claims: dict[str, AllocatedClaim] = {}
        self._pods: dict[str, tuple[Allocation, Wish | None]] = {}
        """The bound pods that hold claims, each as if it bore them all."""
        self._bearers: dict[str, str] = {}
        self._shared: set[str] = set()
        self._had_pods: set[str] = set()
        self._changed: dict[str, None] = {}
        cache.listeners.append(self._allocation_changed)

    def set_claim(self, key: str, claim: AllocatedClaim | None) -> None:
        if claim is None:
            self._claims.pop(key, None)
        else:
            self._claims[key] = claim
        self._changed[key] = None
        self.catch_up()

    def pod_seen(self, pod: Allocation, wish: Wish | None) -> None:
        if (known := self._cache.allocations.get(pod.uid)) and not known.counts.room:
            return  # It has succeeded, and the watch of bound pods is behind.
        self._pods[pod.uid] = pod, wish
        for hold in pod.resource_claims:
            if hold.gpus and pod.owner is Owner.POD:
                self._bearers.setdefault(hold.key, pod.uid)
        self._book(pod.uid)
        self.catch_up()

    def catch_up(self) -> None:
        while self._changed:
            del self._changed[key := next(iter(self._changed))]
            self._review(key)

    def _review(self, key: str) -> None:
        holders = self._cache.ledger.holders_of(key)
        pods = [each for each in holders if each.owner not in _NO_POD and not each.is_tentative]
        bearer = min(_able_to_bear(key, pods), key=lambda e: self._rank(key, e), default=None)
        before = self._bearers.pop(key, ""), key in self._shared
        self._shared.discard(key)
        if bearer:
            self._bearers[key] = bearer.uid
            if len(holders) > 1:
                self._shared.add(key)
        if before != (self._bearers.get(key, ""), key in self._shared):
            for uid in self._pods.keys() & {before[0], bearer.uid if bearer else ""}:
                self._book(uid)
        claim, uid = self._claims.get(key), f"claim {key}"
        if claim and pods:
            self._had_pods.add(key)
        elif not claim:
            self._had_pods.discard(key)
        if claim and not (pods and claim.is_only_for_pods and (bearer or not claim.slices)):
            # Once its pods have gone, the controller manager is about to free it.
            is_left = key in self._had_pods and not pods and claim.is_only_for_pods
            state = State.RELEASING if is_left else State.CLAIMED
            self._cache.observe(_on_its_own(uid, key, claim, state, is_borne=bool(bearer)))
        else:
            self._cache.remove(uid)

    def _rank(self, key: str, pod: Allocation) -> tuple[bool, bool, int, str]:
        """The slices stay where they are, unless that pod leaves and another does not."""
        return not pod.counts.future, pod.uid != self._bearers.get(key), pod.started, pod.uid

    def _book(self, uid: str) -> None:
        pod, wish = self._pods[uid]
        holds, held, loads = [], dict(pod.slices), dict(pod.loads)
        for hold in pod.resource_claims:
            names = {each.ask for each in hold.gpus}
            is_bearer = self._bearers.get(hold.key) == uid
            if not is_bearer:
                for gpu, load in slices.loads(s for n in names for s in held.pop(n)).items():
                    loads[gpu] = loads[gpu].plus(load, -1)
            is_asked = bool(wish and names & wish.sizes.keys())
            if wish and is_asked and (hold.key in self._shared or not is_bearer):
                why = f"other pods share claim {hold.key}; give this one a claim of its own"
                wish, is_asked = msgspec.structs.replace(wish, sizes={}, problem=why), False
            holds.append(hold._replace(is_resized=hold.is_resized or is_asked))
        if wish:
            phases = tuple(tuple(filter(held.__contains__, phase)) for phase in wish.phases)
            wish = msgspec.structs.replace(wish, phases=phases)
        loads = {gpu: load for gpu, load in loads.items() if load.slots}
        booked = msgspec.structs.replace(
            pod, resource_claims=tuple(holds), slices=held, loads=loads
        )
        self._observe(booked, wish)

    def _allocation_changed(self, before: Allocation | None, after: Allocation | None) -> None:
        if before and before.resource_claims:
            self._changed |= dict.fromkeys(hold.key for hold in before.resource_claims)
            if not (after and after.resource_claims):
                self._pods.pop(before.uid, None)
        if after and after.resource_claims:
            self._changed |= dict.fromkeys(hold.key for hold in after.resource_claims)


def _able_to_bear(key: str, pods: Collection[Allocation]) -> list[Allocation]:
    """Another scheduler's pod is in no queue, and an assumed one has only what was planned."""
    return [
        pod
        for pod in pods
        if pod.owner is Owner.POD and (gpus := pod.hold_of(key).gpus)
        if pod.is_bound or gpus[0].ask in pod.slices
    ]


def _on_its_own(
    uid: str, key: str, claim: AllocatedClaim, state: State, *, is_borne: bool
) -> Allocation:
    namespace, _, name = key.partition("/")
    held = {} if is_borne else claim.slices
    gpus = tuple(GpuRequest(request, request) for request in held)
    return Allocation(
        uid=uid,
        name=name,
        owner=Owner.GPU_CLAIM if held else Owner.DEVICE_CLAIM,
        state=state,
        node=claim.node,
        footprint=Footprint(namespace=namespace, grace_s=0),
        slices=held,
        loads=slices.peak_loads(held, (tuple(held),)),
        resource_claims=(ClaimHold(name, key, claim.devices, gpus),),
        queue=claim.queue,
        charge_recorded=not held,
    )
