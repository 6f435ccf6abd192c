"""The demo's kubelets, whose pods seem to run well enough for controllers and for the agent.

Run as `python -m vgpu_cli.demo.kubelet FOLDER NODE...`, it serves each node from FOLDER/NODE.
"""

import asyncio
import datetime
import shutil
import sys
from pathlib import Path

from vgpu_api.client import events, paths
from vgpu_api.client.kube import Kube
from vgpu_api.k8s.objects import Body
from vgpu_api.k8s.pods import Pod
from vgpu_api.process import tasks
from vgpu_cli.local import kubelet

JOB_SECONDS = 20
_JOB_LABEL = "batch.kubernetes.io/job-name"
_CONDITIONS = ("Initialized", "ContainersReady", "Ready")
_CGROUPS = "sys/fs/cgroup"


def host_root(folder: Path) -> Path:
    """Makes the folder that a node's agent takes for the host's /, with cgroup v2."""
    (cgroups := folder / "host" / _CGROUPS).mkdir(parents=True, exist_ok=True)
    (cgroups / "cgroup.controllers").touch()
    return folder / "host"


def proc_root(folder: Path) -> Path:
    """Makes the folder that a node's agent takes for /proc."""
    (random := folder / "proc/sys/kernel/random").mkdir(parents=True, exist_ok=True)
    (random / "boot_id").write_text("demo\n")
    return folder / "proc"


class DemoKubelet(kubelet.Kubelet):
    """Also reports its pods as ready, gives them cgroups, and lets a Job's pods succeed."""

    async def run(self, *, admit_pods: bool = True) -> None:
        await tasks.race(super().run(admit_pods=admit_pods), self._keep_playing())

    async def _keep_playing(self) -> None:
        cgroups = host_root(self.devices.folder) / _CGROUPS / "kubepods"
        while True:
            await asyncio.sleep(0.2)
            running = [pod for pod in self._pods.items.values() if pod.status.phase == "Running"]
            for pod in running:
                _make_cgroups(cgroups, pod)
                if status := _news_of(pod):
                    await self._report_status(pod, status)
            for left in set(cgroups.glob("*")) - {_cgroup(cgroups, pod) for pod in running}:
                shutil.rmtree(left)

    async def _report_status(self, pod: Pod, status: Body) -> None:
        path = f"{paths.pod(pod.metadata.namespace, pod.metadata.name)}/status"
        body = {"metadata": {"resourceVersion": pod.metadata.resource_version}, "status": status}
        await self._write("PATCH", path, body, "strategic-merge")


def _cgroup(cgroups: Path, pod: Pod) -> Path:
    return cgroups / f"pod{pod.metadata.uid}"


def _make_cgroups(cgroups: Path, pod: Pod) -> None:
    for container in pod.status.container_statuses:
        (_cgroup(cgroups, pod) / container.runtime_id).mkdir(parents=True, exist_ok=True)


def _news_of(pod: Pod) -> Body:
    if not pod.status.condition("Ready"):
        return {"conditions": [_condition(kind, "True") for kind in _CONDITIONS]}
    started = datetime.datetime.fromisoformat(pod.status.start_time or events.now())
    age_s = (datetime.datetime.now(datetime.UTC) - started).total_seconds()
    if _JOB_LABEL not in pod.metadata.labels or age_s < JOB_SECONDS:
        return {}
    state = {"terminated": {"exitCode": 0, "reason": "Completed", "finishedAt": events.now()}}
    return {
        "phase": "Succeeded",
        "conditions": [_condition(kind, "False") for kind in _CONDITIONS[1:]],
        "containerStatuses": [{"name": each.name, "state": state} for each in pod.spec.containers],
    }


def _condition(kind: str, status: str) -> Body:
    return {"type": kind, "status": status, "lastTransitionTime": events.now()}


async def _main(folder: str, *nodes: str) -> None:
    async with Kube.connect() as kube:
        own = {node: Path(folder, node) for node in nodes}
        kubelets = (DemoKubelet(kube, n, own[n], host_root=host_root(own[n])) for n in nodes)
        await tasks.race(*(each.run() for each in kubelets))


if __name__ == "__main__":
    asyncio.run(_main(*sys.argv[1:]))
