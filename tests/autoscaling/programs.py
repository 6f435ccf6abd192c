"""Runs a real autoscaler with its kwok provider, from the folder in VGPU_TEST_AUTOSCALERS."""

import json
import os
from pathlib import Path

import psutil
import pytest
import yaml

from tests.autoscaling import kinds
from vgpu_api import autoscaling, names
from vgpu_api.autoscaling import Autoscaler
from vgpu_api.client import paths
from vgpu_cli.local.processes import free_port
from vgpu_cli.node_template import formats

FOLDER = os.environ.get("VGPU_TEST_AUTOSCALERS", "")
CLOUDS_GPU_LABEL = "k8s.amazonaws.com/accelerator"
LABELS = {names.ENABLED: "true"}

needed = pytest.mark.skipif(not FOLDER, reason="VGPU_TEST_AUTOSCALERS names no folder")

_CONFIG_MAPS = "/api/v1/namespaces/default/configmaps"
_KARPENTER = "/apis/karpenter.sh/v1"
ZONE = "topology.kubernetes.io/zone"


def program_of(autoscaler):
    if not (path := Path(FOLDER, autoscaler)).exists():
        pytest.skip(f"{FOLDER} has no {autoscaler}")
    return path


class ClusterAutoscaler:
    """Only its waits are shortened. Each group is made from the tags that our command prints."""

    name = Autoscaler.CLUSTER_AUTOSCALER
    quiet_s = 6  # It has had several rounds by then.

    def __init__(self, cluster):
        self._cluster, self._processes = cluster, cluster.plane.processes

    async def start(self, groups):
        gpus = {"gpuLabelKey": CLOUDS_GPU_LABEL, "availableGPUTypes": {"any": {}}}
        config = {
            "apiVersion": "v1alpha1",
            "readNodesFrom": "configmap",
            "configmap": {"name": "kwok-provider-templates"},
            "nodegroups": {"fromNodeLabelKey": autoscaling.TEMPLATE},
            "nodes": {"skipTaint": True, "gpuConfig": gpus},
        }
        templates = {"apiVersion": "v1", "kind": "List", "items": list(map(_node_of, groups))}
        for key, content in ("config", config), ("templates", templates):
            name = f"kwok-provider-{key}"
            body = {"metadata": {"name": name}, "data": {key: yaml.safe_dump(content)}}
            await self._cluster.create(_CONFIG_MAPS, body)
        kubeconfig = self._cluster.plane.kubeconfig
        command = [
            program_of(self.name),
            "--cloud-provider=kwok",
            f"--kubeconfig={kubeconfig}",
            f"--address=127.0.0.1:{free_port()}",
            "--namespace=default",
            "--leader-elect=false",
            "--scan-interval=1s",
            "--scale-down-unneeded-time=8s",
            "--scale-down-delay-after-add=0s",
            "--unremovable-node-recheck-timeout=1s",
        ]
        env = {"KUBECONFIG": str(kubeconfig), "POD_NAMESPACE": "default"}
        self._processes.start(self.name, command, env | {"KWOK_PROVIDER_MODE": "local"})
        await self._processes.until(self._is_running, self.name, timeout_s=120)

    async def stop(self):
        if self.name in self._processes.running:
            await self._processes.stop(self.name, kill=True)
        await self._cluster.kube.request("DELETE", _CONFIG_MAPS)

    async def status(self):
        found = await self._cluster.get(f"{_CONFIG_MAPS}/cluster-autoscaler-status")
        return yaml.safe_load(found["data"]["status"]) if found else {}

    async def _is_running(self):
        return (await self.status()).get("autoscalerStatus") == "Running"


def _node_of(kind):
    """Only the T4s register with the startup taint. The operator has to give it to the others."""
    parts = {"label": dict(kind.labels), "resources": {}}
    for tag, value in yaml.safe_load(formats.aws(kind.template, LABELS)).items():
        part, _, key = tag.removeprefix("k8s.io/cluster-autoscaler/node-template/").partition("/")
        parts[part][key] = value
    amounts = {"cpu": str(kind.cpu), "memory": f"{4 * kind.cpu}Gi", "pods": "110"}
    taint = {"key": autoscaling.STARTING.key, "effect": autoscaling.STARTING.effect}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": kind.name, "labels": parts["label"], "annotations": {"a": "b"}},
        "spec": {"taints": [taint] if kind is kinds.T4 else []},
        "status": {
            "capacity": amounts | parts["resources"],
            "allocatable": amounts | parts["resources"],
            "conditions": [{"type": "Ready", "status": "False"}],
        },
    }


