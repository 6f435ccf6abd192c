"""Reads a cluster once, into the planner that the operator uses."""

import urllib.parse
from typing import NamedTuple

from vgpu_api import paths, preflight
from vgpu_api.errors import InvalidError
from vgpu_api.kube import Kube
from vgpu_api.kubeconfig import Target
from vgpu_api.pods import Pod
from vgpu_operator.cluster.intake import Intake
from vgpu_operator.cluster.sources import Sources
from vgpu_operator.core.planner import Planner


class Snapshot(NamedTuple):
    intake: Intake
    namespace: str
    pod: Pod | None


async def take(
    target: Target, pod_name: str | None = None, namespace: str | None = None
) -> Snapshot:
    async with Kube.connect(target) as kube:
        await preflight.check(kube)
        namespace = namespace or kube.namespace
        pod = await _read_pod(kube, namespace, pod_name) if pod_name else None
        intake = Intake(Planner())
        await Sources(kube, intake).load()
    return Snapshot(intake, namespace, pod)


async def _read_pod(kube: Kube, namespace: str, name: str) -> Pod:
    """Takes pod/NAME as kubectl does, and NAMESPACE/NAME as our log writes it."""
    prefix, _, name = name.rpartition("/")
    if prefix not in ("", "po", "pod", "pods"):
        namespace = prefix
    path = paths.pod(*(urllib.parse.quote(part, safe="") for part in (namespace, name)))
    if not name or (pod := await kube.find(path, Pod)) is None:
        raise InvalidError(f"there is no pod {name} in namespace {namespace}; choose one with -n")
    return pod
