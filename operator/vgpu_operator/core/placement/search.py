"""Runs the filters and the scoring for one pod. It changes nothing."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from vgpu_api.slices import Slices
from vgpu_operator.core.cache.ledger import Ledger
from vgpu_operator.core.model import gpu_links
from vgpu_operator.core.model.allocations import VolumeChoice
from vgpu_operator.core.model.columns import Mask
from vgpu_operator.core.model.node_info import NodeInfo
from vgpu_operator.core.model.reasons import ClusterEvent, Reason
from vgpu_operator.core.model.resource_claims import ClaimHold
from vgpu_operator.core.placement import scoring
from vgpu_operator.core.placement.device_assignment import DeviceAssigner
from vgpu_operator.core.placement.filters import (
    affinity,
    attach_limits,
    gang_domain,
    gpus,
    node_rules,
    ports,
    queue_limit,
    resource_claims,
    resource_quota,
    resources,
    spread,
    volumes,
)
from vgpu_operator.core.placement.filters.protocol import Filter, NodeCheck, Query, Verdict
from vgpu_operator.core.placement.gpu_assignment import Assigner
from vgpu_operator.core.placement.packing.policy import Policy
from vgpu_operator.core.placement.scoring import Score, Scoring

# A node is refused for the first of these that it fails.
FILTERS: tuple[Filter, ...] = (
    gang_domain.check,
    node_rules.check,
    resource_claims.check,
    gpus.check,
    resources.check,
    ports.check,
    affinity.check,
    spread.check,
    resource_quota.check,
    volumes.check,
    attach_limits.check,
    queue_limit.check,
)

TOO_FAR_APART = Reason("without free GPUs as close as vgpu.io/topology requires", ClusterEvent.ROOM)
NOT_AS_CLAIMED = Reason(
    "without free GPUs and devices that meet the constraints of its claims", ClusterEvent.ROOM
)

_NODES_COMPARED_FOR_LINKS = 16


class Fit(NamedTuple):
    """One way to put a pod on one node. A lower cost is better."""

    node: str
    slices: Slices
    volume_choices: tuple[VolumeChoice, ...] = ()
    cost: float = 0
    resource_claims: tuple[ClaimHold, ...] = ()


class Search:
    """The filters' verdicts on every node for one pod, as the ledger was when this was made."""

    def __init__(self, ledger: Ledger, query: Query, policy: Policy) -> None:
        self.ledger = ledger
        self.shape = query.shape
        self._query = query
        self._policy = policy
        self._verdicts: list[Verdict] = []
        self._node_checks: list[NodeCheck] = []
        self._refused_alone: dict[int, Reason] = {}
        self._devices = DeviceAssigner(ledger, self.shape) if self.shape.resource_claims else None
        for check in FILTERS:
            for answer in check(ledger, query):
                if isinstance(answer, Verdict):
                    self._verdicts.append(answer)
                else:
                    self._node_checks.append(answer)

    def best(self) -> Fit | None:
        """Where the first node's free GPUs are far apart, the next few get a look too."""
        fits = self.fits()
        best = next(fits, None)
        if best and self._wants_closer(best):
            limit = best.cost + scoring.PACKING_RANGE
            peers = itertools.takewhile(lambda fit: fit.cost < limit, fits)
            compared = [best, *itertools.islice(peers, _NODES_COMPARED_FOR_LINKS)]
            return max(compared, key=self._closeness)
        return best

    def fits(self, *, every_way: bool = False) -> Iterator[Fit]:
        """Yields the nodes that can take the pod, best first."""
        if (candidates := self.passing()).any():
            scores = Scoring(self.ledger, self.shape, self._policy, candidates, self._shunned())
            yield from self._fits_among(scores, every_way=every_way)

    def fit_on(self, node: str) -> Fit | None:
        row = self._row_if_passing(node)
        return None if row is None else next(self._fits_among([Score(row, 0)]), None)

    def reserve_on(self, node: str) -> tuple[VolumeChoice, ...] | None:
        """The volumes to use there, if the node passes every filter. Its GPUs are not chosen."""
        row = self._row_if_passing(node)
        return None if row is None else self._check_node(row)

    def claims_on(
        self, node: NodeInfo, slices: Slices, before: Sequence[ClaimHold] = ()
    ) -> tuple[ClaimHold, ...] | None:
        """The devices to use beside these slices. With `before`, they are the same as then."""
        return self._devices.holds(node, slices, before) if self._devices else ()

    def passing(self, *, apart_from: ClusterEvent | None = None) -> Mask:
        """The nodes that pass every verdict, apart from those that these events could lift."""
        mask = self.ledger.nodes.everywhere()
        for reason, passing in self._verdicts:
            if apart_from is None or not reason.retry_on & apart_from:
                mask &= passing
        return mask

    def reasons(self) -> dict[Reason, Mask]:
        """The nodes that each reason ruled out first. It is complete once `fits` is exhausted."""
        refused: dict[Reason, Mask] = {}
        left = self.ledger.nodes.everywhere()
        for reason, passing in self._verdicts:
            if (failing := left & ~passing).any():
                refused[reason] = refused.get(reason, False) | failing
                left &= passing
        for row, reason in self._refused_alone.items():
            refused.setdefault(reason, np.zeros_like(left))[row] = True
        return refused

    def _row_if_passing(self, node: str) -> int | None:
        row = self.ledger.nodes.row_of.get(node)
        return row if row is not None and all(v.passing[row] for v in self._verdicts) else None

    def _fits_among(self, scores: Iterable[Score], *, every_way: bool = False) -> Iterator[Fit]:
        quota_left = self.ledger.quotas.left_for(self.shape.footprint)
        devices = self._devices
        accepts = devices.accepts if devices and devices.constrains_gpus else None
        assigner = Assigner(self.shape, self._query.headroom, quota_left, accepts)
        for row, cost, gpu in scores:
            node = self.ledger.nodes.node_infos[row]
            if devices and (refusal := devices.refusal(node)):
                self._refused_alone[row] = refusal
                continue
            ways = assigner.assignments(node, favourite=gpu, shunned=self._shunned_on(node))
            if (first := next(ways, None)) is None:
                self._refused_alone[row] = self._why_unassigned(assigner)
            elif (choices := self._check_node(row)) is not None:
                for slices in itertools.chain([first], ways) if every_way else [first]:
                    if (holds := self.claims_on(node, slices)) is not None:
                        yield Fit(node.name, slices, choices, cost, holds)

    def _shunned(self) -> Mask | None:
        """The GPUs that its gang has already, where it would rather not share one of them."""
        query, nodes = self._query, self.ledger.nodes
        if not (query.shuns_gang and query.gang in self.ledger.by_gang and self.shape.shares_gpus):
            return None
        places, members = nodes.places(), self.ledger.by_gang[query.gang].values()
        taken = [places.get((each.node, uuid), -1) for each in members for uuid in each.loads]
        shunned = np.zeros(nodes.width * nodes.size + 1, np.bool_)
        shunned[taken] = True
        return shunned[:-1].reshape(nodes.width, nodes.size)

    def _shunned_on(self, node: NodeInfo) -> Collection[str]:
        if not self._query.shuns_gang:
            return ()
        members = (m for m in node.allocations.values() if m.membership.gang == self._query.gang)
        return {uuid for member in members for uuid in member.loads}

    def _check_node(self, row: int) -> tuple[VolumeChoice, ...] | None:
        choices: tuple[VolumeChoice, ...] = ()
        for check in self._node_checks:
            if isinstance(answer := check(row), Reason):
                self._refused_alone[row] = answer
                return None
            choices += answer
        return choices

    def _why_unassigned(self, assigner: Assigner) -> Reason:
        if assigner.met_quota:
            return resource_quota.OVER_QUOTA
        if self._devices and self._devices.constrains_gpus:
            return NOT_AS_CLAIMED
        return TOO_FAR_APART if self.shape.needs_topology else gpus.NOT_TOGETHER

    def _wants_closer(self, fit: Fit) -> bool:
        several = any(ask.gpus > 1 for ask in self.shape.asks)
        known = several and gpu_links.is_known(self.ledger.node_infos[fit.node].gpus)
        return known and self._closeness(fit) < gpu_links.LINKED

    def _closeness(self, fit: Fit) -> int:
        gpus = {gpu.uuid: gpu for gpu in self.ledger.node_infos[fit.node].gpus}
        sets = ([gpus[each.gpu] for each in held] for held in fit.slices.values() if len(held) > 1)
        return min(map(gpu_links.closeness, sets))
