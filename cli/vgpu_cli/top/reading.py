"""Reads the little that `vgpu top` needs, which a tenant may read too."""

import asyncio
import urllib.parse
from collections.abc import Mapping
from typing import NamedTuple

from vgpu_api.client import paths, preflight
from vgpu_api.client.failures import KubeError
from vgpu_api.client.kube import Kube
from vgpu_api.client.kubeconfig import Target
from vgpu_api.errors import SetupError
from vgpu_api.k8s.pods import UNFINISHED, Pod
from vgpu_api.vgpuactivities import PodActivity, VGPUActivity

_BOUND = {"fieldSelector": f"spec.nodeName!=,{UNFINISHED}"}


class Cluster(NamedTuple):
    """The bound pods, with their GPUs and with what their agents have lately reported."""

    namespace: str | None
    pods: list[Pod]
    sizes_mib: dict[str, dict[str, int]]  # By node and UUID.
    activities: dict[tuple[str, str], PodActivity]  # By node and UID.
    mig_shares: Mapping[str, float] = {}  # By UUID.


async def read(target: Target, namespace: str | None, *, everywhere: bool) -> Cluster:
    async with Kube.connect(target) as kube:
        (namespace, pods), reports = await asyncio.gather(
            _pods(kube, namespace, everywhere=everywhere), _reports(kube)
        )
    fresh = (report for report in reports if report.status.life_left_s(kube.clock.now()))
    return Cluster(
        namespace,
        pods,
        {report.key: report.status.gpu_memory_mib for report in reports},
        {(report.key, pod.uid): pod for report in fresh for pod in report.status.pods},
        {uuid: share for each in reports for uuid, share in each.status.mig_shares.items()},
    )


async def _pods(
    kube: Kube, namespace: str | None, *, everywhere: bool
) -> tuple[str | None, list[Pod]]:
    """Whoever names no namespace, and may not see them all, gets that of their context."""
    if everywhere or not namespace:
        try:
            return None, await kube.list_cached(paths.PODS, Pod, _BOUND)
        except KubeError as error:
            if everywhere or error.status != 403:
                raise
    namespace = namespace or kube.namespace
    try:
        path = paths.pods(urllib.parse.quote(namespace, safe=""))
        return namespace, await kube.list_cached(path, Pod, _BOUND)
    except KubeError as error:
        if error.status != 403:
            raise
        raise SetupError(f"{error}. Choose a namespace of yours with -n.") from None


async def _reports(kube: Kube) -> list[VGPUActivity]:
    try:
        return await kube.list_cached(paths.VGPUACTIVITIES, VGPUActivity)
    except KubeError as error:
        if error.status == 403:
            raise SetupError(f"{error}. Ask for the ClusterRole vgpu-viewer.") from None
        await preflight.check(kube, paths.VGPUACTIVITIES)
        raise
