"""Each worked case, through the planner and through the real API server."""

import asyncio
import contextlib
from pathlib import Path

import pytest
import yaml

from tests.sharing.builders import member
from tests.support import builders
from tests.support.cluster import reason_of
from vgpu_api.client.failures import KubeError

CASES = yaml.safe_load(Path(__file__).with_name("scenarios.yaml").read_text())
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])


def manifest_of(case, pod):
    sizes = {gang["name"]: gang["minMember"] for gang in case["gangs"]}
    count = pod.get("count", len(pod.get("gpu", ())))
    limits = {"gpu": count, "memory": pod["memoryMiB"], "cores": pod["cores"]} if count else {}
    fields = {key: pod[key] for key in ("queue", "gang", "priority", "cpu")}
    return member(pod["name"], size=sizes.get(pod["gang"]), **fields, **limits)


def slices_of(pod):
    cards = builders.gpus(pod["node"], *[1] * 8)
    held = [
        {"gpu": cards[at]["uuid"], "memoryMiB": pod["memoryMiB"], "cores": pod["cores"]}
        for at in pod["gpu"]
    ]
    return {"main": held} if held else {}


def spec_of(queue):
    amounts = {key: str(queue[key]) for key in ("guaranteed", "limit")}
    return amounts | {"weight": queue["weight"], "parent": queue["parent"] or ""}


def check(case, bound, evicted):
    expected = case["expect"]
    assert sorted(bound) == sorted(expected["bound"])
    assert len(evicted) == expected.get("evictedCount", len(expected.get("evicted", ())))
    assert set(evicted) <= set(expected.get("evicted") or expected.get("evictedFrom", ()))


@each_case
def test_through_the_planner(plan, case):
    for node in case["nodes"]:
        plan.add_node(
            node["name"], *[node["memoryMiB"]] * node["gpus"], allocatable={"cpu": str(node["cpu"])}
        )
    for queue in case.get("queues", ()):
        plan.add_queue(queue["name"], **spec_of(queue))
    for pod in case["running"]:
        plan.add_running(manifest_of(case, pod), pod["node"], slices_of(pod))
    plan.submit(*(manifest_of(case, pod) for pod in case["pending"]))
    check(case, plan.settle(), plan.evicted)
    assert sorted(plan.diagnoses) == sorted(case["expect"]["pending"])


@each_case
async def test_through_the_api_server(cluster, team, case):
    for node in case["nodes"]:
        await cluster.add_node(
            node["name"], *[node["memoryMiB"]] * node["gpus"], allocatable={"cpu": str(node["cpu"])}
        )
    for queue in case.get("queues", ()):
        with contextlib.suppress(KubeError):  # An invalid one may be refused.
            await team.add_queue(queue["name"], **spec_of(queue))
    for pod in case["running"]:
        await team.submit(manifest_of(case, pod))
        await cluster.bind(pod["name"], pod["node"], slices_of(pod))
    await team.submit(*(manifest_of(case, pod) for pod in case["pending"]))
    team.play_kubelet()
    await cluster.start_operator()

    for name in case["expect"]["bound"]:
        await cluster.bound(name)
    for name in case["expect"]["pending"]:
        await cluster.pod_when(
            name, lambda pod: "WaitingForVictims" not in (reason_of(pod) or "WaitingForVictims")
        )
    await asyncio.sleep(0.3)  # For anything that should not happen.
    pods = [await cluster.pod(pod["name"]) for pod in case["pending"]]
    check(
        case, [pod["metadata"]["name"] for pod in pods if "nodeName" in pod["spec"]], team.evicted
    )
    for name in team.evicted:
        assert "Evicted for default/" in await cluster.event(name, "Preempted")
