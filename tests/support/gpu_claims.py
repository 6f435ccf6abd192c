"""Allocates claims for our GPUs as the operator would, for tests that run without it."""

import msgspec

from tests.support import dra
from vgpu_api import claims
from vgpu_api.client import paths
from vgpu_api.slices import Slice

PATH = f"{paths.DRA}/namespaces/default/resourceclaims"


def using(pod, name, **requests):
    """Has each container use the claim: all of it, or the request given under its own name."""
    pod["spec"].setdefault("resourceClaims", []).append({"name": name, "resourceClaimName": name})
    for container in pod["spec"]["containers"]:
        used = {"name": name, "request": requests.get(container["name"], "")}
        container["resources"].setdefault("claims", []).append(used)
    return pod


async def allocate(cluster, name, node, *, source="FromClass", **requests):
    """A slice is (UUID, MiB) or (UUID, MiB, cores), and is a whole GPU at 100 cores."""
    if made := await cluster.get(f"{PATH}/{name}"):
        freed = {"status": {"allocation": None, "reservedFor": None}}
        await cluster.kube.patch(f"{PATH}/{name}/status", freed)
    else:
        made = await cluster.create(PATH, dra.claim(name, dra.devices(*map(dra.gpus, requests))))
    held = {request: tuple(Slice(*each) for each in own) for request, own in requests.items()}
    whole = frozenset(request for request, own in held.items() if own[0].cores == 100)
    record = claims.Assignment(uid=made["metadata"]["uid"], requests=held, whole=whole, queue="q")
    config = msgspec.structs.replace(record.as_config(), source=source)
    devices = msgspec.to_builtins({"results": record.results(node), "config": [config]})
    await cluster.kube.patch(
        f"{PATH}/{name}/status", {"status": {"allocation": {"devices": devices}}}
    )


async def reserve(cluster, name, pod):
    metadata = pod["metadata"]
    consumer = {"resource": "pods", "name": metadata["name"], "uid": metadata["uid"]}
    patch = {"status": {"reservedFor": [consumer]}}
    await cluster.kube.patch(f"{PATH}/{name}/status", patch, "strategic-merge")
