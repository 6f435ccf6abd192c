"""The demo's cluster: a control plane, the operator with its webhook, and an agent on each node."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from vgpu_api import names
from vgpu_api.client import paths
from vgpu_api.client.failures import KubeError
from vgpu_api.client.kube import Kube
from vgpu_api.k8s.pods import Pod
from vgpu_api.k8s.policies import VGPUQueue
from vgpu_api.vgpunodes import VGPUNode
from vgpu_cli.demo import kubelet, workload
from vgpu_cli.local import webhooks
from vgpu_cli.local.control_plane import ControlPlane
from vgpu_cli.local.kubelet import node_manifest
from vgpu_cli.local.processes import VGPU, free_port

_MANIFESTS = Path(__file__).with_name("vgpu.yaml")  # In a checkout, it is a link.
_PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl")
# The stand-in kubelets send no heartbeats, so nothing judges whether a node is ready.
_API_SERVER = (
    "--endpoint-reconciler-type=none",
    "--disable-admission-plugins=TaintNodesByCondition",
)
_DEPLOYMENTS = "/apis/apps/v1/namespaces/default/deployments"
_CONTROLLERS = "--controllers=*,-node-lifecycle-controller"


def control_plane(folder: Path) -> ControlPlane:
    return ControlPlane(folder, flags=_API_SERVER)


async def start_control_plane(plane: ControlPlane) -> None:
    for name in _PROGRAMS:
        plane.program(name)  # A missing one is named before any has started.
    await plane.start()
    await plane.apply_crds()
    plane.start_controllers(_CONTROLLERS)


async def start_operator(plane: ControlPlane, kube: Kube) -> int:
    """Adopts the default namespace too. Returns the port of the metrics."""
    shipped = _MANIFESTS.read_bytes()
    objects = filter(None, yaml.load_all(shipped, yaml.CSafeLoader))
    [configuration] = (each for each in objects if each["kind"] == "MutatingWebhookConfiguration")
    await kube.post(paths.WEBHOOKS, webhooks.at_port(configuration, port := free_port()))
    await kube.patch(f"{paths.NAMESPACES}/default", {"metadata": {"labels": {names.ADOPT: "true"}}})
    return _start_vgpu(plane, "operator", "operator", f"--webhook-port={port}")


async def add_nodes(plane: ControlPlane, kube: Kube, machines: Mapping[str, str]) -> dict[str, int]:
    """Starts each node's agent and kubelet, and returns the ports of the agents' metrics."""
    ports = {}
    for name, machine in machines.items():
        await kube.post(paths.NODES, node_manifest(name))
        folder = plane.folder / name
        folder.mkdir()
        (folder / "gpus.yaml").write_text(f"{machine}\n")
        flags = [
            f"--node-name={name}",
            f"--kubelet-dir={folder}",
            f"--state-dir={folder}/state",
            f"--simulate={folder}/gpus.yaml",
            f"--host-root={kubelet.host_root(folder)}",
            f"--proc-root={kubelet.proc_root(folder)}",
            "--poll-seconds=1",
        ]
        ports[name] = _start_vgpu(plane, f"agent-{name}", "agent", *flags)
    command = [sys.executable, "-m", kubelet.__name__, plane.folder, *machines]
    env = {"KUBECONFIG": str(plane.kubeconfig)}
    plane.processes.start(f"kubelet-{'-'.join(machines)}", command, env)

    async def all_ready() -> bool:
        nodes = await kube.list(paths.VGPUNODES, VGPUNode)
        ready = {node.key for node in nodes if node.status.usage.get("ready") == "True"}
        return ready >= machines.keys()

    await plane.processes.until(all_ready, "the nodes")
    return ports


async def add_spare_node(plane: ControlPlane, kube: Kube) -> dict[str, int]:
    await kube.post(paths.VGPUPROFILES, workload.profile())
    return await add_nodes(plane, kube, {workload.SPARE: workload.SPARE_MACHINE})


async def until_pods_are_admitted(plane: ControlPlane, kube: Kube) -> None:
    """Waits for the webhook's certificate, and for the namespace's service account."""

    async def admitted() -> bool:
        try:
            return bool(await kube.post(f"{paths.pods('default')}?dryRun=All", workload.pods()[0]))
        except KubeError:
            return False

    await plane.processes.until(admitted, "the webhook and the controller manager")


def _start_vgpu(plane: ControlPlane, name: str, *arguments: str) -> int:
    command = [*VGPU, *arguments, "--host=127.0.0.1", f"--http-port={(port := free_port())}"]
    plane.processes.start(name, command, {"KUBECONFIG": str(plane.kubeconfig)})
    return port


async def run_workload(plane: ControlPlane, kube: Kube) -> None:
    for queue in workload.queues():
        await kube.post(paths.VGPUQUEUES, queue)
    for pod in workload.pods():
        await kube.post(paths.pods("default"), pod)
        await _until_settled(plane, kube, pod["metadata"]["name"])


async def deploy(plane: ControlPlane, kube: Kube) -> None:
    await kube.post(_DEPLOYMENTS, workload.deployment())
    await _until_deployed(plane, kube)


async def until_reported(plane: ControlPlane, kube: Kube) -> None:
    bound = sum(bool(pod.spec.node_name) for pod in await kube.list(paths.pods("default"), Pod))

    async def reported() -> bool:
        nodes = await kube.list(paths.VGPUNODES, VGPUNode)
        return sum(node.status.usage["pods"] for node in nodes) == bound

    await plane.processes.until(reported, "the operator's summary")


async def run_gang(plane: ControlPlane, kube: Kube) -> list[str]:
    """Returns what the first worker was told while alone, and what the borrower was told."""
    first, second = workload.gang()
    await kube.post(paths.pods("default"), first)
    alone = await _until_event(plane, kube, workload.GANG[0], "FailedScheduling")
    await kube.post(paths.pods("default"), second)
    for name in workload.GANG:
        await _until_settled(plane, kube, name)

    async def reported() -> bool:
        research = await kube.get(f"{paths.VGPUQUEUES}/research", VGPUQueue)
        return (research.status.get("used"), research.status.get("waiting")) == ("2", 0)

    await plane.processes.until(reported, "the queues' status")
    return [alone, await _until_event(plane, kube, workload.BORROWER, "Preempted")]


async def run_move(plane: ControlPlane, kube: Kube) -> str:
    """Returns what the moved pod was told."""
    moved = await _until_deployed(plane, kube)
    await kube.post(paths.pods("default"), workload.whole_t4())
    await _until_settled(plane, kube, workload.MOVED_FOR)
    await _until_deployed(plane, kube)
    return await _until_event(plane, kube, moved, "Moved")


async def _until_deployed(plane: ControlPlane, kube: Kube) -> str:
    """Returns the name of the Deployment's pod, once that runs."""

    async def name() -> str | None:
        query = {"labelSelector": f"app={workload.MOVABLE}"}
        pods = await kube.list(paths.pods("default"), Pod, query)
        return next((pod.metadata.name for pod in pods if pod.status.phase == "Running"), None)

    return await plane.processes.until(name, f"Deployment {workload.MOVABLE}", timeout_s=30)


async def _until_event(plane: ControlPlane, kube: Kube, pod: str, reason: str) -> str:
    async def message() -> str | None:
        fields = {"fieldSelector": f"involvedObject.name={pod},reason={reason}"}
        events = await kube.list(paths.events("default"), dict[str, Any], fields)
        return str(events[0]["message"]) if events else None

    return await plane.processes.until(message, f"an event on {pod}", timeout_s=30)


async def _until_settled(plane: ControlPlane, kube: Kube, name: str) -> None:
    async def settled() -> bool:
        status = (await kube.get(paths.pod("default", name), Pod)).status
        return bool(status.conditions) if name == workload.WAITING else status.phase == "Running"

    await plane.processes.until(settled, f"pod {name}", timeout_s=30)
