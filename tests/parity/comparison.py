"""Both schedulers' answers for the probes of a scenario."""

import dataclasses
import json

from tests.parity import staging
from vgpu_api.client import paths
from vgpu_api.k8s.pods import Pod
from vgpu_operator.core.planner import Planner
from vgpu_operator.watch.event_handlers import EventHandlers
from vgpu_operator.watch.informers import Informers


@dataclasses.dataclass
class Case:
    seed: int
    pod: dict
    features: list[str]
    nodes: set[str]
    ours: set[str]
    theirs: set[str]
    their_message: str

    @property
    def partial(self):
        return set() < self.theirs < self.nodes

    def __str__(self):
        return (
            f"seed {self.seed}, pod {json.dumps(self.pod)}\n"
            f"  ours:           {sorted(self.ours)}\n"
            f"  kube-scheduler: {sorted(self.theirs)} ({self.their_message})"
        )


async def compare(kube, kube_scheduler, scenario):
    async with staging.staged(kube, scenario):
        ours = await our_feasible_nodes(kube)
        theirs = await kube_scheduler.judge(scenario)
    nodes = set(scenario.names("nodes"))
    pods = {pod.name: pod.body for pod in scenario.all("pods")}
    return [
        Case(scenario.seed, pods[name], features, nodes, ours[name], *theirs[name])
        for name, features in scenario.probes.items()
    ]


async def our_feasible_nodes(kube):
    planner = Planner()
    await Informers(kube, handlers := EventHandlers(planner)).load()
    pods = await kube.list(paths.PODS, Pod, {"fieldSelector": "spec.nodeName="})
    return {
        pod.name: {each.node.name for each in planner.view.verdicts(pod) if not each.reason}
        for pod in map(handlers.parse_waiting, pods)
    }
