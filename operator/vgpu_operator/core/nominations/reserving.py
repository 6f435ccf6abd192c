"""Chooses the GPUs of each reservation, or says why it is short. It changes nothing."""

import collections
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

from vgpu_api import text
from vgpu_api.k8s import selectors
from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.model import queue_tree
from vgpu_operator.core.model.headroom import Ceiling
from vgpu_operator.core.model.node_info import NodeInfo
from vgpu_operator.core.model.nodes import Gpu
from vgpu_operator.core.model.reservations import Booking, Lack, Place, Reservation, Shortage
from vgpu_operator.core.nominations.borrowers import Borrowers, Loan
from vgpu_operator.core.nominations.reserved_node import ReservedNode

_OF_A_NODE_IN_TROUBLE = "node.kubernetes.io/"
_MOST_NAMED = 3

GpusByNode = Mapping[str, Sequence[Gpu]]
"""By node, the GPUs that a reservation could have, the best first."""


def is_in_trouble(node: NodeInfo) -> bool:
    """Whether it takes no pods for a reason that often passes within seconds."""
    taints = node.node.taints if node.node else ()
    return bool(node.unready) or any(each.key.startswith(_OF_A_NODE_IN_TROUBLE) for each in taints)


def _nodes_of(places: Iterable[Place]) -> set[str]:
    return {place.node for place in places}


