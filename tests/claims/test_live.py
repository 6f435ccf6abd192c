"""Claims on the real API server and controller manager, under the shipped roles and policies."""

import json
from pathlib import Path
from unittest import mock

import pytest
import yaml

from tests.manifests.test_policies import ROLES, kubeconfig_of, policies, refusal
from tests.support import builders, chart, dra
from tests.support.cluster import eventually
from tests.support.dra import devices, gpus, naming, nic, nics
from vgpu_api import names
from vgpu_api.client import paths
from vgpu_api.client.kube import Kube
from vgpu_api.client.kubeconfig import Target
from vgpu_api.k8s.pods import Pod
from vgpu_api.k8s.resource_claims import FINALIZER
from vgpu_operator.writing import claim_patches, takeover
from vgpu_operator.writing.writer import Writer

__all__ = ["policies"]

pytestmark = dra.needs_dra

CLAIMS = f"{paths.DRA}/namespaces/default/resourceclaims"
TEMPLATE = "resourceClaimTemplateName"


def apply(cluster, *manifests, flags=()):
    return cluster.plane.kubectl("apply", "-f-", *flags, stdin="".join(map(json.dumps, manifests)))


async def allocated(cluster):
    claims = await cluster.kube.list(CLAIMS, dict)
    return sorted(device for claim in claims for _, device in dra.devices_in(claim))


async def until_allocated(cluster, *wanted):
    async def check():
        return await allocated(cluster) == sorted(wanted)

    await eventually(check)


def has_loaded_cel(operator):
    return "cel_expr_python" in Path(f"/proc/{operator.process.pid}/maps").read_text()


@pytest.fixture(autouse=True)
async def leaves_no_roles(cluster, policies):
    yield
    cluster.processes.kill_all()
    roles = chart.plain_objects(*set(ROLES) - {"Namespace"})
    cluster.plane.kubectl("delete", "-f-", stdin=yaml.dump_all(roles))
    await cluster.delete(f"/apis/coordination.k8s.io/v1/namespaces/{chart.NAMESPACE}/leases")


