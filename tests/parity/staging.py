"""Puts a scenario on the API server, and takes it off again."""

import contextlib
import json
import re

from tests.parity.scenario import NAMESPACES
from tests.support.cluster import in_parallel
from vgpu_api.client import paths

_CORE = "/api/v1"
# In order of creation: an object comes after those whose UID it holds or that admission reads.
_WAVES = (
    {
        "nodes": _CORE,
        "runtimeclasses": "/apis/node.k8s.io/v1",
        "storageclasses": paths.STORAGE,
        "csidrivers": paths.STORAGE,
        "csinodes": paths.STORAGE,
        "csistoragecapacities": paths.STORAGE,
        "volumeattachments": paths.STORAGE,
        "deviceclasses": paths.DRA,
        "resourceslices": paths.DRA,
    },
    {"pods": _CORE},
    {"persistentvolumeclaims": _CORE, "resourceclaims": paths.DRA},
    {"persistentvolumes": _CORE},
)
_GROUP_OF = {plural: group for wave in _WAVES for plural, group in wave.items()}


async def create_namespaces(kube):
    for name, labels in NAMESPACES.items():
        body = {"apiVersion": "v1", "kind": "Namespace"}
        body["metadata"] = {"name": name, "labels": labels}
        await kube.apply(f"{paths.NAMESPACES}/{name}", body, "parity")


@contextlib.asynccontextmanager
async def staged(kube, scenario):
    uids = {}
    try:
        for wave in _WAVES:
            items = (item for item in scenario.items if item.plural in wave)
            await in_parallel(_create(kube, item, uids) for item in items)
        yield
    finally:
        await _clear(kube, scenario, uids)


def collection_of(item):
    scope = f"/namespaces/{item.namespace}" if item.namespace else ""
    return f"{_GROUP_OF[item.plural]}{scope}/{item.plural}"


def path_of(item):
    return f"{collection_of(item)}/{item.name}"


async def _create(kube, item, uids):
    body = json.loads(re.sub(r'uid-of:[^"]+', lambda match: uids[match[0]], json.dumps(item.body)))
    if item.deleting:
        body["metadata"]["finalizers"] = ["parity.test/hold"]
    created = json.loads(await kube.post(collection_of(item), body))
    uids[item.uid] = created["metadata"]["uid"]
    if item.status:
        await kube.patch(f"{path_of(item)}/status", {"status": item.status})
    if item.deleting:
        await kube.request("DELETE", path_of(item))


async def _clear(kube, scenario, uids):
    held = (item for item in scenario.items if item.deleting and item.uid in uids)
    await in_parallel(kube.patch(path_of(i), {"metadata": {"finalizers": None}}) for i in held)
    await in_parallel(
        kube.request("DELETE", path, {"gracePeriodSeconds": 0}, timeout_s=120)
        for path in set(map(collection_of, scenario.items))
    )
