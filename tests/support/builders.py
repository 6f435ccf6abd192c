"""Kubernetes manifests with everything irrelevant left out."""

import uuid

MIB = 2**20


def container(name="main", *, cpu=None, ram=None, sidecar=False, **limits):
    """Other keywords are vgpu.io limits. An int `memory` is in MiB, and `gpu` defaults to 1."""
    if isinstance(limits.get("memory"), int):
        limits["memory"] = f"{limits['memory']}Mi"
    if limits:
        limits.setdefault("gpu", 1)
    wanted = {f"vgpu.io/{k.replace('_', '-')}": str(v) for k, v in limits.items() if v is not None}
    wanted |= {key: str(value) for key, value in (("cpu", cpu), ("memory", ram)) if value}
    body = {"name": name, "image": "app", "resources": {"limits": wanted}}
    return body | ({"restartPolicy": "Always"} if sidecar else {})


def pod(name, *containers, init=(), labels=None, annotations=None, spec=None, **limits):
    """Without containers, it has one, to which the other keywords go."""
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": name,
            "namespace": "default",
            "labels": labels or {},
            "annotations": annotations or {},
        },
        "spec": {
            "schedulerName": "vgpu",
            "containers": list(containers) or [container(**limits)],
            "initContainers": list(init),
            **(spec or {}),
        },
    }


def gpus(node, *sizes_mib, model="NVIDIA A100-SXM4-80GB", **fields):
    return [
        {
            "uuid": f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, f'{node}/{index}')}",
            "index": index,
            "model": model,
            "memoryMiB": size,
            "healthy": True,
            **fields,
        }
        for index, size in enumerate(sizes_mib)
    ]


def node(name, cards=(), *, labels=None, spec=None, allocatable=None):
    """With the totals that the kubelet and the agent would publish for these GPUs."""
    amounts = {"cpu": "64", "memory": "512Gi", "pods": "250"}
    if cards:
        amounts |= {
            "vgpu.io/gpu": str(sum(card.get("slots", 20) for card in cards)),
            "vgpu.io/memory": f"{sum(card['memoryMiB'] for card in cards)}Mi",
            "vgpu.io/memory-percent": str(100 * len(cards)),
            "vgpu.io/cores": str(100 * len(cards)),
        }
    amounts = {k: v for k, v in (amounts | (allocatable or {})).items() if v is not None}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name, **(labels or {})}},
        "spec": spec or {},
        "status": {"capacity": amounts, "allocatable": amounts},
    }


def vgpunode(name, cards, **status):
    return {
        "apiVersion": "vgpu.io/v1alpha1",
        "kind": "VGPUNode",
        "metadata": {"name": name},
        "status": {"enforcement": "watchdog", "gpus": list(cards), **status},
    }


def pod_group_crd(group, version):
    """It takes any field. Volcano's gives a group without a queue the queue `default`."""
    anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    queue = {"queue": {"type": "string", "default": "default"}} if "volcano" in group else {}
    schema = anything | {"properties": {"spec": anything | {"properties": queue}}}
    served = {"name": version, "served": True, "storage": True, "subresources": {"status": {}}}
    spec = {
        "group": group,
        "scope": "Namespaced",
        "names": {"kind": "PodGroup", "plural": "podgroups"},
        "versions": [served | {"schema": {"openAPIV3Schema": schema}}],
    }
    return {"metadata": {"name": f"podgroups.{group}"}, "spec": spec}