class Karpenter:
    """Each group is a NodePool of one instance type, set up as our command prints it."""

    name = Autoscaler.KARPENTER
    quiet_s = 12  # It looks at a waiting pod every ten seconds.

    def __init__(self, cluster):
        assert psutil.net_if_addrs().keys() == {"lo"}, (
            "Karpenter listens on every address; run these tests in a network namespace of their "
            "own, as docs/autoscalers.md shows"
        )
        self._cluster, self._plane = cluster, cluster.plane

    async def start(self, groups):
        plane, types = self._plane, self._cluster.folder / "instance-types.json"
        plane.kubectl("apply", "--server-side", "-f", str(Path(FOLDER, "karpenter-crds")))
        plane.kubectl("wait", "--for=condition=Established", "crd", "--all")
        node_class = {"apiVersion": "karpenter.kwok.sh/v1alpha1", "kind": "KWOKNodeClass"}
        manifests = [node_class | {"metadata": {"name": "kwok"}}]
        for kind in groups:
            manifests += _overlay_and_pool(kind)
        plane.kubectl("apply", "-f-", stdin=yaml.safe_dump_all(manifests))
        types.write_text(json.dumps(list(map(_instance_type_of, groups))))
        command = [
            program_of(self.name),
            f"--instance-types-file-path={types}",
            "--feature-gates=NodeOverlay=true",
            "--disable-leader-election",
            f"--metrics-port={free_port()}",
            f"--health-probe-port={free_port()}",
        ]
        plane.processes.start(self.name, command, {"KUBECONFIG": str(plane.kubeconfig)})
        await plane.processes.until(self._is_running, self.name, timeout_s=120)

    async def stop(self):
        kube = self._cluster.kube
        if self.name in self._plane.processes.running:
            await self._plane.processes.stop(self.name, kill=True)
        for path in paths.NODES, f"{_KARPENTER}/nodeclaims":
            for each in await kube.list(path, dict):
                patch = {"metadata": {"finalizers": None}}
                await kube.patch(f"{path}/{each['metadata']['name']}", patch)
        self._plane.kubectl("delete", "-f", str(Path(FOLDER, "karpenter-crds")))

    async def _is_running(self):
        pools = await self._cluster.kube.list(f"{_KARPENTER}/nodepools", dict)
        conditions = (pool.get("status", {}).get("conditions", ()) for pool in pools)
        return all(
            any((c["type"], c["status"]) == ("Ready", "True") for c in cs) for cs in conditions
        )


def _overlay_and_pool(kind):
    printed = formats.karpenter(kind.template, LABELS)
    comment = [line[2:] for line in printed.splitlines() if line.startswith("# ")]
    template = yaml.safe_load("\n".join(comment[1:]))
    template["spec"] |= {
        "nodeClassRef": {"group": "karpenter.kwok.sh", "kind": "KWOKNodeClass", "name": "kwok"},
        "requirements": [_equal("node.kubernetes.io/instance-type", kind.name)],
    }
    pool = {
        "apiVersion": "karpenter.sh/v1",
        "kind": "NodePool",
        "metadata": {"name": kind.name},
        "spec": {"template": template, "disruption": {"consolidateAfter": "5s"}},
    }
    return [yaml.safe_load(printed), pool]


def _instance_type_of(kind):
    where = [_equal("karpenter.sh/capacity-type", "on-demand"), _equal(ZONE, "a")]
    return {
        "name": kind.name,
        "offerings": [{"Price": kind.cpu, "Available": True, "Requirements": where}],
        "architecture": "amd64",
        "operatingSystems": ["linux"],
        "resources": {"cpu": str(kind.cpu), "memory": f"{4 * kind.cpu}Gi"},
    }


def _equal(key, value):
    return {"key": key, "operator": "In", "values": [value]}
