"""Each container gets its own slice, whatever the kubelet does."""

import asyncio
import json
import random

import grpc
import pytest

from tests.support.builders import container, pod
from tests.support.cluster import eventually, slices_of
from tests.support.planning import as_pod
from vgpu_cli.local.device_manager import AdmissionError, AdmittedPod
from vgpu_cli.local.kubelet import ENVIRONMENT
from vgpu_protos import deviceplugin_pb2 as pb


def memory_of(admitted):
    return {name: each.envs["VGPU_MEMORY_MIB"] for name, each in admitted.responses.items()}


async def test_forty_pods_start_though_one_vanishes_before_allocate(cluster, node):
    await node.start(*["RTX-4090"] * 8, admit_pods=False)
    await cluster.start_operator()
    await cluster.submit(*(pod(f"p{number}", memory=1000) for number in range(40)))
    pods = [as_pod(await cluster.bound(f"p{number}")) for number in range(40)]
    await cluster.delete_pod("p7")
    for each in pods:
        if each.metadata.name == "p7":
            with pytest.raises(AdmissionError, match="it may have been deleted"):
                await node.devices.admit(each)
        else:
            assert memory_of(await node.devices.admit(each)) == {"main": "1000"}
    assert len(node.devices.pods) == 39


async def test_a_deleted_pod_never_gets_the_slice_that_last_had_its_slot(cluster, node):
    await node.start("T4", admit_pods=False)
    ended = await node.place(pod("ended", memory=1000), main=[(0, 1000)])
    slots = (await node.devices.admit(ended)).slots["main"]
    del node.devices.pods[ended.metadata.uid]  # The kubelet frees a slot before it reports the end.
    deleted = await node.place(pod("deleted", memory=2000), main=[(0, 2000)])
    node.devices.pods[deleted.metadata.uid] = AdmittedPod(deleted)
    await cluster.delete_pod("deleted")
    await eventually(lambda: refuses(node, slots))


async def refuses(node, slots):
    """The agent may still answer for the deleted pod, until it hears of the deletion."""
    try:
        reply = await node.devices.allocate(slots)
    except grpc.aio.AioRpcError as error:
        return "it may have been deleted" in error.details()
    assert reply.envs["VGPU_MEMORY_MIB"] == "2000"
    return False


async def test_pods_get_their_own_slices_in_any_order(node):
    await node.start("A100-80GB", admit_pods=False)
    sizes = [24_576, 600, *range(700, 712)]
    pods = {mib: await node.place(pod(f"p{mib}", memory=mib), main=[(0, mib)]) for mib in sizes}
    random.Random(2).shuffle(later := sizes[2:])
    for mib in 600, 24_576, *later:
        assert memory_of(await node.devices.admit(pods[mib])) == {"main": str(mib)}


async def test_answers_outlive_the_agent_and_the_kubelet(cluster, node):
    await node.start("T4", "T4")
    running = [
        await node.run(pod(f"p{n}", memory=1000 + n), main=[(n % 2, 1000 + n)]) for n in range(3)
    ]
    await node.agent.stop(kill=True)
    await node.agent.start()
    await node.restart_kubelet()
    for admitted in running:
        assert await node.devices.allocate(admitted.slots["main"]) == admitted.responses["main"]
    await cluster.set_phase("p0", "Failed")
    await node.run(pod("replacement", memory=13_000), main=[(0, 13_000)])


async def test_a_kubelet_that_lost_its_records_gets_the_same_answers(cluster, node):
    await node.start("T4", admit_pods=False)
    init = [container("init", memory=3000)]
    pods = [
        await node.place(
            pod("a", container(memory=1000), init=init), init=[(0, 3000)], main=[(0, 1000)]
        ),
        await node.place(pod("b", memory=2000), main=[(0, 2000)]),
    ]
    before = [(await node.devices.admit(each)).responses for each in pods]
    node.devices.pods.clear()
    assert [(await node.devices.admit(each)).responses for each in pods[::-1]] == before[::-1]


async def test_every_kind_of_container_gets_the_slice_with_its_name(cluster, node):
    await node.start("T4", "T4")
    await cluster.start_operator()
    init = [
        container("plain"),
        container("init", memory=8000),
        container("side", memory=500, sidecar=True),
    ]
    apps = (
        container("one", memory=4000, cores=10),
        container("none"),
        container("two", gpu=2, memory=900),
    )
    await cluster.submit(pod("p", *apps, init=init))
    running = await node.outcome("p")
    seen = json.loads(running["metadata"]["annotations"][ENVIRONMENT])
    assert {name: each["VGPU_MEMORY_MIB"] for name, each in seen.items()} == {
        "init": "8000",
        "side": "500",
        "one": "4000",
        "two": "900,900",
    }
    for name, held in slices_of(running).items():
        assert seen[name]["VGPU_GPUS"] == ",".join(each["gpu"] for each in held)
        assert seen[name]["VGPU_CORES"] == ",".join(str(each["cores"]) for each in held)


