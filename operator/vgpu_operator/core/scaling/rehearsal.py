"""A copy of the cluster, on which one review plays out where pods would go."""

import contextlib
from collections.abc import Collection, Iterator, Mapping

import msgspec

from vgpu_api import autoscaling
from vgpu_operator.core.cache import quotas
from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.model.allocations import Allocation, State
from vgpu_operator.core.model.headroom import Headroom
from vgpu_operator.core.model.node_info import NodeInfo
from vgpu_operator.core.model.pods import PendingPod
from vgpu_operator.core.model.requests import Requester
from vgpu_operator.core.placement.packing.policy import Policy
from vgpu_operator.core.scaling.template_fits import TemplateFit


class Rehearsal:
    """The future ledger and the queues' usage, with the waiting pods that it has dealt with."""

    def __init__(self, cache: Cache, policy: Policy, opening: Mapping[str, str]) -> None:
        """`opening` has the template of each new node that is about to lose its startup taint."""
        self.cache = cache
        self.policy = policy
        self.ledger = cache.future.copy()
        self.usage = cache.queue_usage.scratch()
        self._charges: list[tuple[Requester, str, Allocation]] = []
        for name, template in opening.items():
            if node := self.ledger.node_info(name).node:
                taints = tuple(t for t in node.taints if t.key != autoscaling.STARTING.key)
                labels = {**node.labels, **({autoscaling.TEMPLATE: template} if template else {})}
                node = msgspec.structs.replace(node, taints=taints, labels=labels)
                self.ledger.set_node(name, node)

    def autoscaled(self) -> list[NodeInfo]:
        """The nodes of a template that have started."""
        nodes = self.ledger.nodes
        rows = nodes.has_label(autoscaling.TEMPLATE) & nodes.taints().where(
            lambda taints: all(each.key != autoscaling.STARTING.key for each in taints)
        )
        return [info for info, is_one in zip(nodes.node_infos, rows, strict=True) if is_one]

    def headroom(self, requester: Requester) -> Headroom | None:
        return self.usage.headroom(requester)

    def book(self, requester: Requester, allocation: Allocation) -> None:
        self.ledger.book(allocation)
        self._charge(requester, self.ledger.node_info(allocation.node).pool, allocation)

    def affords(self, requester: Requester, pod: PendingPod, fit: TemplateFit) -> bool:
        """Whether its queue's limits and its ResourceQuotas would let it onto the new node."""
        headroom, left = self.headroom(requester), self.ledger.quotas.left_for(pod.shape.footprint)
        within_limit = headroom is None or fit.charge <= headroom.on(fit.template.pool)
        return within_limit and quotas.fits(quotas.spend_of(fit.loads, fit.gpus), left)

    def promise(self, requester: Requester, pod: PendingPod, fit: TemplateFit) -> None:
        """Charges the pod for a place on a node that is yet to come."""
        allocation = Allocation(
            uid=pod.uid,
            name=pod.name,
            state=State.PLANNED,
            node="",
            footprint=pod.shape.footprint,
            loads=fit.loads,
            charge=fit.charge,
        )
        self.ledger.quotas.count(allocation, fit.gpus)
        self._charge(requester, fit.template.pool, allocation)

    def savepoint(self) -> int:
        return len(self._charges)

    def restore(self, savepoint: int) -> None:
        """Takes back what was booked and promised since."""
        while len(self._charges) > savepoint:
            requester, pool, allocation = self._charges.pop()
            self._count(requester, pool, -allocation.charge)
            self.ledger.release(allocation.uid)
            self.ledger.quotas.discount(allocation)

    @contextlib.contextmanager
    def setting_aside(self, uids: Collection[str]) -> Iterator[None]:
        """Releases these allocations for a while. Unlike in a trial, new bookings stay."""
        aside = list(filter(None, map(self.ledger.allocations.get, uids)))
        for allocation in aside:
            self.ledger.release(allocation.uid)
        try:
            yield
        finally:
            for allocation in aside:
                self.ledger.book(allocation)

    def _charge(self, requester: Requester, pool: str, allocation: Allocation) -> None:
        self._charges.append((requester, pool, allocation))
        self._count(requester, pool, allocation.charge)

    def _count(self, requester: Requester, pool: str, charge: int) -> None:
        pool = self.usage.tree.pool_for(pool)
        self.usage.charge(requester.queue, pool, charge)
        if requester.never_borrows:
            self.usage.protected[requester.queue, pool] += charge
