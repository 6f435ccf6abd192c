"""A stand-in kubelet: it admits pods through the real agent, but starts no containers.

Run as `python -m vgpu_cli.local.kubelet FOLDER NODE...`, it serves each node from FOLDER/NODE.
"""

import asyncio
import functools
import hashlib
import json
import sys
from pathlib import Path
from typing import Any

from vgpu_api import events, names, paths, tasks
from vgpu_api.kube import Kube, KubeError, persist
from vgpu_api.pods import Pod
from vgpu_api.watching import BY_UID, Mirror
from vgpu_cli.local.device_manager import AdmissionError, DeviceManager

# What each container would find in its environment, by container name.
ENVIRONMENT = "stand-in.kubelet/environment"

_MACHINE = {"cpu": "64", "memory": "512Gi", "ephemeral-storage": "1Ti", "pods": "250"}


def node_manifest(name: str) -> dict[str, Any]:
    return {
        "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name}},
        "status": {
            "capacity": dict(_MACHINE),
            "allocatable": dict(_MACHINE),
            "conditions": [{"type": "Ready", "status": "True"}],
        },
    }


def container_id(uid: str, container: str) -> str:
    return hashlib.sha256(f"{uid}/{container}".encode()).hexdigest()


class Kubelet:
    def __init__(self, kube: Kube, node: str, folder: Path) -> None:
        self._kube = kube
        self._node = node
        self._devices_changed, self._pods_changed = tasks.Changes(), tasks.Changes()
        self.devices = DeviceManager(folder, self._devices_changed.notify)
        self._rejected: set[str] = set()
        self._pods = Mirror(
            kube,
            paths.PODS,
            Pod,
            fields=f"spec.nodeName={node}",
            key=BY_UID,
            notify=self._pods_changed.notify,
        )

    async def run(self, *, admit_pods: bool = True) -> None:
        await self.devices.start()
        pods = [self._pods.run(), self._keep_pods()] if admit_pods else []
        try:
            await tasks.race(self._keep_capacity(), *pods)
        finally:
            await self.devices.stop()

    async def _keep_capacity(self) -> None:
        async for _ in self._devices_changed.follow():
            health = self.devices.devices.values()
            status = {
                "capacity": {names.GPU: str(len(health))},
                "allocatable": {names.GPU: str(sum(health))},
            }
            await self._write("PATCH", f"{paths.NODES}/{self._node}/status", {"status": status})

    async def _keep_pods(self) -> None:
        async for _ in self._pods_changed.follow():
            for pod in sorted(
                self._pods.items.values(), key=lambda pod: pod.metadata.creation_timestamp or ""
            ):
                live = {uid for uid, each in self._pods.items.items() if not each.finished}
                for uid in self.devices.pods.keys() - live:
                    del self.devices.pods[uid]
                await self._sync(pod, live)

    async def _sync(self, pod: Pod, live: set[str]) -> None:
        uid, path = pod.metadata.uid, paths.pod(pod.metadata.namespace, pod.metadata.name)
        if pod.metadata.deletion_timestamp:
            await self._write(
                "DELETE", path, {"gracePeriodSeconds": 0, "preconditions": {"uid": uid}}
            )
        elif uid in live and uid not in self.devices.pods and uid not in self._rejected:
            await self._write("PATCH", f"{path}/status", await self._admit(pod))

    async def _admit(self, pod: Pod) -> dict[str, Any]:
        try:
            admitted = await self.devices.admit(pod)
        except AdmissionError as error:
            self._rejected.add(pod.metadata.uid)
            return {
                "status": {
                    "phase": "Failed",
                    "reason": "UnexpectedAdmissionError",
                    "message": str(error),
                }
            }
        environment = {name: dict(response.envs) for name, response in admitted.responses.items()}
        now = events.now()
        containers = [
            {
                "name": container.name,
                "containerID": f"stand-in://{container_id(pod.metadata.uid, container.name)}",
                "ready": True,
                "state": {"running": {"startedAt": now}},
            }
            for container in pod.spec.containers
        ]
        return {
            "metadata": {"annotations": {ENVIRONMENT: json.dumps(environment)}},
            "status": {"phase": "Running", "startTime": now, "containerStatuses": containers},
        }

    async def _write(self, method: str, path: str, body: object) -> None:
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        await persist(
            functools.partial(self._try, method, path, body, content_type), f"write {path}"
        )

    async def _try(self, method: str, path: str, body: object, content_type: str) -> None:
        try:
            await self._kube.request(method, path, body, content_type)
        except KubeError as error:
            if error.status not in (404, 409):
                raise


async def _main(folder: str, *nodes: str) -> None:
    async with Kube.connect() as kube:
        await tasks.race(*(Kubelet(kube, node, Path(folder, node)).run() for node in nodes))


if __name__ == "__main__":
    asyncio.run(_main(*sys.argv[1:]))
