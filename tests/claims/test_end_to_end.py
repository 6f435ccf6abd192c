"""The webhook, the operator, the controller manager and an agent, on simulated GPUs."""

import pytest

from tests.claims.test_live import CLAIMS, TEMPLATE, apply, until_allocated
from tests.manifests.test_policies import refusal
from tests.support import builders, dra
from tests.support.dra import devices, gpus, naming, nic, nics
from tests.support.gpu_node import GpuNode
from tests.support.webhook import PLAIN, dry_run
from vgpu_api import names
from vgpu_api.k8s.resource_claims import PCIE_ROOT

pytestmark = dra.needs_dra


@pytest.fixture
async def node(cluster):
    node = GpuNode(cluster, claims=True)
    yield node
    await node.stop()


async def test_pods_run_with_what_their_claims_ask(
    cluster, controller_manager, start_webhook, node
):
    async def run(pod):
        await cluster.submit(pod)
        running = await node.outcome(pod["metadata"]["name"])
        assert running["status"]["phase"] == "Running"
        variables = node.devices.pods[running["metadata"]["uid"]].environments["main"]
        return variables[names.ENV_GPUS], variables[names.ENV_MEMORY_MIB]

    await node.start("T4", "T4", "T4", {"model": "A100-80GB", "mig": ["1g.10gb"]})
    status = await node.status_when(lambda status: status["claims"])
    _, _, third, instance = node.uuids
    await start_webhook()
    sized = gpus(capacity={"requests": {"memory": "12Gi"}})
    apply(
        cluster,
        dra.claim("shared", devices(gpus(), memory="4Gi")),
        dra.template("paired", devices(sized, nics(), match=PCIE_ROOT)),
        dra.template("small", devices(gpus(), memory="1Gi")),
        dra.device_class(),
        dra.resource_slice("n", nic("a", status["gpus"][2]["pcieRoot"])),
    )
    pinned = {"annotations": {names.GPUS: node.uuids[0]}, "spec": PLAIN}
    for name in "a", "b":
        assert await run(naming(builders.pod(name, **pinned), "shared")) == (node.uuids[0], "4096")
    assert await run(builders.pod("limit", memory=4096, **pinned)) == (node.uuids[0], "4096")
    paired = naming(builders.pod("paired", spec=PLAIN), "paired", source=TEMPLATE)
    assert await run(paired) == (third, "12288")
    isolated = builders.pod("isolated", annotations={names.MIG: "1g.10gb"}, spec=PLAIN)
    assert (await run(naming(isolated, "small", source=TEMPLATE)))[0] == instance

    assert (await cluster.vgpu("resize", "paired", "--memory=13Gi"))[0] == 0
    _, shown = await cluster.vgpu("status")
    assert "default/paired (13312 MiB)" in shown
    assert ("default/a (4096 MiB)" in shown) != ("default/b (4096 MiB)" in shown)
    for name in "a", "b", "paired", "isolated":
        await cluster.delete_pod(name)
    await until_allocated(cluster)


async def test_the_webhook_keeps_every_amount_and_takes_only_our_pods(cluster, start_webhook):
    await start_webhook()
    sized = devices(gpus(capacity={"requests": {"memory": "8Gi", "cores": "30"}}))
    ours = dra.claim("claim", sized), dra.template("template", sized)
    # A spec is immutable, yet it can be applied again.
    for flags in (), (), ["--server-side", "--force-conflicts"]:
        apply(cluster, *ours, dra.claim("nic", devices(nics())), flags=flags)
    apply(cluster, dra.claim("empty", devices()))
    [config] = (await cluster.get(f"{CLAIMS}/claim"))["spec"]["devices"]["config"]
    assert {"memory": "8Gi", "cores": "30"}.items() <= config["opaque"]["parameters"].items()
    slip = dra.claim("slip", devices(gpus(), memory="8"))
    assert "8 means bytes; write 8Mi" in await refusal(cluster.create(CLAIMS, slip))

    async def admitted(name, source="resourceClaimName", **container):
        pod = builders.pod(
            "p", builders.container() | container, builders.container("b"), spec=PLAIN
        )
        return await dry_run(cluster, naming(pod, name, source=source))

    for pod in await admitted("claim"), await admitted("template", TEMPLATE):
        assert pod["spec"]["schedulerName"] == "vgpu"
        hidden = [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]
        assert [each.get("env") for each in pod["spec"]["containers"]] == [None, hidden]
    for name in "nic", "empty", "missing":
        assert (await admitted(name))["spec"]["schedulerName"] == "default-scheduler"
    widened = await admitted("claim", env=[{"name": "CUDA_DISABLE_CONTROL", "value": "true"}])
    assert "would override its slice" in widened


async def test_another_scheduler_cannot_allocate_a_device_that_we_have_given_away(
    cluster, controller_manager, start_webhook
):
    await cluster.add_node("n", 1000)
    await start_webhook()
    claims = (dra.claim(name, devices(nics())) for name in ("ours", "theirs"))
    apply(cluster, *claims, dra.device_class(), dra.resource_slice("n", nic("a"), nic("b")))
    await cluster.submit(naming(builders.pod("p"), "ours"))
    await cluster.bound("p")
    status = (await cluster.get(f"{CLAIMS}/ours"))["status"]
    [result] = status["allocation"]["devices"]["results"]

    def allocate(device):
        allocation = {"devices": {"results": [result | {"device": device}]}}
        patch = {"status": {"allocation": allocation}}
        return refusal(cluster.kube.patch(f"{CLAIMS}/theirs/status", patch))

    assert "device b has just gone to another claim" in await allocate("b")
    assert not await allocate("a")