async def test_slots_are_few_and_name_the_assigned_cards(node):
    await node.start(*["H200"] * 8)
    assert len(node.devices.devices) == 160
    assert (await anext(aiter(node.devices.plugin.ListAndWatch(pb.Empty())))).ByteSize() < 2**20
    allocatable = await node.allocatable_when(lambda amounts: "vgpu.io/memory" in amounts)
    assert int(allocatable["vgpu.io/memory"]) == 8 * 143_771 * 2**20

    admitted = await node.run(pod("p", gpu=2, memory=1001), main=[(2, 1001), (5, 1001)])
    assert memory_of(admitted) == {"main": "1001,1001"}
    assert {slot.split("::")[0] for slot in admitted.slots["main"]} == {
        node.uuids[2],
        node.uuids[5],
    }
    assert not admitted.responses["main"].devices
    assert not admitted.responses["main"].mounts


async def test_the_agent_waits_rather_than_choose_between_two_pods(cluster, node):
    await node.start("T4", admit_pods=False)
    rejected = await node.place(pod("rejected", memory=1000), main=[(0, 1000)])
    real = await node.place(pod("real", memory=2000), main=[(0, 2000)])
    node.devices.pods["listed by an old kubelet"] = AdmittedPod(rejected)
    admission = asyncio.create_task(node.devices.admit(real))
    await asyncio.sleep(0.5)
    assert not admission.done()
    await cluster.set_phase("rejected", "Failed")
    assert memory_of(await admission) == {"main": "2000"}


async def test_a_new_pod_is_told_from_an_old_one_of_the_same_name(cluster, node):
    await node.start("T4", admit_pods=False)
    await node.devices.admit(await node.place(pod("p", memory=1000), main=[(0, 1000)]))
    await cluster.delete_pod("p")
    again = await node.place(pod("p", memory=2000), main=[(0, 2000)])
    assert memory_of(await node.devices.admit(again)) == {"main": "2000"}


async def test_a_container_whose_slots_went_to_another_pod_does_not_start(node):
    await node.start("T4")
    a = await node.run(pod("a", memory=1000), main=[(0, 1000)])
    b = await node.run(pod("b", memory=2000), main=[(0, 2000)])
    a.slots, b.slots = b.slots, a.slots
    with pytest.raises(grpc.aio.AioRpcError, match="the slice of default/b went to default/a"):
        await node.devices.plugin.PreStartContainer(
            pb.PreStartContainerRequest(devices_ids=a.slots["main"])
        )


async def test_the_agent_is_the_last_line(cluster, node):
    await node.start("T4")
    await node.run(pod("first", memory=10_000), main=[(0, 10_000)])
    await node.place(pod("overcommits", memory=5000), main=[(0, 5000)])
    await cluster.submit(pod("unassigned", memory=1, spec={"nodeName": "n"}))
    copy = (await cluster.pod("first"))["metadata"]["annotations"]
    await cluster.submit(pod("copied", memory=1, annotations=copy, spec={"nodeName": "n"}))
    for name, words in (
        ("overcommits", "would overcommit GPU"),
        ("unassigned", "recreate the pod with schedulerName: vgpu"),
        ("copied", "was copied from another pod"),
    ):
        assert words in (await node.outcome(name))["status"]["message"]
    await node.run(pod("fits", memory=4912), main=[(0, 4912)])


async def test_the_agent_registers_again_when_the_kubelet_only_hangs_up(node):
    await node.start("T4")
    await asyncio.sleep(0.6)
    await node.devices.hang_up()
    await node.until_slots(lambda slots: all(slots.values()))
    await eventually(lambda: node.agent.log.count("registered vgpu.io/gpu") == 2)


async def test_damaged_state_is_set_aside_and_pods_still_start(node):
    await node.start("T4")
    await node.run(pod("old", memory=1000), main=[(0, 1000)])
    await node.agent.stop()
    (node.state_dir / "grants.json").write_text('{"v": 1, "items": [')
    await node.agent.start()
    await node.until_slots(lambda slots: all(slots.values()))
    assert memory_of(await node.run(pod("new", memory=2000), main=[(0, 2000)])) == {"main": "2000"}
    assert (node.state_dir / "grants.damaged").exists()


async def test_a_full_disk_fails_no_pod_and_the_state_is_saved_later(node):
    await node.start("T4")
    (draft := node.state_dir / ".grants.json.draft").mkdir()  # Makes each save fail.
    await node.run(pod("p", memory=1000), main=[(0, 1000)])
    draft.rmdir()
    await eventually((node.state_dir / "grants.json").exists)


async def test_a_call_repeated_in_the_middle_of_a_pod_gets_the_same_slice(node):
    await node.start("A100-80GB", admit_pods=False)
    containers = container("a", memory=600), container("b", memory=24_576)
    placed = await node.place(pod("p", *containers), a=[(0, 600)], b=[(0, 24_576)])
    node.devices.pods[placed.metadata.uid] = AdmittedPod(placed)
    await node.devices.allocate([f"{node.uuids[0]}::0"])
    assert memory_of(await node.devices.admit(placed)) == {"a": "600", "b": "24576"}


async def test_a_deleted_pod_that_the_kubelet_still_lists_costs_no_listing(cluster, node):
    await node.start_kubelet(admit_pods=False)
    await node.start_as_if_real("T4")
    pods = node.inside.node.pods
    await node.devices.admit(await node.place(pod("old", memory=1000), main=[(0, 1000)]))
    await cluster.delete_pod("old")
    new = await node.place(pod("new", memory=2000), main=[(0, 2000)])
    await eventually(lambda: list(pods.items) == [new.metadata.uid])
    before = pods.listings
    assert memory_of(await node.devices.admit(new)) == {"main": "2000"}
    assert pods.listings == before
