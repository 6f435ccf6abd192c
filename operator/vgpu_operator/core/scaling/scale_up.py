"""Finds the waiting pods that a new node would help, and the templates that would do."""

import collections
import dataclasses
from collections.abc import Callable, Collection, Container, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from vgpu_api import autoscaling, names
from vgpu_api.k8s.selectors import Requirement, Requirements
from vgpu_operator.core import pacing
from vgpu_operator.core.model.node_info import NodeInfo
from vgpu_operator.core.model.pods import PendingPod, Shape
from vgpu_operator.core.model.reasons import Code
from vgpu_operator.core.model.requests import Request
from vgpu_operator.core.model.scaling import StandIn
from vgpu_operator.core.nominations.fence import Fencing
from vgpu_operator.core.placement import domains
from vgpu_operator.core.placement.filters import affinity, gang_domain, node_rules
from vgpu_operator.core.placement.filters.protocol import Query
from vgpu_operator.core.placement.packing.policy import BEST_FIT
from vgpu_operator.core.placement.placer import Placer, in_order
from vgpu_operator.core.placement.search import Search
from vgpu_operator.core.scaling import rules, totals, unmade
from vgpu_operator.core.scaling.rehearsal import Rehearsal
from vgpu_operator.core.scaling.template_fits import TemplateFit, TemplateFits

MOST_STAND_INS_OF_A_QUEUE = 500


class Waiting(NamedTuple):
    """An entry of the queue that was refused: its request, and the like pods behind that."""

    request: Request
    behind: Sequence[PendingPod]
    fencing: Fencing
    code: Code


