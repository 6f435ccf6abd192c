"""Plays pods through the planner, one at a time. A refused pod does not try again."""

import collections
import dataclasses
import itertools
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

import msgspec

from vgpu_api.errors import InvalidError
from vgpu_cli.replay import baselines
from vgpu_cli.replay.cluster import Cluster
from vgpu_cli.replay.traces import MILLI, Nodes, milli_of
from vgpu_cli.views.printing import Report
from vgpu_operator.core.model.allocations import Allocation
from vgpu_operator.core.model.pods import PendingPod
from vgpu_operator.core.placement.packing.policy import Policy
from vgpu_operator.core.placement.packing.room import RoomPolicy

_MOST_EVENTS = 2_000_000


@dataclasses.dataclass(frozen=True)
class Departure:
    """The end of a pod in a script."""

    uid: str


Script = Sequence[PendingPod | Departure]


class Outcome(Report, kw_only=True):
    """How one policy did on one script."""

    policy: str
    idle_percent: float
    placed: int
    refused: int
    refused_by_class: dict[str, int]
    moves: int
    seconds: float
    curve: list[tuple[int, float]]
    """Idle percent, at each percent of load."""


def capacity_of(nodes: Nodes) -> int:
    return MILLI * sum(len(inventory.gpus) for _, inventory in nodes.values())


def script_of(
    pods: Sequence[PendingPod], capacity: int, load: float | None, departures: float, seed: int
) -> Script:
    """`departures` is how many times over the pods are replaced, with the demand held."""
    rng, present = random.Random(seed), list(pods)
    demand = sum(map(milli_of, pods))
    target = demand if load is None else capacity * load / 100
    if not demand and (load or departures):
        raise InvalidError("no pod asks for a GPU, so no load can be reached")
    if len(pods) * (1 + 2 * departures) * (target / demand if demand else 1) > _MOST_EVENTS:
        raise InvalidError(
            f"that is over {_MOST_EVENTS} arrivals and departures; lower --load or --departures"
        )
    serial = itertools.count(1)

    def arrivals() -> Iterator[PendingPod]:
        nonlocal demand
        while demand < target:
            pod, number = rng.choice(pods), next(serial)
            demand += milli_of(pod)
            yield msgspec.structs.replace(
                pod, uid=f"copy-{number}", name=f"{pod.name}-copy-{number}"
            )

    if load is not None:
        rng.shuffle(present)
        while demand > target:
            demand -= milli_of(present.pop())
        present += arrivals()
    script: list[PendingPod | Departure] = list(present)
    for _ in range(round(departures * len(present))):
        gone = present.pop(rng.randrange(len(present)))
        demand -= milli_of(gone)
        present += (new := list(arrivals()))
        script += [Departure(gone.uid), *new]
    return script


def policy_named(name: str, nodes: Nodes, pods: Sequence[PendingPod], seed: int) -> Policy:
    makers: dict[str, Callable[[], Policy]] = {
        "room": RoomPolicy,
        "room-gpu-only": lambda: baselines.RoomForGpuPods(len(nodes), seed),
        "best-fit": lambda: baselines.BestFit(len(nodes), seed),
        "fgd": lambda: baselines.Fgd(len(nodes), seed, pods),
        "hami": lambda: baselines.Hami(len(nodes), seed),
    }
    return makers[name]()


def play(
    name: str,
    policy: Policy,
    nodes: Nodes,
    script: Script,
    advance: Callable[[], object] = lambda: None,
    *,
    moves: bool = False,
) -> tuple[Outcome, dict[str, Allocation]]:
    """Also returns where each placed pod went last, by UID."""
    began, capacity = time.monotonic(), capacity_of(nodes)
    cluster = Cluster(policy, nodes, moves=moves)
    refused: collections.Counter[str] = collections.Counter()
    held: dict[str, int] = {}
    idle, offered, curve, churning = capacity, 0, {}, []
    for event in script:
        if isinstance(event, Departure):
            churning.append(idle)
            idle += held.pop(event.uid, 0)
            cluster.depart(event.uid)
        elif cluster.arrive(event):
            held[event.uid] = milli_of(event)
            idle -= held[event.uid]
        else:
            refused[_class_of(event)] += 1
        if isinstance(event, PendingPod) and not churning:
            offered += milli_of(event)
            curve[100 * offered // capacity] = round(100 * idle / capacity, 2)
        advance()
    # With departures, one moment says little, so the second half of them is averaged.
    typical = statistics.fmean(churning[len(churning) // 2 :]) if churning else idle
    outcome = Outcome(
        policy=name,
        idle_percent=round(100 * typical / capacity, 2),
        placed=len(cluster.placed),
        refused=refused.total(),
        refused_by_class=dict(refused.most_common()),
        moves=cluster.moves,
        seconds=round(time.monotonic() - began, 1),
        curve=list(curve.items()),
    )
    return outcome, cluster.placed


def _class_of(pod: PendingPod) -> str:
    if not pod.shape.asks:
        return "no GPU"
    count = pod.shape.asks[0].gpus
    return f"{count} GPUs" if count > 1 else "1 GPU" if milli_of(pod) == MILLI else "part of a GPU"
