"""A node as NVIDIA's GPU Operator sets it up. tests/gpu does it with the real toolkit."""

import json
import os
import shutil

import pytest
import yaml

from tests.agent.test_handover import response_to
from tests.support.cluster import eventually
from vgpu_api.client import paths

DRIVER = "/run/nvidia/driver/usr/lib64/libnvidia-ml.so.1"
TOOLKIT = "/usr/local/nvidia/toolkit/.config/nvidia-container-runtime/config.toml"
IN_CDI_MODE = """
[nvidia-container-runtime]
  mode = "cdi"
  [nvidia-container-runtime.modes.cdi]
    default-kind = "management.nvidia.com/gpu"
"""
OUR_SPEC = "/run/cdi/vgpu.io-gpu.json"


def write_spec_of_all_gpus(node, version="580.1"):
    names = ("nvidia0", "nvidia1", "nvidiactl", "nvidia-uvm", "nvidia-caps/nvidia-cap1")
    nodes = [
        {"path": f"/dev/{name}", "hostPath": f"/run/nvidia/driver/dev/{name}"} for name in names
    ]
    spec = {
        "cdiVersion": "0.5.0",
        "kind": "management.nvidia.com/gpu",
        "devices": [{"name": "all", "containerEdits": {"deviceNodes": nodes}}],
        "containerEdits": {"mounts": [{"hostPath": f"/lib/libcuda.so.{version}"}]},
    }
    node.write_on_host(f"/lib/libcuda.so.{version}")
    node.write_on_host("/run/cdi/management.nvidia.com-gpu.yaml", yaml.dump(spec))


async def until_reason(node, reason):
    def reasons(status):
        return [c["reason"] for c in status["conditions"] if "Runtime" in c["type"]]

    return await node.status_when(lambda status: reasons(status) == ([reason] if reason else []))


async def test_a_fresh_node_opens_once_its_gpus_can_be_handed_over_one_by_one(node):
    await node.start_as_if_real("T4", "T4")
    node.write_on_host("/run/nvidia/validations/driver-ready")
    node.write_on_host(DRIVER)
    node.write_on_host("/etc/nvidia-container-runtime/config.toml", "# The machine came with it.")
    assert [gpu["slots"] for gpu in (await until_reason(node, "NoToolkit"))["gpus"]] == [0, 0]
    node.write_on_host(TOOLKIT, IN_CDI_MODE)
    leftover = {"kind": "k8s.device-plugin.nvidia.com/gpu", "devices": [{"name": 0}, {"name": 1}]}
    node.write_on_host("/run/cdi/leftover.json", json.dumps(leftover))
    assert [gpu["slots"] for gpu in (await until_reason(node, "NoCDI"))["gpus"]] == [0, 0]

    write_spec_of_all_gpus(node)
    assert all(gpu["slots"] and gpu["cdi"] for gpu in (await until_reason(node, None))["gpus"])
    await node.until_slots(lambda slots: len(slots) == 40)
    response = await response_to(node, "p", (0, 1000), memory=1000)
    assert [each.name for each in response.cdi_devices] == [f"vgpu.io/gpu={node.uuids[0]}"]
    spec = json.loads(node.host.path(OUR_SPEC).read_text())
    assert {
        device["name"]: [each["path"] for each in device["containerEdits"]["deviceNodes"]]
        for device in spec["devices"]
    } == {
        node.uuids[0]: ["/dev/nvidia1", "/dev/nvidiactl", "/dev/nvidia-uvm"],
        node.uuids[1]: ["/dev/nvidia0", "/dev/nvidiactl", "/dev/nvidia-uvm"],
    }
    # NVIDIA's validator waits for this.
    await node.allocatable_when(lambda amounts: amounts.get("nvidia.com/gpu.sliced") == 2)


