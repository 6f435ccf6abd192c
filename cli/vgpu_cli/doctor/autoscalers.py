"""Checks that a node autoscaler can make sense of adopted pods."""

from collections.abc import AsyncIterator

from vgpu_api import names
from vgpu_api.client import paths
from vgpu_api.client.kube import Kube
from vgpu_api.k8s.objects import Body, Object
from vgpu_cli.doctor import installed
from vgpu_cli.doctor.findings import Finding, ok, warning
from vgpu_operator.parsing.dialects import options

_VALUE = "dialects.removeForeignResources"


async def check(kube: Kube) -> AsyncIterator[Finding]:
    if not (await _adopts(kube) and (autoscaler := await _autoscaler(kube))):
        return
    if await _removes_foreign_resources(kube):
        yield ok(f"Adopted pods lose their old resources, so {autoscaler} can add nodes for them.")
    else:
        yield warning(
            f"{autoscaler} adds none of our nodes for an adopted pod, which keeps resources such "
            "as nvidia.com/gpu that those nodes lack.",
            f"If it scales the GPU nodes, set {_VALUE}=true. A LimitRange then no longer sees "
            "those resources: see docs/autoscalers.md.",
        )


async def _adopts(kube: Kube) -> bool:
    configuration = await kube.find(f"{paths.WEBHOOKS}/{names.WEBHOOK}", Body) or {}
    return any(each["name"] == "adopt.vgpu.io" for each in configuration.get("webhooks", ()))


async def _autoscaler(kube: Kube) -> str:
    """A cloud can run either out of sight, so this looks for their objects and not their pods."""
    if await kube.find(f"{paths.CRDS}/nodepools.karpenter.sh", Object):
        return "Karpenter"
    named = {"fieldSelector": "metadata.name=cluster-autoscaler-status"}
    return "Cluster Autoscaler" if await kube.list("/api/v1/configmaps", Object, named) else ""


async def _removes_foreign_resources(kube: Kube) -> bool:
    agents = await installed.agents(kube)
    operator = agents and await installed.operator(kube, agents.namespace)
    given = operator.flag("--dialects") if operator else []
    return bool(given) and options.parse(given[-1]).remove_foreign_resources
