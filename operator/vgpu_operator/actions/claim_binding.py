"""Allocates and reserves the ResourceClaims of placed pods, before the pods are bound."""

import asyncio
import functools
from collections.abc import Sequence

from vgpu_api.claims import Assignment
from vgpu_api.k8s.objects import Body
from vgpu_api.k8s.resource_claims import (
    FINALIZER,
    AllocatedDevices,
    AllocationResult,
    Config,
    Consumer,
    DeviceClass,
    ResourceClaim,
)
from vgpu_api.k8s.selectors import NodeSelector, NodeTerm, Requirement
from vgpu_api.slices import Slices
from vgpu_operator.actions.claim_writer import ClaimError, ClaimWriter
from vgpu_operator.core.model.allocations import Allocation
from vgpu_operator.core.model.requests import Placement
from vgpu_operator.parsing import pod_claims
from vgpu_operator.watch.event_handlers import EventHandlers
from vgpu_operator.writing.writer import Writer

_PATIENCE_S = 10


class ClaimBinder:
    """Writes what the planner chose. `ClaimReleaser` undoes that if no Binding follows."""

    def __init__(self, writer: Writer, handlers: EventHandlers) -> None:
        self._writer = writer
        self._known = handlers.claims
        self._view = handlers.planner.view

    async def bind(self, placements: Sequence[Placement]) -> str:
        """Returns why they must all be placed anew, or nothing."""
        by_claim: dict[str, list[Placement]] = {}
        for placement in placements:
            for hold in placement.allocation.resource_claims:
                by_claim.setdefault(hold.key, []).append(placement)
        writer, failures = ClaimWriter(self._writer.share(), self._known), list[str]()

        async def reserve(key: str, sharers: list[Placement]) -> None:
            try:
                await writer.change(key, functools.partial(self._next_patch, sharers, failures))
                if sharers[0].allocation.hold_of(key).devices:
                    # By then we know of any other claim with its devices, or the webhook stops it.
                    await asyncio.wait_for(self._known.watched(key), _PATIENCE_S)
            except ClaimError as error:
                failures.append(str(error))
            except TimeoutError:
                failures.append(f"the watch of claims is over {_PATIENCE_S} s behind")

        await asyncio.gather(*map(reserve, by_claim, by_claim.values()))
        return next(filter(None, (*failures, *(self.obstacle_to(a) for _, a in placements))), "")

    def obstacle_to(self, allocation: Allocation) -> str:
        """Why a pod whose claims were written must not be bound. Empty where it may be."""
        for hold in allocation.resource_claims:
            claim = self._known.items.get(hold.key)
            if not (claim and claim.is_reserved_for(allocation.uid)):
                return f"claim {hold.key} is no longer reserved for it"
            if why := self._lost_device(allocation, hold.key):
                return why
        return ""

    def slices_of(self, allocation: Allocation) -> Slices:
        """The pod's slices by container, as its annotation has them."""
        claimed = {each.ask for hold in allocation.resource_claims for each in hold.gpus}
        limits = {name: held for name, held in allocation.slices.items() if name not in claimed}
        source = self._known.waiting.pods.get(allocation.uid)
        return {**limits, **pod_claims.repeated_slices(source, self._known.items)} if source else {}

    def _lost_device(self, allocation: Allocation, key: str) -> str:
        """Says which of its devices another claim has too. We then give way, as others do not."""
        for device in allocation.hold_of(key).devices:
            if not device.share_id and self._known.is_contested(key, device.id):
                return f"device {device.device} of {device.driver} has gone to another claim"
        return ""

    def _next_patch(
        self, sharers: Sequence[Placement], failures: Sequence[str], claim: ResourceClaim
    ) -> Body | None:
        pod, first = sharers[0]
        if failures or not all(each.uid in self._known.waiting.pods for each, _ in sharers):
            raise ClaimError("a pod that was placed with it no longer waits")
        is_same = any(each.uid == claim.metadata.uid for each in pod.claim_refs)
        if claim.metadata.deletion_timestamp or not is_same:
            raise ClaimError(f"claim {claim.key} was deleted")
        bearer = next((each for _, each in sharers if _slices_in(each, claim.key)), first)
        new = [
            Consumer("pods", p.name, p.uid) for p, _ in sharers if not claim.is_reserved_for(p.uid)
        ]
        status: Body = {"reservedFor": [*claim.status.reserved_for, *new]}
        if claim.status.allocation:
            if not self._is_as_planned(claim, bearer):
                raise ClaimError(f"claim {claim.key} has been allocated otherwise")
            return {"status": status} if new else None
        needs = (need for need in pod.shape.resource_claims if need.key == claim.key)
        lacks_gpus = first.hold_of(claim.key).gpus and not _slices_in(bearer, claim.key)
        if lacks_gpus or any(need.allocated is not None for need in needs):
            raise ClaimError(f"claim {claim.key} is no longer allocated")
        if why := self._lost_device(first, claim.key):
            raise ClaimError(why)
        if FINALIZER not in claim.metadata.finalizers:
            return {"metadata": {"finalizers": [*claim.metadata.finalizers, FINALIZER]}}
        return {"status": status | {"allocation": self._allocation_for(claim, bearer, sharers)}}

    def _is_as_planned(self, claim: ResourceClaim, bearer: Allocation) -> bool:
        found, planned = pod_claims.allocated(claim), _slices_in(bearer, claim.key)
        return (
            set(pod_claims.devices_of(claim)) == set(bearer.hold_of(claim.key).devices)
            and (found is None or found.node == bearer.node)
            and (not planned or (found is not None and found.slices == planned))
        )

    def _allocation_for(
        self, claim: ResourceClaim, bearer: Allocation, sharers: Sequence[Placement]
    ) -> AllocationResult:
        """Copies in the config of the classes and the claim, since drivers read it only here."""
        hold, wanted, classes = bearer.hold_of(claim.key), claim.spec.devices, self._known.classes
        results, config = list(hold.devices), list[Config]()
        for request in wanted.requests:
            kind = classes.get(request.exactly.device_class_name) if request.exactly else None
            own = (kind or DeviceClass()).spec.config
            config += (Config(each.opaque, (request.name,), "FromClass") for each in own)
        config += (Config(each.opaque, each.requests, "FromClaim") for each in wanted.config)
        if held := _slices_in(bearer, claim.key):
            asks = next(pod.shape.asks for pod, each in sharers if each is bearer)
            whole = {ask.container for ask in asks if ask.whole}
            record = Assignment(
                uid=claim.metadata.uid,
                requests=held,
                whole=frozenset(each.name for each in hold.gpus if each.ask in whole),
                queue=bearer.queue,
                charge=self._view.charge_for(bearer.node, held),
            )
            results += record.results(bearer.node)
            config.append(record.as_config())
        here = NodeTerm(match_fields=(Requirement("metadata.name", "In", (bearer.node,)),))
        selector = NodeSelector((here,)) if results else None
        return AllocationResult(AllocatedDevices(tuple(results), tuple(config)), selector)


def _slices_in(allocation: Allocation, key: str) -> Slices:
    """The claim's slices, by request. It is empty unless the pod bears the claim."""
    gpus, held = allocation.hold_of(key).gpus, allocation.slices
    return {each.name: held[each.ask] for each in gpus if each.ask in held}
