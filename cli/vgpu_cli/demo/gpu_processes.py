"""Puts processes of the demo's pods on their simulated GPUs, for the agents to measure."""

import contextlib
import itertools
from collections.abc import AsyncIterator, Iterable
from typing import Any

import yaml

from vgpu_agent.state import write_atomically
from vgpu_api import slices
from vgpu_api.client import paths
from vgpu_api.client.kube import Kube
from vgpu_api.k8s.pods import Pod
from vgpu_api.vgpunodes import VGPUNode
from vgpu_cli.demo import kubelet, workload
from vgpu_cli.local.control_plane import ControlPlane
from vgpu_cli.local.kubelet import container_id


@contextlib.asynccontextmanager
async def running(plane: ControlPlane, kube: Kube, pods: Iterable[Pod]) -> AsyncIterator[None]:
    """The processes last for the block, since nothing would end them with their pods."""
    files = {name: plane.folder / name / "gpus.yaml" for name in workload.NODES}
    machines: dict[str, Any] = {name: yaml.safe_load(workload.NODES[name]) for name in files}
    nodes = await kube.list(paths.VGPUNODES, VGPUNode)
    gpus = {g.uuid: machines[n.key]["gpus"][g.index] for n in nodes for g in n.status.gpus}
    pids = itertools.count(1000)
    for pod in pods:
        for container, (memory_mib, compute) in workload.USE.get(pod.metadata.name, {}).items():
            proc = kubelet.proc_root(plane.folder / pod.spec.node_name) / str(pid := next(pids))
            proc.mkdir()
            cgroup = f"0::/kubepods/{container_id(pod.metadata.uid, container)}\n"
            (proc / "cgroup").write_text(cgroup)
            for held in slices.of_pod(pod)[container]:
                process = {"pid": pid, "memoryMiB": memory_mib, "compute": compute}
                gpus[held.gpu].setdefault("processes", []).append(process)
    for name, file in files.items():
        write_atomically(file, yaml.dump(machines[name]).encode())
    yield
    for name, file in files.items():
        write_atomically(file, f"{workload.NODES[name]}\n".encode())