async def test_claims_are_allocated_shared_explained_and_freed(cluster, controller_manager):
    [uuid] = await cluster.add_node("n", 1000, status={"claims": True})
    apply(
        cluster,
        dra.device_class(),
        dra.resource_slice("n", nic("a")),
        dra.template("nic", devices(nics())),
    )
    # Our client writes spaces into the parameters, and such a claim takes no patch.
    await cluster.create(CLAIMS, dra.claim("gpu", devices(gpus(), memory="600Mi")))
    as_operator = kubeconfig_of(cluster, "vgpu-operator")
    operator = await cluster.start_operator(kubeconfig=as_operator)
    await cluster.submit(builders.pod("limit", memory=300))
    await cluster.bound("limit")
    assert not has_loaded_cel(operator)

    await cluster.submit(naming(naming(builders.pod("first"), "gpu"), "nic", source=TEMPLATE))
    await cluster.submit(naming(builders.pod("second"), "gpu"))
    await cluster.bound("first")
    await cluster.bound("second")
    assert await allocated(cluster) == ["a", uuid.lower()]
    assert has_loaded_cel(operator)
    await cluster.vgpunode_when("n", lambda status: "900" in json.dumps(status.get("usage")))

    third = naming(builders.pod("third", memory=100), "nic", source=TEMPLATE)
    lacking = "without enough free devices for request nic of claim nic"
    assert lacking in (await cluster.vgpu("explain", "-f-", stdin=yaml.dump(third).encode()))[1]
    await cluster.submit(third)
    await cluster.waiting("third", lacking)
    await cluster.submit(naming(builders.pod("orphan"), "missing", source=TEMPLATE))
    await cluster.waiting("orphan", "yet to be made from its template")

    # Only the operator lets a pod in on its GPUs, and nobody frees them under one.
    account = "resource-claim-controller"  # Kubernetes gives it the right to write claims.
    identity = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": account}}
    apply(cluster, identity, flags=["--namespace=kube-system"])
    manager = kubeconfig_of(cluster, account, namespace="kube-system")
    async with Kube.connect(Target(str(manager))) as other:
        joining = other.patch(
            f"{CLAIMS}/gpu/status", {"status": {"reservedFor": [dra.consumer("x")]}}
        )
        assert "only the operator hands out" in await refusal(joining)
        freeing = claim_patches.send(other, f"{CLAIMS}/gpu", {"metadata": {"finalizers": []}})
        assert "still has its GPUs" in await refusal(freeing)

    await cluster.delete_pod("first")
    await cluster.bound("third")
    await cluster.set_phase("second", "Succeeded")
    await until_allocated(cluster, "a")
    await cluster.delete_pod("third")
    await until_allocated(cluster)

    # What a past leader reserved for a pod that it never bound is freed, and allocated anew.
    held = dra.claim("c", devices(nics()))
    config = {"opaque": {"driver": dra.DRIVER, "parameters": {"a": "<b>"}}}
    held["spec"]["devices"]["config"] = [config]
    held["metadata"] |= {"finalizers": [FINALIZER], "annotations": {"theirs": "yes"}}
    await cluster.create(CLAIMS, held)
    gated = builders.pod("left", spec={"schedulingGates": [{"name": "a.b/c"}]})
    [left] = await cluster.submit(naming(gated, "c"))
    async with Kube.connect(Target(str(as_operator))) as kube:
        writer = Writer(kube, mock.AsyncMock())
        await takeover.void(writer, None, lambda: kube.list(paths.PODS, Pod))
    touched = (await cluster.get(f"{CLAIMS}/c"))["metadata"]
    assert touched["annotations"].keys() == {"theirs", names.TAKEOVER}
    consumer = dra.consumer("left", left["metadata"]["uid"])
    status = {"allocation": dra.allocation("gone", "z"), "reservedFor": [consumer]}
    await cluster.kube.patch(f"{CLAIMS}/c/status", {"status": status})
    await cluster.kube.patch(paths.pod("default", "left"), {"spec": {"schedulingGates": None}})
    await cluster.bound("left")
    assert await allocated(cluster) == ["a"]

    # A pod can join a claim whose allocation has such parameters, as kube-scheduler copies them.
    theirs = await cluster.create(CLAIMS, held | {"metadata": {"name": "theirs"}})
    status = {
        "allocation": dra.allocation("n", "b"),
        "reservedFor": [dra.consumer("x") | {"resource": "things"}],
    }
    status["allocation"]["devices"]["config"] = [config | {"source": "FromClaim"}]
    await cluster.kube.request("PUT", f"{CLAIMS}/theirs/status", theirs | {"status": status})
    await cluster.submit(naming(builders.pod("joiner"), "theirs"))
    await cluster.bound("joiner")
    joined = (await cluster.get(f"{CLAIMS}/theirs"))["status"]["reservedFor"]
    assert [each["name"] for each in joined] == ["x", "joiner"]


async def test_a_claim_is_freed_whose_pod_the_controller_manager_has_missed(
    cluster, controller_manager
):
    """It ignores a pod that names no claim, as it does one that its watch never reported."""
    [missed] = await cluster.submit(builders.pod("missed", spec={"nodeName": "n"}))
    claim = dra.claim("nic", devices(nics()))
    claim["metadata"]["finalizers"] = [FINALIZER]
    await cluster.create(CLAIMS, claim)
    status = {"allocation": dra.allocation("n", "a")}
    consumers = [dra.consumer("missed", missed["metadata"]["uid"]), dra.consumer("gone")]
    await cluster.kube.patch(
        f"{CLAIMS}/nic/status", {"status": status | {"reservedFor": consumers}}
    )

    async def has_looked():
        return (await cluster.kube.get(f"{CLAIMS}/nic", dict))["status"]["reservedFor"][1:] == []

    await eventually(has_looked)
    await cluster.delete_pod("missed")
    await cluster.start_operator()
    await until_allocated(cluster)