@dataclasses.dataclass
class ScaleUp:
    """Deals with the waiting pods in order. Each takes room that is there, or asks for a node."""

    rehearsal: Rehearsal
    fits: TemplateFits
    resting: Container[Hashable]
    """The gangs, and the pairs of a shape and a template, for which no node is to be asked."""
    stand_ins: list[StandIn] = dataclasses.field(default_factory=list)
    futile: set[tuple[Shape, str]] = dataclasses.field(default_factory=set)
    """An empty node of this template is there already, and does not take this shape."""
    gathering: set[str] = dataclasses.field(default_factory=set)
    """The gangs that keep autoscaled nodes while they wait for more."""

    def __post_init__(self) -> None:
        self._ledger = self.rehearsal.ledger
        self._asked = collections.Counter[str]()
        self._shared_claims: set[str] = set()
        """Those whose GPUs have a place or a stand-in. Their other pods will join that."""
        self._were_empty = [each.name for each in self.rehearsal.autoscaled() if _is_empty(each)]

    def deal_with(self, waiting: Waiting) -> None:
        request, behind, fencing, _ = waiting
        if request.requester.gang in self.resting:
            return
        own = list(fencing.own_uids)
        if fencing.reserved:
            own += fencing.reserved.access_for(self.rehearsal.cache, request).own
        for pod in request.pods:
            self._ledger.release(pod.uid)  # An unfinished attempt may have chosen it a place.
        first, has_room = [*request.pods, *unmade.pods_of(request)], True
        with self.rehearsal.setting_aside(own):
            for pods in first, *([pod] for pod in behind):
                pacing.checkpoint()
                each = request._replace(pods=pods)
                if not self._shared_claims.isdisjoint(shared := _shared_claims_of(pods)):
                    return
                has_room = has_room and self._place_whole(each)
                if not (has_room or self._ask(each)):
                    return
                self._shared_claims |= shared

    def _place_whole(self, request: Request) -> bool:
        rehearsal, headroom = self.rehearsal, self.rehearsal.headroom(request.requester)
        placements = domains.place(
            rehearsal.cache, self._ledger, request, rehearsal.policy, headroom
        )
        for _, allocation in placements or ():
            rehearsal.book(request.requester, allocation)
        if request.requester.min_resources:  # Its pods may fit, and the gang still lack more.
            self._note_if_gathering(request)
        return bool(placements)

    def _ask(self, request: Request) -> bool:
        """Makes stand-ins for all of its pods that lack room, or for none."""
        rehearsal, queue = self.rehearsal, request.requester.queue
        if self._asked[queue] >= MOST_STAND_INS_OF_A_QUEUE:
            return False
        start = rehearsal.savepoint()
        request, rest = self._place_some(request)
        placed = rehearsal.savepoint()
        # It is charged for the dearest node that may come. Failing that, only the cheapest may.
        for choose in _any_fit, _cheapest_fits:
            if fits := self._promise(request, rest, choose):
                self.stand_ins += self._stand_ins(request, rest, fits)
                self._asked[queue] += len(rest)
                self._note_if_gathering(request)
                return True
            rehearsal.restore(placed)
        rehearsal.restore(start)
        return False

    def _place_some(self, request: Request) -> tuple[Request, list[PendingPod]]:
        """Returns the request in its domain, if it has one by now, and the pods that lack room.

        An autoscaler understands a pod without GPUs, so that one needs no stand-in.
        """
        pods = [pod for pod in in_order(request.pods) if pod.shape.asks]
        confined, is_settled = self._in_best_domain(request)
        if confined is None or len(request.pods) == 1:
            return confined if confined and is_settled else request, pods
        placer, rest, refused = Placer(self._ledger, confined, self.rehearsal.policy), [], set()
        for pod in pods:
            headroom = self.rehearsal.headroom(request.requester)
            if pod.shape not in refused and (fit := placer.search(pod, headroom).best()):
                self.rehearsal.book(request.requester, placer.placement(pod, fit).allocation)
            else:
                refused.add(pod.shape)
                rest.append(pod)
        return confined if is_settled or len(rest) < len(pods) else request, rest

    def _in_best_domain(self, request: Request) -> tuple[Request | None, bool]:
        """Confines the request to a domain that can grow, or returns None where none can.

        The flag is True where the domain is no longer open to choice.
        """
        if not (key := request.requester.domain_key):
            return request, True
        if taken := gang_domain.domains_of(self._ledger, request.requester.gang, key):
            return request.confined(key, gang_domain.home_among(taken) or ""), True
        nodes = self._ledger.nodes
        values = nodes.label(key).values_at(nodes.has_label(autoscaling.TEMPLATE))
        if not (growing := tuple(sorted(filter(None, values)))):
            return None, False
        among = request._replace(node_selector=(Requirement(key, "In", growing),))
        closest = domains.Domains(self.rehearsal.cache, self._ledger, among, None).closest()
        return request.confined(key, closest) if closest in growing else None, False

    def _promise(
        self,
        request: Request,
        pods: Sequence[PendingPod],
        choose: Callable[[list[TemplateFit]], list[TemplateFit]],
    ) -> dict[str, list[TemplateFit]]:
        """By UID, the fits that each pod may take. It is empty unless every pod has one."""
        rehearsal, requester, chosen = self.rehearsal, request.requester, {}
        useful: dict[Shape, list[TemplateFit]] = {}
        for pod in pacing.paced(pods):
            if pod.shape not in useful:
                useful[pod.shape] = self._useful_fits(request, pod)
            fits = [fit for fit in useful[pod.shape] if rehearsal.affords(requester, pod, fit)]
            if not fits:
                return {}
            chosen[pod.uid] = fits = choose(fits)
            rehearsal.promise(requester, pod, max(fits, key=lambda fit: fit.charge))
        return chosen

    def _useful_fits(self, request: Request, pod: PendingPod) -> list[TemplateFit]:
        if not (terms := rules.node_terms(self._ledger, pod.shape, request.node_selector)):
            return []
        shape = pod.shape.unlabelled
        # An empty node also refuses a pod that is over its quota, which says nothing of the node.
        fits = {
            fit.template.name: fit
            for fit in self.fits.to(shape)
            if self.rehearsal.affords(request.requester, pod, fit)
        }
        self.futile.update((shape, name) for name in self._tried_in_vain(pod, terms, fits))
        return [
            fit
            for name, fit in fits.items()
            if (shape, name) not in self.futile and (shape, name) not in self.resting
        ]

    def _tried_in_vain(
        self, pod: PendingPod, terms: Sequence[Requirements], templates: Collection[str]
    ) -> Iterator[str]:
        """Those of the templates with an empty node that suits its stand-in, but refuses the pod.

        The template may be wrong, or the pod may have a rule that no autoscaler knows. Either way
        another such node would not help, and the autoscaler would add one after another.
        """
        ledger, shape = self._ledger, pod.shape
        empty = [name for name in self._were_empty if _is_empty(ledger.node_info(name))]
        if not (empty and templates):
            return
        nodes = ledger.nodes
        suited = nodes.only(empty) & nodes.label(autoscaling.TEMPLATE).among(templates)
        suited &= node_rules.tolerated(nodes, shape.node_rules)
        suited &= np.any([nodes.matching(term) for term in terms], axis=0)
        for name, amount in shape.footprint.resources:
            if not name.startswith(names.PREFIX):
                suited &= nodes.free(name) >= amount
        for reason, passing in affinity.check(ledger, Query(shape)):
            if reason != affinity.UNWANTED:
                suited &= passing
        search = Search(ledger, Query(shape), BEST_FIT)
        for info in (ledger.node_info(name) for name in empty if suited[nodes.row_of[name]]):
            if info.node and not search.fit_on(info.name):
                yield info.node.labels[autoscaling.TEMPLATE]

    def _stand_ins(
        self, request: Request, pods: Sequence[PendingPod], fits: dict[str, list[TemplateFit]]
    ) -> Iterator[StandIn]:
        ledger, percents = self._ledger, totals.percents_of(fits)
        open_key = "" if request.node_selector else request.requester.domain_key
        domain = (Requirement(open_key, "Exists"),) if open_key else request.node_selector
        for pod in pacing.paced(pods):
            shape, own = pod.shape, fits[pod.uid]
            yield StandIn(
                uid=pod.uid,
                pod=unmade.waiting_uid(pod),
                key=f"{pod.namespace}/{pod.name}",
                templates=tuple(fit.template.name for fit in own),
                resources=tuple(totals.requests_of(shape, own, percents[pod.uid]).items()),
                node_terms=tuple(rules.node_terms(ledger, shape, domain)),
                tolerations=shape.node_rules.tolerations,
                affinity=rules.affinity(ledger, pod, open_key),
                anti_affinity=rules.anti_affinity(ledger, pod),
                group=rules.group_of(pod),
            )

    def _note_if_gathering(self, request: Request) -> None:
        placed = filter(None, (self._ledger.allocations.get(pod.uid) for pod in request.pods))
        nodes = (self._ledger.node_info(each.node).node for each in placed)
        gang = request.requester.gang
        if gang and any(node and autoscaling.TEMPLATE in node.labels for node in nodes):
            self.gathering.add(gang)


def _shared_claims_of(pods: Sequence[PendingPod]) -> set[str]:
    needs = (need for pod in pods for need in pod.shape.resource_claims)
    return {need.key for need in needs if need.key and need.asks_for_gpus}


def _any_fit(fits: list[TemplateFit]) -> list[TemplateFit]:
    return fits


def _cheapest_fits(fits: list[TemplateFit]) -> list[TemplateFit]:
    least = min(fit.charge for fit in fits)
    return [fit for fit in fits if fit.charge == least]


def _is_empty(info: NodeInfo) -> bool:
    """Whether it is as a new node would be."""
    is_open = info.node and not (info.node.cordoned or info.unready)
    return bool(is_open and not info.loads and all(gpu.in_service for gpu in info.gpus))
