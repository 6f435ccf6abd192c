"""Evicts the pods of cordoned GPUs, and waits until they have gone."""

import asyncio
import contextlib
import dataclasses
from typing import NamedTuple

import msgspec

from vgpu_api import names, slices
from vgpu_api.client import paths
from vgpu_api.client.events import Subject
from vgpu_api.client.failures import Failure, KubeError
from vgpu_api.client.kube import Kube
from vgpu_api.errors import InvalidError
from vgpu_api.k8s.objects import Model, Object
from vgpu_api.k8s.pods import UNFINISHED, Pod
from vgpu_api.vgpunodes import GpuStatus
from vgpu_cli.repair import naming
from vgpu_cli.repair.cordons import Say
from vgpu_operator.actions import evicting

_POLL_S = 0.5
_RETRY_S = 5
_OPERATOR_S = 5  # An operator that is silent for this long is taken to be down.


class _EmptyDir(Model, frozen=True):
    """A volume that is deleted with its pod."""

    medium: str = ""


class _Volume(Model, frozen=True):
    """An entry in a pod's `volumes`."""

    name: str
    empty_dir: _EmptyDir | None = None


class _Spec(Model, frozen=True):
    """A pod's volumes."""

    volumes: tuple[_Volume, ...] = ()


class _PodWithVolumes(Object, frozen=True):
    """A pod, with the fields that the operator's watches of all pods need not keep."""

    spec: _Spec = _Spec()


class _Holder(NamedTuple):
    """A pod that has a slice of a GPU that is being drained."""

    subject: Subject
    is_terminating: bool
    has_controller: bool
    local_volumes: list[str]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Drain:
    """One run of `vgpu drain`, for GPUs that are already cordoned."""

    kube: Kube
    node: str
    gpus: list[GpuStatus]
    force: bool
    delete_emptydir_data: bool
    say: Say

    async def rehearse(self) -> None:
        for holder in await self._holders():
            refusal = await self._evict(holder.subject, dry_run=True)
            self.say(refusal or f"evicting pod {holder.subject.key}")

    async def run(self, timeout_s: float | None) -> None:
        try:
            async with asyncio.timeout(timeout_s):
                await self._until_the_operator_knows()
                await self._until_empty()
        except TimeoutError:
            if left := [holder.subject.key for holder in await self._holders()]:
                raise InvalidError(
                    f"the time is up, and these pods are still there: {', '.join(left)}. The GPUs "
                    "stay cordoned; run the command again, or with a longer --timeout"
                ) from None
        for gpu in self.gpus:
            self.say(f"{naming.title(gpu)} of {self.node} drained")

    async def _until_the_operator_knows(self) -> None:
        """Waits until the operator shows the cordons, and so binds no more pods to these GPUs."""
        indexes = {gpu.number for gpu in self.gpus}
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_OPERATOR_S):
                while True:
                    usage = (await naming.vgpunode(self.kube, self.node)).status.usage
                    if indexes <= set(usage.get("cordoned", "").split(",")):
                        return
                    await asyncio.sleep(_POLL_S)

    async def _until_empty(self) -> None:
        """Lists the pods anew in each round, to see also one whose Binding lands late."""
        while holders := await self._holders():
            running = [holder.subject for holder in holders if not holder.is_terminating]
            for pod in running:
                if not await self._evict(pod, dry_run=True):
                    await evicting.prepare(self.kube, pod)
            refusals = [await self._evict(pod) for pod in running]
            for pod, refusal in zip(running, refusals, strict=True):
                self.say(refusal or f"evicting pod {pod.key}")
            await asyncio.sleep(_RETRY_S if any(refusals) else _POLL_S)

    async def _evict(self, pod: Subject, *, dry_run: bool = False) -> str:
        """Returns why the pod may not go yet, if that is so."""
        try:
            await evicting.evict(self.kube, pod, dry_run=dry_run)
        except KubeError as error:
            if not (error.retryable or error.failure is Failure.DISRUPTION_BUDGET):
                raise
            return f"cannot evict pod {pod.key} yet: {error}"
        return ""

    async def _holders(self) -> list[_Holder]:
        """Raises InvalidError where evicting one of them would lose something for good."""
        selector = {"fieldSelector": f"spec.nodeName={self.node},{UNFINISHED}"}
        listed = await self.kube.list(paths.PODS, dict, selector)
        holders = [holder for body in listed if (holder := self._holder(body))]
        if losses := [loss for holder in holders for loss in self._losses(holder)]:
            raise InvalidError("\n".join([f"cannot drain {self.node}:", *losses]))
        return holders

    def _holder(self, body: object) -> _Holder | None:
        pod = msgspec.convert(body, Pod)
        if names.SLICES not in pod.metadata.annotations or not self._is_on_the_gpus(pod):
            return None
        volumes = msgspec.convert(body, _PodWithVolumes).spec.volumes
        return _Holder(
            Subject.of("Pod", pod),
            is_terminating=pod.metadata.deletion_timestamp is not None,
            has_controller=any(owner.controller for owner in pod.metadata.owner_references),
            # One in memory is nearly always /dev/shm, which holds nothing of lasting value.
            local_volumes=[v.name for v in volumes if v.empty_dir and v.empty_dir.medium == ""],
        )

    def _is_on_the_gpus(self, pod: Pod) -> bool:
        try:
            held = {each.gpu for container in slices.of_pod(pod).values() for each in container}
        except InvalidError:
            return False  # The agent gives such a pod no GPU.
        return any(gpu.uuid in held for gpu in self.gpus)

    def _losses(self, holder: _Holder) -> list[str]:
        losses = []
        if not (holder.has_controller or self.force):
            losses.append("has no controller to replace it; use --force to evict it")
        if holder.local_volumes and not self.delete_emptydir_data:
            volumes = ", ".join(holder.local_volumes)
            losses.append(f"would lose its emptyDir {volumes}; use --delete-emptydir-data")
        return [f"  {holder.subject.key} {loss}" for loss in losses if not holder.is_terminating]
