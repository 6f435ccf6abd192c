import json

from tests.cli.installation import Installation
from tests.support import builders
from tests.support.gpu_node import GpuNode
from vgpu_api.client import paths
from vgpu_cli.doctor import autoscalers, nodes


async def doctor(cluster):
    """The exit code, and by check the findings that are not ok."""
    code, output = await cluster.vgpu("doctor", "-o", "json")
    found = {}
    for each in json.loads(output)["findings"]:
        if each["level"] != "ok":
            assert each["fix"]
            found[each["check"]] = (
                found.get(each["check"], "") + f"{each['message']} {each['nodes']}"
            )
    return code, found


async def test_doctor_passes_a_working_cluster_and_fails_one_without_its_operator(
    cluster, start_webhook
):
    await cluster.add_node("n", 10_000, status={"enforcement": "preload"})
    operator = await start_webhook()
    code, found = await doctor(cluster)
    assert (code, list(found)) == (0, ["webhook"])
    assert "no policy vgpu-pods" in found["webhook"]

    queue = {"apiVersion": "vgpu.io/v1alpha1", "kind": "VGPUQueue", "metadata": {"name": "q"}}
    await cluster.create(paths.VGPUQUEUES, queue | {"spec": {"guaranteed": 2}})
    await operator.stop(kill=True)
    code, found = await doctor(cluster)
    assert code == 1
    assert "Slice pods are refused" in found["webhook"]
    assert "No operator leads" in found["leader"]
    assert "add up to 2 GPUs, and those in service count as 1" in found["guarantees"]


async def test_doctor_names_a_leaky_runtime_a_rival_and_a_missing_agent(cluster):
    node = GpuNode(cluster)
    node.write_on_host("/etc/containerd/config.toml", '[cri]\n  default_runtime_name = "nvidia"\n')
    try:
        await node.start_as_if_real("T4")
        await cluster.kube.post(
            paths.NODES, builders.node("new", labels={"vgpu.io/enabled": "true"})
        )
        rival = {
            "status": {
                "capacity": {"nvidia.com/gpu": "10"},
                "allocatable": {"nvidia.com/gpu": "10"},
            }
        }
        await cluster.kube.patch(f"{paths.NODES}/n/status", rival)
        await node.problem("Conflict")
        code, found = await doctor(cluster)
        assert code == 1
        assert "accept-nvidia-visible-devices-envvar-when-unprivileged = false" in found["runtime"]
        assert "another plugin offers nvidia.com/gpu" in found["rivals"]
        assert "not running, or has not registered with the kubelet. ['new']" in found["agents"]
        assert "vgpu-preload" in found["enforcement"]

        closed = "accept-nvidia-visible-devices-envvar-when-unprivileged = false"
        node.write_on_host("/etc/nvidia-container-runtime/config.toml", closed)
        await node.status_when(lambda s: "RuntimeLeak" not in str(s["conditions"]))
    finally:
        await node.stop()


async def test_a_missing_runtime_or_cap_is_an_error_in_the_agents_words(cluster):
    for name, level, kind in [
        ("bare", "preload", "NoRuntime"),
        ("booting", "preload", "RuntimeNotReady"),
        ("uncapped", "watchdog", "NotEnforcing"),
        ("capped", "preload", "NotEnforcing"),
    ]:
        condition = {"type": kind, "status": "True", "reason": "Any", "message": f"mend {name}"}
        await cluster.add_node(name, 1000, status={"enforcement": level, "conditions": [condition]})
    _, output = await cluster.vgpu("doctor", "-o", "json")
    found = {each["message"]: each for each in json.loads(output)["findings"]}
    assert {m: (f["level"], f["nodes"]) for m, f in found.items() if m.startswith("mend")} == {
        "mend bare": ("error", ["bare"]),
        "mend booting": ("warning", ["booting"]),
        "mend uncapped": ("error", ["uncapped"]),
        "mend capped": ("warning", ["capped"]),
    }
    assert "no part-GPU slices" in found["mend uncapped"]["fix"]
    assert "no part-GPU slices" not in found["mend capped"]["fix"]
    assert "2 nodes ready for slices, 1 for whole GPUs only." in found


async def test_an_outdated_crd_is_named(cluster):
    path = f"{paths.CRDS}/vgpuqueues.vgpu.io"
    field = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/namespaces"
    await cluster.kube.patch(path, [{"op": "remove", "path": field}], "json")
    try:
        assert "lacks the field .spec.namespaces" in (await doctor(cluster))[1]["versions"]
    finally:
        await cluster.plane.apply_crds()


async def test_doctor_names_the_setting_for_an_autoscaler(cluster, start_webhook):
    async def found():
        findings = autoscalers.check(cluster.kube, nodes.survey(cluster.kube))
        return [(each.level, each.fix) async for each in findings if "adopted" in each.message]

    await start_webhook()
    assert await found() == []
    path, name = "/api/v1/namespaces/kube-system/configmaps", "cluster-autoscaler-status"
    await cluster.create(path, {"metadata": {"name": name}})
    try:
        async with Installation.of(cluster) as installation:
            [(level, fix)] = await found()
            assert (level, "dialects.removeForeignResources=true" in fix) == ("warning", True)
            await installation.upgrade("dialects.removeForeignResources=true")
            assert await found() == []
    finally:
        await cluster.delete(f"{path}/{name}")
