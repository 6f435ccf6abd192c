"""Checks of the cluster as a whole: versions, the webhook and the leader."""

import asyncio
import importlib.metadata
import importlib.resources
import re
from collections.abc import AsyncIterator

import msgspec
import yaml

from vgpu_api import names
from vgpu_api.client import paths
from vgpu_api.client.failures import KubeError
from vgpu_api.client.kube import Kube
from vgpu_api.k8s import pods
from vgpu_api.k8s.objects import Body
from vgpu_cli.doctor import installed
from vgpu_cli.doctor.findings import OPERATOR_LOG, REINSTALL, Finding, error, ok, warning

_OLDEST_KUBERNETES = 30
_POLICIES = ("vgpu-pods", "vgpu-bindings", "vgpu-agents", "vgpu-claims", "vgpu-quota-order")
_LEASES = "/apis/coordination.k8s.io/v1/leases"
_RENEWAL_WITHIN_S = 6
_LOOKS_PER_S = 20


class _Container(msgspec.Struct):
    """A container, of which only the image is read."""

    image: str


class _Spec(msgspec.Struct):
    """A pod's `spec`."""

    containers: list[_Container]


class _Pod(msgspec.Struct):
    """Each GPU node has one, so little is kept of it."""

    spec: _Spec


async def versions(kube: Kube) -> AsyncIterator[Finding]:
    server = (await kube.get("/version", Body))["gitVersion"]
    if int(re.findall(r"\d+", server)[1]) < _OLDEST_KUBERNETES:
        yield error(f"Kubernetes {server} is too old.", f"Upgrade to 1.{_OLDEST_KUBERNETES}.")
    else:
        yield ok(f"Kubernetes {server}, vgpu {importlib.metadata.version('vgpu-operator')}")
    for file in sorted(importlib.resources.files("vgpu_crds").iterdir(), key=str):
        ours = yaml.load(file.read_bytes(), yaml.CSafeLoader)
        name = ours["metadata"]["name"]
        applied = await kube.find(f"{paths.CRDS}/{name}", Body)
        served = applied["spec"]["versions"] if applied else []
        if missing := _fields(ours["spec"]["versions"]) - _fields(served):
            state = f"lacks the field {min(missing)}" if applied else "is missing"
            yield error(f"The CRD {name} {state}.", "Run: kubectl apply -f crds/")
    running = await kube.list_cached(paths.PODS, _Pod, installed.selecting("operator", "agent"))
    if len(images := {pod.spec.containers[0].image for pod in running}) > 1:
        yield warning(
            f"The operator and the agents run different images: {', '.join(sorted(images))}.",
            "Let the upgrade finish: kubectl rollout status -n vgpu-system ds/vgpu-agent",
        )


def _fields(value: object, path: str = "") -> set[str]:
    """Returns the paths of all the properties in a schema."""
    if isinstance(value, list):
        return set().union(*(_fields(each, path) for each in value))
    if not isinstance(value, dict):
        return set()
    found = _fields([each for key, each in value.items() if key != "properties"], path)
    for name, schema in value.get("properties", {}).items():
        found |= {f"{path}.{name}"} | _fields(schema, f"{path}.{name}")
    return found


async def webhook(kube: Kube, namespace: str) -> AsyncIterator[Finding]:
    if await kube.find(f"{paths.WEBHOOKS}/{names.WEBHOOK}", Body):
        yield await _try_a_pod(kube, namespace)
    else:
        yield warning(
            "There is no webhook, so pods need schedulerName: vgpu and none is translated.",
            REINSTALL,
        )
    bindings = f"{paths.ADMISSION}/validatingadmissionpolicybindings"
    if missing := [name for name in _POLICIES if not await kube.find(f"{bindings}/{name}", Body)]:
        yield warning(f"Nothing guards slices: no policy {', '.join(missing)}.", REINSTALL)


async def _try_a_pod(kube: Kube, namespace: str) -> Finding:
    restricted = {
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "runAsNonRoot": True,
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    limits = {names.MEMORY: "1Gi", "cpu": "1m", "memory": "16Mi"}
    container = {"name": "trial", "image": "none", "resources": {"limits": limits}}
    trial = {
        "metadata": {"generateName": "vgpu-doctor-"},
        "spec": {"containers": [container | {"securityContext": restricted}]},
    }
    try:
        reply = await kube.request("POST", paths.pods(namespace), trial, params={"dryRun": "All"})
    except KubeError as refusal:
        if "failed calling webhook" in str(refusal):
            fix = (
                "See that an operator is ready, and that the API server can reach it on the port "
                f"operator.webhookPort (10250 by default): {OPERATOR_LOG}"
            )
            return error(f"Slice pods are refused: {refusal}", fix)
        return warning(f"Could not try a pod: {refusal}", "Choose another namespace with -n.")
    if msgspec.json.decode(reply, type=pods.Pod).spec.scheduler_name != names.SCHEDULER:
        fix = f"Outside vgpu's own namespace (choose with -n), this is a fault. {REINSTALL}"
        return error(f"The webhook is not called for pods in {namespace}.", fix)
    return ok("A slice pod is admitted (dry run).")


async def leader(kube: Kube) -> AsyncIterator[Finding]:
    """Finds the leader by watching its Lease change, because its clock may differ from ours."""

    async def holders() -> dict[str, Body]:
        named = {"fieldSelector": f"metadata.name={names.LEASE}"}
        leases = await kube.list_cached(_LEASES, Body, named)
        return {each["metadata"]["namespace"]: each.get("spec", {}) for each in leases}

    before = await holders()
    renewed: dict[str, Body] = {}
    for _ in range(_LOOKS_PER_S * _RENEWAL_WITHIN_S):
        if len(renewed) == len(before):
            break
        await asyncio.sleep(1 / _LOOKS_PER_S)
        renewed = {ns: spec for ns, spec in (await holders()).items() if spec != before.get(ns)}
    leaders = {ns: who for ns, spec in renewed.items() if (who := spec.get("holderIdentity"))}
    if not leaders:
        yield error("No operator leads, so no pod is bound.", f"Read its log: {OPERATOR_LOG}")
    elif len(leaders) > 1:
        yield error(
            f"Operators lead in {' and '.join(sorted(leaders))}, and can overbook GPUs.",
            "Stop all but those of one namespace.",
        )
    else:
        yield ok(f"{leaders.popitem()[1]} leads.")