async def test_our_spec_follows_an_upgrade_of_the_driver_and_comes_back_after_a_reboot(node):
    write_spec_of_all_gpus(node)
    await node.start_as_if_real("T4", "T4")
    ours = node.host.path(OUR_SPEC)
    write_spec_of_all_gpus(node, "590.2")
    await eventually(lambda: "libcuda.so.590.2" in ours.read_text())
    await node.stop()
    shutil.rmtree(ours.parent)
    await node.cluster.delete(f"{paths.NODES}/n")
    await node.start_as_if_real("T4", "T4")
    write_spec_of_all_gpus(node, "590.2")
    await eventually(lambda: ours.exists() and all(uuid in ours.read_text() for uuid in node.uuids))


@pytest.mark.parametrize(("setting", "reason"), [("true", None), ("false", "NoCDI")])
async def test_containerd_1_7_is_given_cdi_devices_only_where_it_reads_them(node, setting, reason):
    node.write_on_host(TOOLKIT, IN_CDI_MODE)
    node.write_on_host("/etc/containerd/conf.d/99-nvidia.toml", f"  enable_cdi = {setting}")
    write_spec_of_all_gpus(node)
    await node.start_as_if_real("T4", "T4")
    old = {"nodeInfo": {"containerRuntimeVersion": "containerd://1.7.27"}}
    await node.cluster.kube.patch(f"{paths.NODES}/n/status", {"status": old})
    await eventually(lambda: node.inside.node.node.status.node_info.container_runtime_version)
    response = await response_to(node, "p", (0, 1000), memory=1000)
    assert bool(response.cdi_devices) == (reason is None)
    await until_reason(node, reason)


async def test_a_pod_that_comes_before_the_spec_is_given_the_name_that_it_will_have(node):
    await node.start_as_if_real("T4")
    node.write_on_host(TOOLKIT, IN_CDI_MODE)
    await until_reason(node, "NoCDI")
    await node.until_slots(lambda slots: len(slots) == 20)
    response = await response_to(node, "p", (0, 1000), memory=1000)
    assert [each.name for each in response.cdi_devices] == [f"vgpu.io/gpu={node.uuids[0]}"]


async def test_odd_files_and_the_spec_of_a_removed_driver_are_passed_over(node):
    write_spec_of_all_gpus(node)
    old = {"mounts": [{"hostPath": "/lib/libcuda.so.535.1"}, 7, {"hostPath": None}]}
    spec = {"kind": "nvidia.com/gpu", "devices": [{"name": "0"}], "containerEdits": old}
    node.write_on_host("/etc/cdi/nvidia.yaml", yaml.dump(spec))
    node.write_on_host("/etc/cdi/deep.json", '{"kind": "a", "containerEdits": {"a": ' + "[" * 10**5)
    loop = "kind: management.nvidia.com/gpu\ncontainerEdits: {env: &own [*own]}"
    node.write_on_host("/etc/cdi/loop.yaml", loop)
    os.mkfifo(node.host.path("/etc/cdi/pipe.json"))
    await node.start_as_if_real("T4", "T4")

    async def name_for(pod):
        return (await response_to(node, pod, (0, 1000), memory=1000)).cdi_devices[0].name

    assert await name_for("after") == f"vgpu.io/gpu={node.uuids[0]}"
    node.write_on_host("/lib/libcuda.so.535.1")
    assert await name_for("before") == "nvidia.com/gpu=0"


async def test_a_host_with_a_driver_and_no_runtime_is_reported_and_stays_open(node):
    node.write_on_host("/usr/lib64/libnvidia-ml.so.1")
    assert (await node.start_as_if_real("T4"))["gpus"][0]["slots"]
    assert "install the NVIDIA Container Toolkit" in await node.problem("NoRuntime")
    assert "nvidia.com/gpu.sliced" not in await node.allocatable_when(lambda amounts: True)
    node.write_on_host("/etc/nvidia-container-runtime/config.toml", 'mode = "auto"')
    await until_reason(node, None)
    node.write_on_host("/etc/containerd/config.toml", 'default_runtime_name = "runc"')
    assert "set runtimeClassName=nvidia" in str(await until_reason(node, "NotDefault"))
