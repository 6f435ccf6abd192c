"""The agent on simulated MIG instances, and the commands that name them."""

import dataclasses
import json

import msgspec
import pytest

from tests.agent.test_gpu_operator import DRIVER, OUR_SPEC, write_spec_of_all_gpus
from tests.agent.test_handover import response_to
from tests.agent.test_usage import MIB, metric
from tests.mig.builders import MIXED, SEVEN, a100, capacity_of, cards, profile_of, survey_of
from tests.support.builders import pod
from tests.support.cluster import eventually, slices_of
from vgpu_agent.gpus.cards import InstanceIds
from vgpu_agent.simulator import spec
from vgpu_agent.slices import checks
from vgpu_api.client import paths
from vgpu_api.errors import InvalidError
from vgpu_api.slices import Load
from vgpu_cli.repair import cordons
from vgpu_cli.top import reading, report

NODE = f"{paths.VGPUNODES}/n"
LARGE, SMALL = (0, 40192, 100), (1, 9856, 100)


def with_instances(*instances, **more):
    return a100(**more) | {"mig": list(instances)}


def layout_of(status):
    return [gpu.get("mig", {}).get("profile", "") for gpu in status["gpus"]]


def test_an_instance_has_one_slot_and_its_own_size_whatever_the_profile_says():
    listed = cards("n", "", MIXED, slotsPerGPU=5, reservedMemoryMiB=400, memoryScaling=2.0)
    assert [(c["uuid"][:4], c["index"], c["slots"], c["memoryMiB"]) for c in listed] == [
        ("GPU-", 0, 5, 162_000),
        ("MIG-", 1, 1, 40192),
        ("MIG-", 1, 1, 19968),
        ("MIG-", 1, 1, 9856),
    ]


def test_instances_are_excluded_one_by_one_or_with_their_gpu():
    left = cards("n", MIXED, MIXED, excludedGPUs=[0, "1:1"])
    assert list(map(profile_of, left)) == ["3g.40gb", "1g.10gb"]


def test_instances_beyond_what_a_vgpunode_holds_are_skipped_by_name():
    found = capacity_of(survey_of("n", *[SEVEN] * 10))
    assert len(found.gpus) == 64
    assert found.skipped.message.startswith("skipped GPU 9: a node offers at most 64")


def test_compute_instances_that_share_memory_are_not_offered():
    survey = survey_of("n", MIXED)
    parent, first, second, third = survey.cards
    second = msgspec.structs.replace(second, ids=InstanceIds(first.ids.gpu_instance, 1))
    found = capacity_of(dataclasses.replace(survey, cards=(parent, first, second, third)))
    assert list(found.gpus) == [third.uuid]
    assert "share their memory" in found.skipped.message


@pytest.mark.parametrize(
    ("gpu", "words"),
    [
        (a100("1g.5gb"), "only 1g.10gb, 1g.20gb"),
        (a100("4g.40gb 4g.40gb"), "do not fit"),
        ({"model": "T4", "mig": ["1g.10gb"]}, "no MIG"),
    ],
)
def test_the_simulator_refuses_a_layout_that_no_gpu_has(tmp_path, gpu, words):
    (file := tmp_path / "gpus.yaml").write_text(json.dumps({"gpus": [gpu]}))
    with pytest.raises(InvalidError, match=words):
        spec.from_file(file)


async def test_a_pod_runs_on_an_instance_and_is_shown_and_counted_as_its_share(cluster, node):
    await node.start_as_if_real(a100("3g.40gb 1g.10gb"), "T4")
    await cluster.start_operator()
    hard = pod("p", memory=4000, annotations={"vgpu.io/isolation": "hard"})
    [created] = await cluster.submit(hard)
    small = node.uuids[1]
    assert slices_of(await node.outcome("p"))["main"] == [
        {"gpu": small, "memoryMiB": 9856, "cores": 100}
    ]
    node.add_process(7, node.devices.pods[created["metadata"]["uid"]])
    process = {"pid": 7, "memoryMiB": 3000, "compute": 50}
    node.simulate(with_instances("3g.40gb", {"profile": "1g.10gb", "processes": [process]}), "T4")
    await eventually(lambda: metric(node, "vgpu_container_memory_used_bytes") == [3000 * MIB])
    assert metric(node, "vgpu_gpu_memory_used_bytes") == [0, 3000 * MIB, 0]
    assert metric(node, "vgpu_slice_violation") == metric(node, "vgpu_pod_idle_seconds") == []

    def is_charged():
        seconds, by_queue = (
            sum(metric(node, f"vgpu_{each}_gpu_seconds_total")) for each in ("container", "queue")
        )
        return 0 < seconds < 2 * by_queue < 4 * seconds

    await eventually(is_charged)

    async def row():
        top = report.of(await reading.read(cluster.plane.target, None, everywhere=True), "pod", 60)
        return top.rows[0].memory.used and top.rows[0]

    assert (await eventually(row)).booked_gpus == 0.142
    assert "0:1 1g.10gb  healthy" in (await cluster.vgpu("status"))[1]


