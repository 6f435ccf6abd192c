"""What the agent says about its node."""

import asyncio

from tests.support.builders import container, pod
from vgpu_api.client import paths
from vgpu_cli.local import kubelet

MIB = 2**20


async def test_what_others_undo_is_restored(cluster, node):
    await node.start("T4", "A100-80GB")
    totals = {"vgpu.io/memory": (14_912 + 81_400) * MIB, "vgpu.io/cores": 200}
    await node.allocatable_when(lambda amounts: totals.items() <= amounts.items())
    zeroed = dict.fromkeys(totals, "0")
    await cluster.kube.patch(
        f"{paths.NODES}/n/status", {"status": {"capacity": zeroed, "allocatable": zeroed}}
    )
    await node.allocatable_when(lambda amounts: totals.items() <= amounts.items())

    await cluster.delete(f"{paths.NODES}/n")
    await cluster.delete(f"{paths.VGPUNODES}/n")
    recreated = await cluster.create(paths.NODES, kubelet.node_manifest("n"))
    await node.allocatable_when(lambda amounts: totals.items() <= amounts.items())
    status = await node.status_when(lambda status: True)
    assert [gpu["uuid"] for gpu in status["gpus"]] == node.uuids
    [owner] = (await cluster.get(f"{paths.VGPUNODES}/n"))["metadata"]["ownerReferences"]
    assert owner["uid"] == recreated["metadata"]["uid"]


async def test_a_restart_leaves_the_vgpunode_as_it_was_and_writing_then_stops(cluster, node):
    before = await node.start("V100-16GB", "GB10", "H100")
    await node.agent.stop()
    await node.agent.start()
    after = await cluster.get(f"{paths.VGPUNODES}/n")
    assert after["status"] == before
    await asyncio.sleep(1)
    assert await cluster.get(f"{paths.VGPUNODES}/n") == after


async def test_totals_never_fall_below_what_bound_pods_request(node):
    await node.start("T4")
    await node.run(pod("p", memory=9000, cores=40), main=[(0, 9000, 40)])
    node.simulate()
    assert (await node.until_health(False))["gpus"][0]["reason"] == "NVML no longer lists it"
    await node.set_profile(reservedMemoryMiB=14_000)
    await node.allocatable_when(lambda amounts: amounts["vgpu.io/memory"] == 9000 * MIB)


async def test_topology_is_published(node):
    status = await node.start(*["V100-16GB"] * 4, "T4", "H100")
    first, *_, plain, switched = (gpu["topology"] for gpu in status["gpus"])
    assert first == {"numaNode": 0, "nvlinks": [0, 2, 2, 2, 0, 0], "pcie": [0, 10, 40, 40, 50, 50]}
    assert plain == {"numaNode": 1, "pcie": [50, 50, 50, 50, 0, 10]}
    assert switched["nvswitch"]


async def test_profiles_apply_live_by_label_and_priority(cluster, node):
    await node.start("RTX-4090")
    await node.set_profile("a", priority=1, reservedMemoryMiB=500)
    await node.set_profile("b", reservedMemoryMiB=9000, slotsPerGPU=4)
    await node.set_profile("c", memoryScaling=2, nodeSelector={"matchLabels": {"tier": "dev"}})
    await node.status_when(
        lambda s: (s["gpus"][0]["memoryMiB"], s["gpus"][0]["slots"]) == (24_064, 4)
    )
    await node.until_slots(lambda slots: len(slots) == 4)

    await cluster.kube.patch(f"{paths.NODES}/n", {"metadata": {"labels": {"tier": "dev"}}})
    await node.allocatable_when(lambda amounts: amounts["vgpu.io/memory"] == 48_128 * MIB)
    await cluster.start_operator()
    await cluster.submit(
        pod("huge", memory=24_065), pod("a", memory=24_000), pod("b", memory=24_000)
    )
    await cluster.waiting("huge", "the best GPU has 24064 MiB in all")
    assert [(await node.outcome(name))["status"]["phase"] for name in "ab"] == ["Running"] * 2


async def test_a_profile_never_takes_away_what_is_booked(cluster, node):
    await node.start("T4", "T4", admit_pods=False)
    await node.set_profile(memoryScaling=2)
    await node.status_when(lambda status: status["gpus"][0]["maxSliceMiB"])
    pods = [await node.place(pod(name, memory=12_000), main=[(0, 12_000)]) for name in "ab"]
    await node.devices.admit(pods[0])
    await node.set_profile(slotsPerGPU=1, excludedGPUs=[0, node.uuids[1].upper()])
    await node.status_when(lambda status: [gpu["slots"] for gpu in status["gpus"]] == [0])
    await node.until_slots(lambda slots: len(slots) == 2)
    await node.devices.admit(pods[1])
    await node.allocatable_when(lambda amounts: amounts["vgpu.io/memory"] == 24_000 * MIB)
    for name in "ab":
        await cluster.delete_pod(name)
    await node.status_when(lambda status: status["gpus"] == [])


async def test_a_rival_plugin_stops_new_slices_and_is_left_alone(cluster, node):
    await node.start("T4")
    await node.run(pod("ours", memory=1000), main=[(0, 1000)])
    (socket := node.folder / "device-plugins/nvidia.sock").touch()
    offer = {"nvidia.com/gpu": "1"}
    await cluster.kube.patch(
        f"{paths.NODES}/n/status", {"status": {"capacity": offer, "allocatable": offer}}
    )
    assert "another plugin offers nvidia.com/gpu" in await node.problem("Conflict")
    await node.until_slots(lambda slots: list(slots.values()) == [True])
    await cluster.start_operator()
    await cluster.submit(pod("new", memory=1000))
    await cluster.waiting("new")
    assert socket.exists()

    theirs = container() | {"resources": {"limits": offer}}
    await cluster.submit(pod("theirs", theirs, spec={"nodeName": "n"}))
    await cluster.kube.patch(
        f"{paths.NODES}/n/status", {"status": {"allocatable": {"nvidia.com/gpu": "0"}}}
    )
    await node.status_when(lambda status: "default/theirs" in str(status.get("conditions")))
    await cluster.delete_pod("theirs")
    await cluster.bound("new")
