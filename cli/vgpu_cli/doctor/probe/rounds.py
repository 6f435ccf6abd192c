"""Probes some nodes at once."""

import asyncio
from collections.abc import Sequence

from vgpu_api.client import paths
from vgpu_api.client.failures import KubeError
from vgpu_api.client.kube import Kube
from vgpu_api.k8s.objects import Node
from vgpu_api.vgpunodes import VGPUNode
from vgpu_cli.doctor import findings, installed, nodes
from vgpu_cli.doctor.findings import REINSTALL, Diagnosis, Finding, Level, error
from vgpu_cli.doctor.installed import Workload
from vgpu_cli.doctor.probe import sample as sampling
from vgpu_cli.doctor.probe import visit


async def run(kube: Kube, named: Sequence[str], *, sample: bool, timeout_s: int) -> Diagnosis:
    try:
        found = await _probe_all(kube, list(named), sample, timeout_s)
    except KubeError as refusal:
        found = [findings.cannot_check(refusal)]
    for each in found:
        each.check = "probe"
    return Diagnosis.of(found)


async def _probe_all(kube: Kube, chosen: list[str], sample: bool, timeout_s: int) -> list[Finding]:
    agents = await installed.agents(kube)
    if not agents or not (operator := await installed.operator(kube, agents.namespace)):
        return [error("The agent's DaemonSet or the operator's Deployment is missing.", REINSTALL)]
    vgpunodes = {each.key: each for each in await kube.list(paths.VGPUNODES, VGPUNode)}
    if sample:
        chosen += sampling.choose(vgpunodes.values(), await kube.list(paths.NODES, Node))
    if not chosen:
        return [error("There is no node to probe.", _label_fix(agents))]
    # On cancellation, a group waits until each has deleted its pod.
    async with asyncio.TaskGroup() as group:
        probes = {
            name: group.create_task(_probe(kube, vgpunodes.get(name), agents, operator, timeout_s))
            for name in dict.fromkeys(chosen)
        }
    for name, probe in probes.items():
        for each in probe.result():
            each.nodes = [name]
    return [each for probe in probes.values() for each in probe.result()]


async def _probe(
    kube: Kube, vgpunode: VGPUNode | None, agents: Workload, operator: Workload, timeout_s: int
) -> list[Finding]:
    if vgpunode is None:
        fix = f"Check its name with kubectl get vgpunodes. {_label_fix(agents)}"
        return [error("The node has no VGPUNode.", fix)]
    try:
        found = await visit.run(kube, vgpunode, agents, operator, timeout_s)
    except KubeError as refusal:
        return [findings.cannot_check(refusal)]
    if any(each.level is Level.ERROR for each in found):  # The agent may know the cause.
        found += nodes.hindrances({vgpunode.key: vgpunode})
    return found


def _label_fix(agents: Workload) -> str:
    return nodes.label_fix(agents.pod_spec.get("nodeSelector", {}))