async def test_a_fault_takes_out_its_instance_and_that_of_the_gpu_all_of_them(cluster, node):
    await node.start_as_if_real(a100("3g.40gb 1g.10gb"), "T4")
    await node.run(pod("p", memory=1000), main=[LARGE])
    node.simulate(with_instances("3g.40gb", {"profile": "1g.10gb", "xids": [48]}), "T4")
    await node.until_health(True, False, True)
    assert await cluster.events("p", "GPUUnhealthy") == []

    node.simulate(a100("3g.40gb 1g.10gb", xids=[95]), "T4")
    await node.until_health(False, False, True)
    assert "XID 95" in await cluster.event("p", "GPUUnhealthy")
    node.simulate(a100("4g.40gb", xids=[95]), "T4")
    assert "XID 95" in (await node.until_health(False, True))["gpus"][0]["reason"]

    node.simulate(a100("4g.40gb", xids=[95, 79]), "T4")
    await eventually(lambda: node.inside.reconciler.monitor.survey.unreadable)
    await eventually(lambda: len(node.inside.reconciler.faults.by_gpu) == 2)
    assert layout_of(await node.until_health(False, True)) == ["4g.40gb", ""]


async def test_the_agent_lets_go_for_the_mig_manager_and_follows_the_new_layout(cluster, node):
    async def set_state(state):
        labels = {"nvidia.com/mig.config.state": state}
        await cluster.kube.patch(f"{paths.NODES}/n", {"metadata": {"labels": labels}})

    await node.start_as_if_real(a100("3g.40gb 1g.10gb"), a100())
    await node.run(pod("p", memory=1000), main=[SMALL])
    await node.run(pod("ordinary", memory=1000), main=[(2, 1000)])
    await set_state("pending")
    assert "MIG layout is being changed" in await node.problem("NVMLUnavailable")
    assert not node.nvml.is_open
    node.simulate(a100(), a100("2g.20gb"))
    await set_state("success")
    status = await node.status_when(lambda status: layout_of(status) == ["", "2g.20gb"])
    assert all(gpu["healthy"] for gpu in status["gpus"])
    assert "no longer on this node" in await cluster.event("p", "GPUGone")
    assert "is now in MIG mode" in await cluster.event("ordinary", "GPUGone")
    assert await cluster.events("p", "GPUUnhealthy") == []


async def test_an_instance_is_handed_over_with_its_own_device_nodes_and_no_others(node):
    minors = "config 1\ngpu0/gi1/access 12\ngpu0/gi1/ci0/access 13\ngpu0/gi2/access 21\n"
    node.write_on_host("/proc/driver/nvidia-caps/mig-minors", minors + "gpu0/gi2/ci0/access 22\n")
    node.write_on_host("/proc/devices", "Character devices:\n195 nvidia\n237 nvidia-caps\n")
    caps = {n: f"/dev/nvidia-caps/nvidia-cap{n}" for n in (1, 12, 13, 21, 22)}
    for path in "/dev/nvidia0", "/dev/nvidiactl", DRIVER, *caps.values():
        node.write_on_host(path)
    await node.start_as_if_real(a100("3g.40gb 1g.10gb"))
    response = await response_to(node, "by-variable", LARGE, memory=1000)
    assert response.envs["NVIDIA_VISIBLE_DEVICES"] == node.uuids[0]
    assert [each.container_path for each in response.devices] == [
        *("/dev/nvidia0", caps[12], caps[13], "/dev/nvidiactl")
    ]

    def our_nodes():
        devices = json.loads(node.host.path(OUR_SPEC).read_text())["devices"]
        return [each["path"] for each in devices[1]["containerEdits"]["deviceNodes"]]

    stale = {"kind": "nvidia.com/gpu", "devices": [{"name": 0}, {"name": "0:1"}]}
    node.write_on_host("/etc/cdi/nvidia.json", json.dumps(stale))
    await node.status_when(lambda status: all(gpu["cdi"] for gpu in status["gpus"]))
    response = await response_to(node, "by-cdi", SMALL, memory=1000)
    assert [each.name for each in response.cdi_devices] == [f"vgpu.io/gpu={node.uuids[1]}"]
    assert our_nodes() == ["/dev/nvidia0", caps[21], caps[22]]

    write_spec_of_all_gpus(node)
    control = "/dev/nvidiactl", "/dev/nvidia-uvm"
    await eventually(lambda: our_nodes() == ["/dev/nvidia0", *control, caps[21], caps[22]])


def test_the_agent_admits_no_second_container_to_an_instance():
    loads, sizes = {"MIG-a": Load(1, 0, 1)}, {"MIG-a": 9856}
    checks.check_room({"second": loads}, {}, sizes)
    with pytest.raises(InvalidError, match="for one container only"):
        checks.check_room({"second": loads}, {"first": loads}, sizes)


async def test_another_plugins_instances_close_the_node(cluster, node):
    await node.start_as_if_real(a100(MIXED))
    offered = {"nvidia.com/mig-1g.10gb": "1"}
    status = {"status": {"capacity": offered, "allocatable": offered}}
    await cluster.kube.patch(f"{paths.NODES}/n/status", status)
    assert "offers nvidia.com/mig-1g.10gb" in await node.problem("Conflict")


async def test_a_cordon_of_a_gpu_outlasts_its_layout_and_lifts_one_instance_at_a_time(cluster):
    async def cordoned():
        return (await cluster.get(NODE))["spec"]["cordonedGPUs"]

    listed, said = cards("n", MIXED, ""), []
    uuids = await cluster.add_node("n", cards=listed)
    await cordons.cordon(cluster.kube, "n", ["0:1"], said.append)
    assert (await cordoned(), said) == ([uuids[1]], [f"GPU 0:1 ({uuids[1]}) of n cordoned"])
    for name in "0", "0:2":
        await cordons.cordon(cluster.kube, "n", [name], said.append)
        assert await cordoned() == [listed[0]["mig"]["parent"]]
    await cordons.uncordon(cluster.kube, "n", ["0:1"], said.append)
    assert await cordoned() == [uuids[0], uuids[2]]
