"""Reads a cluster once, into the planner that the operator uses."""

import urllib.parse
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from vgpu_api.client import paths, preflight
from vgpu_api.client.kube import Kube
from vgpu_api.client.kubeconfig import Target
from vgpu_api.errors import InvalidError
from vgpu_api.k8s.pods import Pod
from vgpu_api.k8s.policies import PriorityClass
from vgpu_operator.core.planner import Planner
from vgpu_operator.parsing.dialects.options import DEFAULT, DialectOptions
from vgpu_operator.watch.event_handlers import EventHandlers
from vgpu_operator.watch.informers import Informers

Directory = dict[tuple[str, str], str]
"""By namespace and the name that was asked for, a pod's name."""


class Snapshot(NamedTuple):
    """A cluster as it was at one moment, in a planner of its own."""

    handlers: EventHandlers
    namespace: str
    priority_classes: Mapping[str, PriorityClass]

    def priority_of(self, name: str) -> dict[str, object]:
        """What the API server would fill in for a priorityClassName."""
        if (found := self.priority_classes.get(name)) is None:
            raise InvalidError(f"there is no PriorityClass {name}")
        return {"priority": found.value, "preemptionPolicy": found.preemption_policy}


async def take(
    target: Target,
    namespace: str | None = None,
    aliases: Iterable[str] = (),
    dialects: DialectOptions = DEFAULT,
) -> Snapshot:
    async with Kube.connect(target) as kube:
        await preflight.check(kube)
        handlers = EventHandlers(Planner(server_clock=kube.clock.now), aliases, dialects)
        await (informers := Informers(kube, handlers)).load()
    handlers.begin_term()
    return Snapshot(handlers, namespace or kube.namespace, informers.policies.classes.items)


async def read_pods(
    target: Target, cluster: Snapshot, given: str, *, everywhere: bool
) -> list[Pod]:
    """Takes pod/NAME as kubectl does, NAMESPACE/NAME as our log writes it, and gang/NAME."""
    prefix, _, name = given.rpartition("/")
    namespace = cluster.namespace if prefix in ("", "po", "pod", "pods", "gang") else prefix
    kind = "gang" if prefix == "gang" else "pod"
    known = _first_of_gangs(cluster.handlers) if kind == "gang" else _pods_in(cluster.handlers)
    homes = [home for home, each in known if each == name] if everywhere else [namespace]
    found: list[Pod] = []
    async with Kube.connect(target) as kube:
        for home in sorted(homes):
            if pod := known.get((home, name), name if kind == "pod" else ""):
                path = paths.pod(*(urllib.parse.quote(part, safe="") for part in (home, pod)))
                found += filter(None, [await kube.find(path, Pod)])
    if not found:
        where = "any namespace" if everywhere else f"namespace {namespace}; choose one with -n"
        raise InvalidError(f"there is no {kind} {name} in {where}")
    return found


def _pods_in(handlers: EventHandlers) -> Directory:
    waiting = ((each.subject.namespace, each.subject.name) for each in handlers.pending.values())
    placed = ((each.namespace, each.name) for each in handlers.planner.view.allocations.values())
    return {(home, name): name for home, name in (*waiting, *placed)}


def _first_of_gangs(handlers: EventHandlers) -> Directory:
    """Picks a pod to speak for each gang: one that waits, if any does."""
    members = (each for gang in handlers.planner.view.gangs.values() for each in gang.values())
    placed = sorted(members, key=lambda each: each.name)
    pods = (each.pod for each in handlers.pending.values() if each.pod)
    waiting = sorted(pods, key=lambda pod: pod.order_in_gang)
    firsts: Directory = {}
    for gang, name in ((p.membership.gang, p.name) for group in (waiting, placed) for p in group):
        home, _, gang = gang.partition("/")
        for known_as in gang, gang.partition("@")[0]:  # What follows @ tells its runs apart.
            firsts.setdefault((home, known_as), name)
    return firsts
