"""Runs the probe's pod on one node, and always deletes it."""

import asyncio
import contextlib
import logging

import msgspec

from vgpu_api import slices
from vgpu_api.client import paths
from vgpu_api.client.failures import Failure, KubeError
from vgpu_api.client.kube import Kube
from vgpu_api.k8s import pods
from vgpu_api.k8s.objects import Body
from vgpu_api.vgpunodes import Enforcement, VGPUNode
from vgpu_cli.doctor import installed, nodes
from vgpu_cli.doctor.findings import Finding, error
from vgpu_cli.doctor.installed import Workload
from vgpu_cli.doctor.probe import manifest, obstacles, verdicts
from vgpu_cli.doctor.probe.sighting import Sighting
from vgpu_cli.doctor.probe.trial import Reach

log = logging.getLogger(__name__)

_POLL_S = 0.5


async def run(
    kube: Kube, vgpunode: VGPUNode, agents: Workload, operator: Workload, timeout_s: int
) -> list[Finding]:
    if not (metrics_url := await _metrics_url(kube, vgpunode.key, agents)):
        fix = f"See why: kubectl describe -n {agents.namespace} ds/vgpu-agent"
        return [error("No agent runs on the node.", fix)]
    reach = _reach(vgpunode)
    body = manifest.pod(vgpunode.key, agents, operator, reach, metrics_url, timeout_s)
    path = paths.pod(agents.namespace, body["metadata"]["name"])
    creation = asyncio.create_task(kube.post(paths.pods(agents.namespace), body))
    try:
        try:
            created = msgspec.json.decode(await asyncio.shield(creation))
        except KubeError as refusal:
            return [obstacles.of_refusal(refusal)]
        pod = await _follow(kube, path, created, timeout_s)
    finally:
        await _delete(kube, path, creation)
    if pod is None:
        return [error("The pod was deleted, or made way for another.", "Try again.")]
    if seen := _report_of(pod):
        held = slices.of_pod(msgspec.convert(pod, pods.Pod))
        assigned = [each.gpu for container in held.values() for each in container]
        return list(verdicts.of_sighting(seen, assigned, reach))
    return [obstacles.of_pod(pod, await _last_warning(kube, pod), timeout_s)]


def _reach(vgpunode: VGPUNode) -> Reach:
    if vgpunode.status.simulated:
        return Reach.VARIABLES
    # A node that lacks its cap takes the pod only once it has one.
    by_choice = vgpunode.status.enforcement == Enforcement.WATCHDOG
    return Reach.BELOW if by_choice and not nodes.lacks_its_cap(vgpunode) else Reach.ABOVE


async def _metrics_url(kube: Kube, node: str, agents: Workload) -> str:
    there = installed.selecting("agent") | {
        "fieldSelector": f"spec.nodeName={node},status.phase=Running"
    }
    for pod in await kube.list(paths.pods(agents.namespace), Body, there):
        if address := pod["status"].get("podIP"):
            host = f"[{address}]" if ":" in address else address
            return f"http://{host}:{agents.http_port}/metrics"
    return ""


async def _follow(kube: Kube, path: str, pod: Body | None, timeout_s: int) -> Body | None:
    """Returns the pod as it was last seen, or None where it has gone."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            while pod and not obstacles.is_over(pod):
                await asyncio.sleep(_POLL_S)
                try:
                    pod = await kube.find(path, Body)
                except KubeError as failure:
                    if not failure.retryable:
                        raise
    return None if pod is None or "deletionTimestamp" in pod["metadata"] else pod


async def _delete(kube: Kube, path: str, creation: asyncio.Task[bytes]) -> None:
    """Deletes the pod, even if the caller is cancelled meanwhile."""

    async def delete() -> None:
        try:
            await creation  # Otherwise the deletion could overtake it.
        except KubeError as failure:
            if not failure.may_have_landed:
                return
        try:
            await kube.request("DELETE", path)
        except KubeError as failure:
            if failure.failure is not Failure.NOT_FOUND:
                log.warning(
                    "cannot delete the pod (%s); run: kubectl delete --raw %s", failure, path
                )

    deletion = asyncio.create_task(delete())
    try:
        await asyncio.shield(deletion)
    finally:
        await deletion


def _report_of(pod: Body) -> Sighting | None:
    try:
        message = obstacles.state_of(pod, "terminated").get("message", "")
        return msgspec.json.decode(message, type=Sighting)
    except msgspec.DecodeError:
        return None


async def _last_warning(kube: Kube, pod: Body) -> str:
    """Returns the pod's latest warning, because only an event says why a pod has no sandbox."""
    about = {"fieldSelector": f"involvedObject.uid={pod['metadata']['uid']},type=Warning"}
    events = await kube.list(paths.events(pod["metadata"]["namespace"]), Body, about)
    ignored = "FailedScheduling", "DeadlineExceeded"
    told = [each for each in events if each.get("reason") not in ignored]
    if not told:
        return ""
    latest = max(told, key=lambda each: each.get("lastTimestamp") or "")
    return str(latest["message"])
