"""A stand-in kubelet: it admits pods through the real agent, but starts no containers."""

import asyncio
import functools
import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vgpu_api import names
from vgpu_api.client import events, paths
from vgpu_api.client.failures import KubeError, retry_forever
from vgpu_api.client.kube import Kube
from vgpu_api.client.watching import BY_UID, Store
from vgpu_api.k8s.pods import Pod
from vgpu_api.process import tasks
from vgpu_cli.local.device_manager import AdmissionError, AdmittedPod, DeviceManager
from vgpu_cli.local.dra_manager import DraManager, NotPreparedError

# What each container would find in its environment, by container name.
ENVIRONMENT = "stand-in.kubelet/environment"

_RETRY_START_S = 1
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
    """Admits one node's pods and reports them. Running it again is a restart."""

    def __init__(
        self,
        kube: Kube,
        node: str,
        folder: Path,
        on_admission: Callable[[AdmittedPod], object] = lambda admitted: None,
        host_root: Path | None = None,
    ) -> None:
        """It prepares claims only if it has the agent's `--host-root`, where CDI specs are."""
        self._on_admission = on_admission
        self._kube = kube
        self._node = node
        self._devices_changed, self._pods_changed = tasks.Changes(), tasks.Changes()
        self._news, self._admissions = tasks.Changes(), tasks.Changes()
        self.devices = DeviceManager(folder, self._devices_changed.notify)
        self.claims = host_root and DraManager(kube, folder, host_root)
        self._outcomes: dict[str, dict[str, Any]] = {}
        self._pods = Store(
            kube,
            paths.PODS,
            Pod,
            fields=f"spec.nodeName={node}",
            key=BY_UID,
            notify=self._pods_changed.notify,
        )

    async def run(self, *, admit_pods: bool = True) -> None:
        await self.devices.start()
        for_pods = self._pods.run, self._keep_pods, self._keep_starting, self._keep_reporting
        jobs = [self._keep_capacity, *(for_pods if admit_pods else ())]
        for_claims = DraManager.run, self._keep_preparing, self._keep_unpreparing
        claims = [job(self.claims) for job in for_claims] if self.claims else []
        try:
            await tasks.race(*(job() for job in jobs), *claims)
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
            while pod := self._next_to_admit():
                self._outcomes[pod.metadata.uid] = await self._admit(pod)
            self._admissions.notify()

    async def _keep_starting(self) -> None:
        while True:
            await asyncio.sleep(_RETRY_START_S)
            for uid, admitted in list(self.devices.pods.items()):
                if admitted.waiting and uid in self._outcomes:
                    await self.devices.try_to_start(admitted)
                    self._outcomes[uid] = _outcome_of(admitted)
                    self._news.notify()

    async def _keep_preparing(self, claims: DraManager) -> None:
        """Runs apart from the admissions, since a call can wait for a pod that is leaving."""
        async for _ in self._admissions.follow(at_least_every_s=_RETRY_START_S):
            for uid, admitted in list(self.devices.pods.items()):
                if admitted.unprepared and uid in self._outcomes:
                    await self._prepare(claims, admitted)
                    self._news.notify()

    async def _keep_unpreparing(self, claims: DraManager) -> None:
        await self._pods.synced.wait()
        async for _ in self._pods_changed.follow(at_least_every_s=_RETRY_START_S):
            await claims.keep_only(self._live_pods())
            self._news.notify()

    async def _prepare(self, claims: DraManager, admitted: AdmittedPod) -> None:
        try:
            admitted.edits, admitted.unprepared = await claims.prepare(admitted.pod), ""
        except NotPreparedError as error:
            admitted.unprepared = str(error)
        if (uid := admitted.pod.metadata.uid) in self._outcomes:
            self._outcomes[uid] = _outcome_of(admitted)
            if not admitted.unprepared:
                self._on_admission(admitted)

    def _live_pods(self) -> dict[str, Pod]:
        return {
            uid: pod
            for uid, pod in self._pods.items.items()
            if not (pod.finished or pod.metadata.deletion_timestamp)
        }

    def _next_to_admit(self) -> Pod | None:
        """Returns the next pod to admit, after forgetting those that have left."""
        live = self._live_pods()
        for uid in (self.devices.pods.keys() | self._outcomes.keys()) - live.keys():
            self.devices.pods.pop(uid, None)
            self._outcomes.pop(uid, None)
        self._news.notify()
        new = (pod for uid, pod in live.items() if uid not in self._outcomes)
        return min(new, key=self._turn_of, default=None)

    def _turn_of(self, pod: Pod) -> tuple[bool, str]:
        """An admission that a restart cut short is finished before another begins."""
        return pod.metadata.uid not in self.devices.pods, pod.metadata.creation_timestamp or ""

    async def _keep_reporting(self) -> None:
        """Runs apart from the admissions, which in a real kubelet never wait for the API server."""
        written: set[str] = set()  # The versions of pods that the watch has yet to replace.
        async for _ in self._news.follow():
            pods = {pod.metadata.resource_version: pod for pod in self._pods.items.values()}
            written &= pods.keys()
            due = [version for version in pods.keys() - written if self._is_due(pods[version])]
            await asyncio.gather(*(self._report(pods[version]) for version in due))
            written.update(due)

    def _is_due(self, pod: Pod) -> bool:
        if pod.metadata.deletion_timestamp:
            is_prepared = self.claims and self.claims.holds(pod.metadata.uid)
            return pod.metadata.uid not in self.devices.pods and not is_prepared
        if pod.finished or (outcome := self._outcomes.get(pod.metadata.uid)) is None:
            return False
        has_started = pod.status.phase == "Pending" and outcome["status"]["phase"] == "Running"
        return has_started or not pod.status.start_time

    async def _report(self, pod: Pod) -> None:
        uid, path = pod.metadata.uid, paths.pod(pod.metadata.namespace, pod.metadata.name)
        if pod.metadata.deletion_timestamp:
            options = {"gracePeriodSeconds": 0, "preconditions": {"uid": uid}}
            await self._write("DELETE", path, options)
        elif outcome := self._outcomes.get(uid):
            # With the version, a repeated write cannot revive a pod that has since finished.
            version = {"resourceVersion": pod.metadata.resource_version}
            metadata = outcome.get("metadata", {}) | version
            await self._write("PATCH", f"{path}/status", outcome | {"metadata": metadata})

    async def _admit(self, pod: Pod) -> dict[str, Any]:
        try:
            admitted = await self.devices.admit(pod)
        except AdmissionError as error:
            return {
                "status": {
                    "phase": "Failed",
                    "reason": "UnexpectedAdmissionError",
                    "message": str(error),
                }
            }
        if self.claims and pod.spec.resource_claims and not admitted.edits:
            admitted.unprepared = "its claims are being prepared"
        else:
            self._on_admission(admitted)
        return _outcome_of(admitted)

    async def _write(self, method: str, path: str, body: object, patch: str = "merge") -> None:
        content_type = (
            f"application/{patch}-patch+json" if method == "PATCH" else "application/json"
        )
        await retry_forever(
            functools.partial(self._try, method, path, body, content_type), f"write {path}"
        )

    async def _try(self, method: str, path: str, body: object, content_type: str) -> None:
        try:
            await self._kube.request(method, path, body, content_type)
        except KubeError as error:
            if not error.is_outdated:
                raise


def _outcome_of(admitted: AdmittedPod) -> dict[str, Any]:
    """The patch that reports an admitted pod."""
    pod, now, obstacle = admitted.pod, events.now(), admitted.waiting or admitted.unprepared
    containers: list[dict[str, Any]] = [{"name": each.name} for each in pod.spec.containers]
    for container in containers:
        if obstacle:
            waiting = {"reason": "CreateContainerConfigError", "message": obstacle}
            container |= {"ready": False, "state": {"waiting": waiting}}
        else:
            container |= {
                "containerID": f"stand-in://{container_id(pod.metadata.uid, container['name'])}",
                "ready": True,
                "state": {"running": {"startedAt": now}},
            }
    phase = "Pending" if obstacle else "Running"
    return {
        "metadata": {"annotations": {ENVIRONMENT: json.dumps(admitted.environments)}},
        "status": {"phase": phase, "startTime": now, "containerStatuses": containers},
    }
