"""Manifests of Dynamic Resource Allocation, with a stand-in network driver."""

import os

import pytest

from vgpu_api import claims
from vgpu_api.k8s.resource_claims import PCIE_ROOT

DRIVER = "net.example.com"
API = {"apiVersion": "resource.k8s.io/v1"}
OWN = f"device.attributes['{DRIVER}']"

IS_SERVED = os.environ.get("VGPU_KUBERNETES_VERSION", "1.34") >= "1.34"
needs_dra = pytest.mark.skipif(not IS_SERVED, reason="this Kubernetes lacks resource.k8s.io/v1")


def nic(name, root=None, **attributes):
    kinds = {bool: "bool", int: "int", str: "string"}
    attributes |= {PCIE_ROOT: root} if root else {}
    return {"name": name, "attributes": {k: {kinds[type(v)]: v} for k, v in attributes.items()}}


def resource_slice(node, *devices, name=None, generation=1, slices=1, **spec):
    pool = {"name": node, "generation": generation, "resourceSliceCount": slices}
    spec = {"driver": DRIVER, "nodeName": node, "pool": pool, "devices": list(devices)} | spec
    return API | {"kind": "ResourceSlice", "metadata": {"name": name or node}, "spec": spec}


def device_class(name="nic", *selectors, **spec):
    spec |= {"selectors": _selectors([f"device.driver == '{DRIVER}'", *selectors])}
    return API | {"kind": "DeviceClass", "metadata": {"name": name}, "spec": spec}


def nics(name="nic", *selectors, of="nic", **fields):
    """A request."""
    exactly = {"deviceClassName": of, "selectors": _selectors(selectors), **fields}
    return {"name": name, "exactly": exactly}


def gpus(name="gpu", **fields):
    """A request."""
    return nics(name, of=claims.DEVICE_CLASS, **fields)


def devices(*requests, match=None, **amounts):
    """A claim's spec. The amounts are for all its GPUs."""
    opaque = {"driver": claims.DRIVER, "parameters": claims.parameters_for(amounts)}
    config = {"config": [{"opaque": opaque}]} if amounts else {}
    constraints = {"constraints": [{"matchAttribute": match}]} if match else {}
    return {"devices": {"requests": list(requests), **config, **constraints}}


def claim(name, spec):
    metadata = {"name": name, "namespace": "default"}
    return API | {"kind": "ResourceClaim", "metadata": metadata, "spec": spec}


def template(name, spec):
    return claim(name, {"spec": spec}) | {"kind": "ResourceClaimTemplate"}


def naming(pod, *names, source="resourceClaimName"):
    """Has the pod's first container use these claims, or with `source` these templates."""
    pod["spec"].setdefault("resourceClaims", []).extend({"name": n, source: n} for n in names)
    resources = pod["spec"]["containers"][0].setdefault("resources", {})
    resources.setdefault("claims", []).extend({"name": name} for name in names)
    return pod


def allocation(node, *names, request="nic"):
    """As kube-scheduler writes it."""
    results = [{"request": request, "driver": DRIVER, "pool": node, "device": n} for n in names]
    here = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    return {"devices": {"results": results}, "nodeSelector": {"nodeSelectorTerms": [here]}}


def consumer(name, uid=None):
    return {"resource": "pods", "name": name, "uid": uid or name}


def devices_in(claim):
    """Empty while it is not allocated."""
    allocated = claim.get("status", {}).get("allocation") or {}
    return [(e["pool"], e["device"]) for e in allocated.get("devices", {}).get("results", ())]


def _selectors(expressions):
    return [{"cel": {"expression": each}} for each in expressions]
