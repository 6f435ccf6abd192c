"""Chooses, on one node, the devices for a pod's claims."""

from collections.abc import Collection, Sequence

from vgpu_api.k8s.resource_claims import MOST_DEVICES, Attribute, DeviceId, Result
from vgpu_api.slices import Slices
from vgpu_operator.core.cache.ledger import Ledger
from vgpu_operator.core.model.devices import NO_OFFERS, NOT_LOCAL
from vgpu_operator.core.model.node_info import NodeInfo
from vgpu_operator.core.model.pods import Shape
from vgpu_operator.core.model.reasons import ClusterEvent, Reason
from vgpu_operator.core.model.resource_claims import (
    EVERY_DEVICE,
    ClaimHold,
    ClaimNeed,
    DeviceRequest,
)
from vgpu_operator.core.placement import device_matching
from vgpu_operator.core.placement.device_matching import Demand, Tie

NOT_TOGETHER = Reason(
    "with devices for each request of its claims, but not for all of them and their constraints",
    ClusterEvent.ROOM,
)


class DeviceAssigner:
    """Chooses devices for one pod, on node after node."""

    def __init__(self, ledger: Ledger, shape: Shape) -> None:
        self._offers = ledger.offers
        self._needs = shape.resource_claims
        self._given: dict[str, tuple[Result, ...]] = {}
        """By name, the devices of the claims that have them, or that another pod has chosen for."""
        for need in self._needs:
            if need.allocated is not None:
                self._given[need.name] = need.allocated
            elif holders := ledger.holders_of(need.key):
                self._given[need.name] = holders[0].hold_of(need.key).devices
        self._open = [need for need in self._needs if need.name not in self._given]
        self._requests = [(need, request) for need in self._open for request in need.requests]

    @property
    def constrains_gpus(self) -> bool:
        return any(len(need.gpus) > 1 or (need.gpus and need.matches) for need in self._open)

    def refusal(self, node: NodeInfo) -> Reason | None:
        """Why the node will not do, whichever GPUs the pod gets."""
        outcome = self._choose(node, {})
        return outcome if isinstance(outcome, Reason) else None

    def accepts(self, node: NodeInfo, slices: Slices) -> bool:
        """Whether the claims can still be met once some of the pod's asks have these slices."""
        return not isinstance(self._choose(node, slices), Reason)

    def holds(
        self, node: NodeInfo, slices: Slices, before: Sequence[ClaimHold] = ()
    ) -> tuple[ClaimHold, ...] | None:
        """With `before`, it may choose only among the devices that it had then."""
        among = {device.id for hold in before for device in hold.devices} if before else None
        if isinstance(chosen := self._choose(node, slices, among), Reason):
            return None
        devices = self._given | chosen
        return tuple(
            ClaimHold(need.name, need.key, devices.get(need.name, ()), need.gpus)
            for need in self._needs
        )

    def _choose(
        self, node: NodeInfo, slices: Slices, among: Collection[DeviceId] | None = None
    ) -> dict[str, tuple[Result, ...]] | Reason:
        if (ties := self._ties(node, slices)) is None:
            return NOT_TOGETHER
        if not self._requests:
            return {}
        taken, demands = node.devices.keys(), []
        for need, request in self._requests:
            if isinstance(demand := self._demand(node.name, need, request), Reason):
                return demand
            free = [o for o in demand.offers if o.id not in taken and (not among or o.id in among)]
            if len(free) < demand.number:
                return Reason(
                    f"without enough free devices {_for(need, request)}", ClusterEvent.ROOM
                )
            # kube-scheduler takes the first that are free, and may be choosing at this moment.
            demands.append(Demand(demand.number, free[::-1]))
        if (found := device_matching.solve(demands, ties)) is None:
            return NOT_TOGETHER
        chosen: dict[str, tuple[Result, ...]] = {}
        for (need, request), devices in zip(self._requests, found, strict=True):
            results = (Result(request.name, *device) for device in sorted(devices))
            chosen[need.name] = (*chosen.get(need.name, ()), *results)
            if len(chosen[need.name]) + _gpus_in(need, slices) > MOST_DEVICES:
                return Reason(f"where claim {need.name} would get over {MOST_DEVICES} devices")
        return chosen

    def _demand(self, node: str, need: ClaimNeed, request: DeviceRequest) -> Demand | Reason:
        """It counts the devices that are taken too."""
        offers, whose = self._offers.get(node, NO_OFFERS), _for(need, request)
        if isinstance(selected := offers.selected_by(request.selectors), str):
            return Reason(f"with a device on which a selector {whose} fails ({selected})")
        if request.number == EVERY_DEVICE and not offers.is_complete:
            return Reason(f"with a pool that is being updated, so that none is known whole {whose}")
        usable = [offer for offer in selected if not offer.obstacle]
        if len(usable) >= (count := request.number or len(selected) or 1):
            return Demand(count, usable)
        remote = self._offers.get(NOT_LOCAL, NO_OFFERS).selected_by(request.selectors)
        skipped = (o.obstacle for o in (*selected, *(() if isinstance(remote, str) else remote)))
        obstacle = next(filter(None, skipped), "")
        aside = f" (vgpu does not allocate a device that {obstacle})" if obstacle else ""
        return Reason(f"without enough devices {whose}{aside}")

    def _ties(self, node: NodeInfo, slices: Slices) -> list[Tie] | None:
        """None where the GPUs alone break a constraint, or two requests of a claim share one."""
        ties = []
        for need in self._open:
            uuids = {each.name: [s.gpu for s in slices.get(each.ask, ())] for each in need.gpus}
            if len(set().union(*uuids.values())) < _gpus_in(need, slices):
                return None
            for attribute, names in need.matches:
                tied = {uuid for name in names for uuid in uuids.get(name, ())}
                roots = {gpu.pcie_root for gpu in node.gpus if gpu.uuid in tied}
                if len(roots) > 1 or "" in roots:
                    return None
                requests = enumerate(self._requests)
                if at := frozenset(at for at, (n, r) in requests if n is need and r.name in names):
                    ties.append(Tie(attribute, at, Attribute(string=min(roots)) if roots else None))
        return ties


def _for(need: ClaimNeed, request: DeviceRequest) -> str:
    return f"for request {request.name} of claim {need.name}"


def _gpus_in(need: ClaimNeed, slices: Slices) -> int:
    return sum(len(slices.get(each.ask, ())) for each in need.gpus)