class Reserving:
    """One reservation's choice, beside the bookings of all the others."""

    def __init__(
        self,
        cache: Cache,
        borrowers: Borrowers,
        reservation: Reservation,
        others: Iterable[Booking],
    ) -> None:
        self._cache = cache
        self._borrowers = borrowers
        self._reservation = reservation
        self._nodes = cache.ledger.node_infos
        self._judged: dict[str, ReservedNode] = {}
        others = [each for each in others if each.places]
        self._overlapping = [each for each in others if each.reservation.overlaps(reservation)]
        self._taken = {place for each in self._overlapping for place in each.places}
        self._booked = {place for each in others for place in each.places}
        self._neighbours = collections.defaultdict[str, list[tuple[Reservation, list[str]]]](list)
        for each in self._overlapping:
            for node, uuids in each.by_node.items():
                self._neighbours[node].append((each.reservation, uuids))

    def keep(self, places: Collection[Place], is_lost: Callable[[NodeInfo], bool]) -> Booking:
        """Returns a booking of those of its GPUs that it can still have."""
        nodes = (self._nodes[n] for n in _nodes_of(places) if n in self._nodes)
        suitable = (
            Place(node.name, gpu.uuid)
            for node in nodes
            if not is_lost(node)
            for gpu in self._suitable(node)
        )
        return Booking(self._reservation, frozenset(places).intersection(suitable) - self._taken)

    def complete(self, kept: Booking) -> Booking:
        """Adds the GPUs that it lacks: all or none if it has none yet, and else what it can."""
        reservation = self._reservation
        held = {
            node: self._judge(node).usable(self._gpus_among(node, uuids), uuids)
            for node, uuids in kept.by_node.items()
        }
        places = self._fewest_nodes(held, reservation.gpus, kept.places)
        if not (shortage := self._queue_problem()) and len(places) < reservation.gpus:
            places, shortage = self._widened(kept, places)
        shortage = shortage or self._over_limit(places)
        if not shortage and places != kept.places and self._borrowers.now < reservation.start:
            places = self._on_fewer_nodes(places, kept)
        blocked = frozenset(sorted(kept.places - places)[: reservation.gpus - len(places)])
        return Booking(reservation, places | blocked, blocked, shortage)

    def loans(self, booking: Booking) -> Iterator[Loan]:
        for node, uuids in booking.by_node.items():
            yield from self._judge(node).in_the_way(uuids)

    def _widened(
        self, kept: Booking, usable: frozenset[Place]
    ) -> tuple[frozenset[Place], Shortage | None]:
        """Adds GPUs to the `usable` ones that it has, and says why if they are still too few."""
        wanted = self._reservation.gpus
        if not kept.places and sum(map(len, self._untaken.values())) < wanted:
            return usable, self._too_few({})
        options = self._options(kept)
        more = {n: [g for g in gpus if (n, g.uuid) not in usable] for n, gpus in options.items()}
        places = usable | self._fewest_nodes(more, wanted - len(usable), usable)
        shortage = self._too_few(options) if len(places) < wanted else None
        if excess := self._over_limit(places):
            places = usable | self._affordable(more, wanted - len(usable), usable)
            shortage = (shortage or excess) if len(places) < wanted else None
        return places if kept.places or not shortage else usable, shortage

    def _on_fewer_nodes(self, places: frozenset[Place], kept: Booking) -> frozenset[Place]:
        """Before its start, a reservation that has changed moves if that takes fewer nodes."""
        if not kept.places:
            return places
        afresh = self._fewest_nodes(self._options(kept), len(places), ())
        is_better = len(afresh) == len(places) and len(_nodes_of(afresh)) < len(_nodes_of(places))
        return afresh if is_better and not self._over_limit(afresh) else places

    def _affordable(
        self, options: GpusByNode, count: int, beside: frozenset[Place]
    ) -> frozenset[Place]:
        """Chooses the cheapest GPUs that stay within the limits, whatever their nodes."""
        left = {limit: limit.left - self._charge(beside, limit.pool) for limit in self._limits}
        found = ((node, gpu) for node, gpus in options.items() for gpu in gpus)
        chosen = set[Place]()
        for node, gpu in sorted(found, key=lambda e: (e[1].cost, -len(options[e[0]]), e[0])):
            limits = [limit for limit in left if limit.pool in (None, gpu.pool)]
            if len(chosen) < count and all(gpu.cost <= left[limit] for limit in limits):
                chosen.add(Place(node, gpu.uuid))
                left |= {limit: left[limit] - gpu.cost for limit in limits}
        return frozenset(chosen)

    def _fewest_nodes(
        self, options: GpusByNode, count: int, beside: Collection[Place]
    ) -> frozenset[Place]:
        """Takes the nodes with the most GPUs, and last the one that loses the least work."""
        left = {node: gpus for node, gpus in options.items() if gpus}
        chosen, known = set[Place](), _nodes_of(beside)

        def rank(node: str, taken: int) -> tuple[object, ...]:
            uuids = [gpu.uuid for gpu in left[node][:taken]]
            shared = sum((node, uuid) in self._booked for uuid in uuids)
            source = self._nodes[node].node
            is_tainted = bool(source and source.taints)
            loss = self._judge(node).loss(uuids)
            return -taken, node not in known, is_tainted, shared, loss, len(left[node]), node

        largest_first = sorted(left, key=lambda node: rank(node, len(left[node])))
        for at, node in enumerate(largest_first):
            if (lacking := count - len(chosen)) <= len(left[node]):
                enough = (each for each in largest_first[at:] if len(left[each]) >= lacking)
                last = min(enough, key=lambda each: rank(each, lacking))
                return frozenset(chosen.union(Place(last, g.uuid) for g in left[last][:lacking]))
            chosen.update(Place(node, gpu.uuid) for gpu in left[node])
        return frozenset(chosen)

    def _options(self, kept: Booking) -> GpusByNode:
        held = kept.by_node
        candidates = {node: self._gpus_among(node, uuids) for node, uuids in held.items()}
        for node, gpus in self._untaken.items():
            more = [gpu for gpu in gpus if gpu.uuid not in held.get(node, ())]
            candidates[node] = candidates.get(node, []) + more
        options = {}
        for node, gpus in candidates.items():
            usable = self._judge(node).usable(gpus, held.get(node, ()))
            options[node] = sorted(
                usable,
                key=lambda g: ((node, g.uuid) not in kept.places, (node, g.uuid) in self._booked),
            )
        return options

    @functools.cached_property
    def _matching(self) -> GpusByNode:
        nodes = (node for node in self._nodes.values() if not is_in_trouble(node))
        return {n.name: [gpu for gpu in self._suitable(n) if not gpu.has_squatter] for n in nodes}

    @functools.cached_property
    def _untaken(self) -> GpusByNode:
        untaken = {
            node: [gpu for gpu in gpus if (node, gpu.uuid) not in self._taken]
            for node, gpus in self._matching.items()
        }
        return {node: gpus for node, gpus in untaken.items() if gpus}

    def _suitable(self, node: NodeInfo) -> list[Gpu]:
        selector, pool = self._reservation.node_selector, self._reservation.pool
        if not node.node or node.node.cordoned or not selectors.matches(selector, node.node.labels):
            return []
        return [
            gpu for gpu in node.gpus if gpu.in_service and gpu.is_whole and pool in ("", gpu.pool)
        ]

    def _gpus_among(self, node: str, uuids: Collection[str]) -> list[Gpu]:
        return [gpu for gpu in self._nodes[node].gpus if gpu.uuid in uuids]

    def _judge(self, node: str) -> ReservedNode:
        if node not in self._judged:
            self._judged[node] = ReservedNode(
                self._cache,
                self._borrowers,
                self._nodes[node],
                self._reservation,
                self._neighbours.get(node, ()),
            )
        return self._judged[node]

    def _queue_problem(self) -> Shortage | None:
        tree, queue = self._cache.queue_usage.tree, self._reservation.queue
        if queue not in tree.declared:
            return Shortage(Lack.QUEUE_MISSING, f"There is no VGPUQueue {queue}. Create it.")
        if problem := tree.problems.get(queue):
            return Shortage(Lack.QUEUE_INVALID, f"Queue {queue} is invalid: {problem}.")
        return None

    def _over_limit(self, places: frozenset[Place]) -> Shortage | None:
        for limit in self._limits:
            if (charge := self._charge(places, limit.pool)) > max(0, limit.left):
                peak, most = map(queue_tree.gpus, (limit.used + charge, limit.most))
                where = f" of pool {limit.pool}" if limit.pool else ""
                return Shortage(
                    Lack.OVER_LIMIT,
                    f"Queue {limit.queue} would have {peak} GPUs{where} reserved at once, and its "
                    f"limit is {most}. Raise the limit, or reserve fewer.",
                )
        return None

    @functools.cached_property
    def _limits(self) -> list[Ceiling]:
        """The reservations of a queue and of those below it must fit its limits at every moment."""
        usage, limits = self._cache.queue_usage, []
        for queue in usage.tree.path(self._reservation.queue):
            peers = [
                b for b in self._overlapping if usage.tree.is_under(b.reservation.queue, queue.name)
            ]
            starts = {max(each.reservation.start, self._reservation.start) for each in peers}
            for pool, most in queue.limits:
                charges = [(b.reservation, self._charge(b.places, pool)) for b in peers]
                totals = (sum(c for r, c in charges if r.is_active(at)) for at in starts)
                limits.append(Ceiling(queue.name, pool, most, used=max(totals, default=0)))
        return limits

    def _charge(self, places: Iterable[Place], pool: str | None) -> int:
        gpus = (gpu for node, uuid in places for gpu in self._gpus_among(node, [uuid]))
        return sum(gpu.cost for gpu in gpus if pool in (None, gpu.pool))

    def _too_few(self, options: GpusByNode) -> Shortage:
        wanted = f"It wants {text.count(self._reservation.gpus, 'GPU')}"
        matching, untaken, usable = (
            sum(map(len, each.values())) for each in (self._matching, self._untaken, options)
        )
        if matching < self._reservation.gpus:
            return Shortage(
                Lack.TOO_FEW_GPUS,
                f"{wanted}, and the nodes that it may use have {matching} in service. "
                "Add nodes, reserve fewer, or change its pool or its nodeSelector.",
            )
        if untaken < self._reservation.gpus:
            places = {(node, gpu.uuid) for node, gpus in self._matching.items() for gpu in gpus}
            names = sorted(b.reservation.name for b in self._overlapping if b.places & places)
            return Shortage(
                Lack.OVERLAP,
                f"{wanted}, and other reservations leave {untaken} at that time: "
                f"{', '.join(names[:_MOST_NAMED])}. Choose another time, or reserve fewer.",
            )
        example = next(self._protected_work(options), "other reservations need the CPU or RAM")
        return Shortage(
            Lack.PROTECTED_WORK,
            f"{wanted}, and work that it may not evict leaves {usable}: {example}. "
            "It tries again when that work ends.",
        )

    def _protected_work(self, options: GpusByNode) -> Iterator[str]:
        """It names no pod, since tenants may read a reservation."""
        for node, gpus in sorted(self._untaken.items()):
            if len(options.get(node, ())) < len(gpus):
                for unit, _, protection in self._judge(node).in_the_way([g.uuid for g in gpus]):
                    if protection:
                        yield f"a pod of queue {unit.queue} on {node} {protection}"
