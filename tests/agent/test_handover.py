"""What a container on a real node is given. The host's files are a folder."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.builders import pod
from tests.support.cluster import eventually
from vgpu_agent import state
from vgpu_agent.enforcement import driver_limits
from vgpu_agent.slices import size_files
from vgpu_api.client import paths
from vgpu_cli.local.kubelet import container_id
from vgpu_protos import deviceplugin_pb2 as pb

MIB = 2**20


async def response_to(node, name, *slices, **limits):
    return (await node.run(pod(name, **limits), main=slices)).responses["main"]


def mounts_of(response):
    """Apart from those that only name a GPU, or tell a size."""
    mounts = {mount.container_path: Path(mount.host_path) for mount in response.mounts}
    mounts.pop(size_files.FOLDER_IN_CONTAINER, None)
    return {path: source for path, source in mounts.items() if source != Path("/dev/null")}


def deliver(node, version):
    (folder := node.state_dir / "delivered").mkdir(parents=True, exist_ok=True)
    state.write_atomically(folder / "libvgpu.so", b"\x7fELF" + version)


@pytest.mark.parametrize(
    ("library", "devices", "mounts"),
    [
        pytest.param("/usr/lib/x86_64-linux-gnu", "/dev", {}, id="on the host"),
        pytest.param(
            "/run/nvidia/driver/usr/lib64", "/run/nvidia/driver/dev", {}, id="GPU Operator"
        ),
        pytest.param(
            "/home/kubernetes/bin/nvidia/lib64",
            "/dev",
            {"/usr/local/nvidia": Path("/home/kubernetes/bin/nvidia")},
            id="GKE",
        ),
    ],
)
async def test_the_variable_comes_with_device_nodes(node, library, devices, mounts):
    node.write_on_host(f"{library}/libnvidia-ml.so.1")
    for name in "nvidia0", "nvidia1", "nvidiactl", "nvidia-uvm":
        node.write_on_host(f"{devices}/{name}")
    await node.start_as_if_real("T4", "T4")
    response = await response_to(node, "p", (1, 14_912, 100), gpu=1)
    assert node.host.driver().library == node.host.path(f"{library}/libnvidia-ml.so.1")
    assert response.envs["NVIDIA_VISIBLE_DEVICES"] == node.uuids[1]
    # The simulator numbers its device nodes from the last GPU to the first.
    assert {each.container_path: each.host_path for each in response.devices} == {
        f"/dev/{name}": f"{devices}/{name}" for name in ("nvidia0", "nvidiactl", "nvidia-uvm")
    }
    assert mounts_of(response) == mounts
    named = f"/var/run/nvidia-container-devices/{response.envs['VGPU_GPUS']}"
    assert bool(mounts) != (named in [mount.container_path for mount in response.mounts])


async def test_cdi_is_used_where_a_spec_names_the_gpus_and_the_runtime_reads_it(cluster, node):
    await node.start_as_if_real("T4", "T4")
    node.write_on_host("/etc/cdi/broken.yaml", "kind: [")
    spec = {"kind": "nvidia.com/gpu", "devices": [{"name": node.uuids[0]}]}
    node.write_on_host("/run/cdi/nvidia.json", json.dumps(spec))
    named = await response_to(node, "named", (0, 1000), memory=1000)
    assert [each.name for each in named.cdi_devices] == [f"nvidia.com/gpu={node.uuids[0]}"]
    assert named.envs["NVIDIA_VISIBLE_DEVICES"] == "void"
    assert not (await response_to(node, "unnamed", (1, 1000), memory=1000)).cdi_devices

    old = {"nodeInfo": {"containerRuntimeVersion": "containerd://1.6.20"}}
    await cluster.kube.patch(f"{paths.NODES}/n/status", {"status": old})
    await eventually(lambda: node.inside.node.node.status.node_info.container_runtime_version)
    assert not (await response_to(node, "old", (0, 1000), memory=1000)).cdi_devices


async def test_parts_of_a_gpu_get_the_library_once_it_is_there(node):
    status = await node.start_as_if_real(*["T4"] * 6)
    assert status["enforcement"] == "watchdog"
    assert "not enforcing" in await node.problem("NotEnforcing")
    assert not mounts_of(await response_to(node, "early", (0, 300), memory=300))

    deliver(node, b"1")
    await node.status_when(lambda s: s["enforcement"] == "preload")
    part = await response_to(
        node, "part", (0, 4096, 30), (1, 4096, 30), gpu=2, memory=4096, cores=30
    )
    limits = ("CUDA_DEVICE_MEMORY_LIMIT_0", "CUDA_DEVICE_MEMORY_LIMIT_1", "CUDA_DEVICE_SM_LIMIT")
    assert [part.envs[name] for name in limits] == ["4096m", "4096m", "30"]
    mounts = mounts_of(part)
    assert mounts[mounts["/etc/ld.so.preload"].read_text().strip()].read_bytes() == b"\x7fELF1"
    assert str(Path(part.envs["CUDA_DEVICE_MEMORY_SHARED_CACHE"]).parent) in mounts
    whole = await response_to(node, "whole", *((at, 14_912, 100) for at in range(2, 6)), gpu=4)
    assert not mounts_of(whole)


async def test_a_pod_can_do_without_the_library(node):
    deliver(node, b"1")
    await node.start_as_if_real("T4")
    declining = pod("p", memory=1000, annotations={"vgpu.io/preload": " False"})
    assert not mounts_of((await node.run(declining, main=[(0, 1000)])).responses["main"])


async def test_on_gke_the_drivers_libraries_are_preloaded_after_the_cap(node):
    node.write_on_host("/home/kubernetes/bin/nvidia/lib64/libnvidia-ml.so.1")
    deliver(node, b"1")
    await node.start_as_if_real("T4")
    mounts = mounts_of(await response_to(node, "p", (0, 1000), memory=1000))
    assert mounts["/etc/ld.so.preload"].read_text().split() == [
        "/usr/local/vgpu/libvgpu.so",
        "/usr/local/nvidia/lib64/libcuda.so.1",
        "/usr/local/nvidia/lib64/libnvidia-ml.so.1",
    ]


async def test_mounted_files_never_change_come_back_and_go_with_their_pod(cluster, node):
    library = "/usr/local/vgpu/libvgpu.so"
    deliver(node, b"1")
    await node.start_as_if_real("T4")
    old = mounts_of(await response_to(node, "old", (0, 1000), memory=1000))
    inodes = {path: path.stat().st_ino for path in old.values()}

    deliver(node, b"2")
    await node.start_as_if_real("T4")
    await node.until_slots(lambda slots: all(slots.values()))
    new = mounts_of(await response_to(node, "new", (0, 1000), memory=1000))
    assert [each[library].read_bytes()[4:] for each in (old, new)] == [b"1", b"2"]
    assert {path: path.stat().st_ino for path in old.values()} == inodes

    shutil.rmtree(node.state_dir / "containers")
    old["/etc/ld.so.preload"].unlink()
    await node.start_as_if_real("T4")
    assert all(path.exists() for path in (*old.values(), *new.values()))

    await cluster.delete_pod("old")
    await eventually(
        lambda: not any(path.exists() for path in set(old.values()) - set(new.values()))
    )
    assert all(path.exists() for path in new.values())


async def test_the_driver_limits_a_containers_cgroup_as_soon_as_it_exists(node):
    deliver(node, b"1")
    node.write_on_host("/sys/fs/cgroup/cgroup.controllers")
    await node.set_profile(driverLimits=True)
    assert (await node.start_as_if_real("T4", driver="580.1"))["enforcement"] == "preload"
    assert "they need driver 615" in await node.problem("NotEnforcing")
    node.simulate("T4", driver="615.10")
    await node.status_when(lambda status: status["enforcement"] == "driver")

    admitted = await node.run(pod("p", memory=4096), main=[(0, 4096)])
    assert not mounts_of(admitted.responses["main"])
    assert mounts_of(await response_to(node, "throttled", (0, 1000, 10), memory=1000, cores=10))
    uid = admitted.pod.metadata.uid
    burstable = "/sys/fs/cgroup/kubepods.slice/kubepods-burstable"
    parent = f"{burstable}.slice/kubepods-burstable-pod{uid.replace('-', '_')}.slice"
    first = f"{parent}/cri-containerd-{container_id(uid, 'main')}.scope"
    node.host.path(first).mkdir(parents=True)
    await eventually(lambda: node.nvml.memory_limits == {(node.uuids[0], first): 4096 * MIB})

    # A restarted container: its ID is in no status yet.
    await node.devices.plugin.PreStartContainer(
        pb.PreStartContainerRequest(devices_ids=admitted.slots["main"])
    )
    node.host.path(second := f"{parent}/cri-containerd-{'a' * 64}.scope").mkdir()
    await eventually(lambda: node.nvml.memory_limits.get((node.uuids[0], second)) == 4096 * MIB)

    # NVIDIA's hook runs later, and sets what the container's variables say.
    node.nvml.memory_limits[node.uuids[0], second] = 80_000 * MIB
    running = {"name": "main", "containerID": f"x://{'a' * 64}", "state": {"running": {}}}
    running["state"]["running"]["startedAt"] = "2027-01-01T00:00:00Z"
    status = {"status": {"containerStatuses": [running]}}
    await node.cluster.kube.patch(f"{paths.pod('default', 'p')}/status", status)
    await eventually(lambda: node.nvml.memory_limits[node.uuids[0], second] == 4096 * MIB)


@pytest.mark.parametrize("error", ["NOT_SUPPORTED", "UNKNOWN"])
async def test_driver_limits_fall_back_while_they_fail_and_then_return(node, monkeypatch, error):
    monkeypatch.setattr(driver_limits, "_PATIENCE_S", 0.1)
    node.write_on_host("/sys/fs/cgroup/cgroup.controllers")
    await node.set_profile(driverLimits=True)
    refusing = {"model": "RTX-4090", "errors": {"nvmlDeviceSetMemoryLimits_v1": error}}
    await node.start_as_if_real(refusing, driver="615.10")
    uid = (await node.run(pod("p", memory=4096), main=[(0, 4096)])).pod.metadata.uid
    cgroup = f"/sys/fs/cgroup/kubepods/pod{uid}/{container_id(uid, 'main')}"
    node.host.path(cgroup).mkdir(parents=True)
    status = await node.status_when(lambda status: f"NVML_ERROR_{error}" in str(status))
    assert status["enforcement"] == "watchdog"

    node.simulate("RTX-4090", driver="615.10")
    await node.status_when(lambda status: status["enforcement"] == "driver")
    assert node.nvml.memory_limits == {(node.uuids[0], cgroup): 4096 * MIB}
