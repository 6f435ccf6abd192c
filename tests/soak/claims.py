"""The auditor's view of ResourceClaims, and the objects that the jobs' claims need."""

import collections

from tests.soak.records import NICS, slices_in
from tests.support import dra
from vgpu_api.client import paths

SIZES_MIB = 2048, 6000
"""Each has a template of its name, and another with a network card."""


def spec_of(mib, *, nic):
    requests = [dra.gpus()] * bool(mib) + [dra.nics()] * nic
    return dra.devices(*requests, **({"memory": f"{mib}Mi"} if mib else {}))


def template_of(mib, *, nic):
    return f"gpu-{mib}" + "-nic" * nic


async def prepare(kube, namespaces, nodes):
    await kube.post(paths.DEVICE_CLASSES, dra.device_class())
    for node in nodes:
        nics = (dra.nic(f"nic-{n}") for n in range(NICS))
        await kube.post(paths.RESOURCE_SLICES, dra.resource_slice(node, *nics))
    kinds = [(0, True), *((mib, nic) for mib in SIZES_MIB for nic in (False, True))]
    for namespace in namespaces:
        for mib, nic in kinds:
            template = dra.template(template_of(mib, nic=nic), spec_of(mib, nic=nic))
            template["metadata"]["namespace"] = namespace
            await kube.post(f"{paths.DRA}/namespaces/{namespace}/resourceclaimtemplates", template)


class Claims:
    """Follows the allocated claims. Their watch is not in step with that of the pods."""

    def __init__(self, auditor):
        self.allocated = {}
        self._auditor = auditor

    def see(self, kind, body):
        uid = body["metadata"]["uid"]
        before = self.allocated.pop(uid, None)
        if kind != "DELETED" and body.get("status", {}).get("allocation"):
            self.allocated[uid] = body
            self._auditor.features["allocations of a claim"] += before is None

    def loose_ends(self):
        reserved = set()
        for claim in self.allocated.values():
            name, consumers = claim["metadata"]["name"], claim["status"].get("reservedFor", ())
            pods = [self._auditor.pods.get(each["uid"]) for each in consumers]
            if not (pods and all(pod and pod.holds for pod in pods)):
                yield f"stuck: claim {name} is allocated for a pod that is gone, or is not bound"
                continue
            reserved.update(pod.uid for pod in pods)
            if {pool for pool, _ in dra.devices_in(claim)} != {pod.node for pod in pods}:
                yield f"wrong slice: claim {name} has its devices on another node than its pods"
            first = (self._auditor.as_bound[pod.uid].slices for pod in pods)  # Before any resize.
            if (held := _slices_of(claim)) and any(each["main"] != held for each in first):
                yield f"wrong slice: a pod of claim {name} repeats other slices than {held}"
        for pod in self._auditor.pods.values():
            if pod.holds and pod.claim and pod.uid not in reserved:
                yield f"wrong slice: {pod.name} is bound, and no claim is reserved for it"
        nics = (d for c in self.allocated.values() for d in dra.devices_in(c) if "nic" in d[1])
        for (node, nic), count in collections.Counter(nics).items():
            if count > 1:
                yield f"overbooked: {count} claims have {nic} of {node}"


def _slices_of(claim):
    for entry in claim["status"]["allocation"]["devices"].get("config", ()):
        if (record := entry["opaque"]["parameters"])["kind"] == "Assignment":
            return slices_in({"containers": record["requests"]})["gpu"]
    return None
