"""The operator, as a process, against the real API server."""

import json

import pytest

from tests.support import builders
from tests.support.builders import container, pod
from tests.support.cluster import eventually, reason_of, slices_of
from vgpu_api.client import paths


async def test_a_slice_shows_on_the_pod_the_vgpunode_the_log_and_the_metrics(cluster):
    [gpu] = await cluster.add_node("n", 24_576)
    operator = await cluster.start_operator()
    await cluster.submit(pod("p", memory="8Gi", cores=30))

    bound = await cluster.bound("p")
    assert json.loads(bound["metadata"]["annotations"]["vgpu.io/slices"]) == {
        "v": 1,
        "uid": bound["metadata"]["uid"],
        "containers": {"main": [{"gpu": gpu, "memoryMiB": 8192, "cores": 30}]},
        "queue": "default",
        "charge": 334,
    }
    await operator.logs(f"bound default/p to n with main: {gpu} (8192 MiB, 30% compute)\n")
    assert gpu in await cluster.event("p", "Scheduled")
    await cluster.vgpunode_when("n", lambda status: status.get("usage", {}).get("pods") == 1)
    row = " ".join(cluster.plane.kubectl("get", "vgpunodes", "--no-headers").split()[:-1])
    assert row == "n True NVIDIA A100-SXM4-80GB 1/1 8Gi/24Gi 30/100 16384Mi 1 watchdog"
    assert await operator.metric("vgpu_gpu_booked_memory_bytes", node="n", gpu=gpu) == 8 * 2**30
    assert await operator.metric("vgpu_namespace_booked_cores", namespace="default") == 30
    assert await operator.metric("vgpu_schedule_attempts_total", result="bound") == 1
    assert await operator.metric("vgpu_bind_duration_seconds_count") == 1
    assert await operator.stop() == 0


async def test_the_log_can_be_json(cluster):
    [gpu] = await cluster.add_node("n", 1000)
    operator = await cluster.start_operator("--log-format=json")
    await cluster.submit(pod("a", gpu=1), pod("b", memory=2000))
    await eventually(lambda: operator.log.count('"decision"') == 2)
    lines = {line.get("decision"): line for line in map(json.loads, operator.log.splitlines())}
    assert lines["bound"]["slices"] == {"main": [{"gpu": gpu, "memoryMiB": 1000, "cores": 100}]}
    assert (lines["waiting"]["pod"], lines["waiting"]["reason"]) == ("default/b", "NeverFits")


async def test_in_100_bursts_of_three_halves_two_are_placed(cluster):
    for run in range(100):
        await cluster.add_node(f"n{run}", 24_576)
    await cluster.start_operator()
    on = [{"nodeSelector": {"kubernetes.io/hostname": f"n{run}"}} for run in range(100)]
    await cluster.submit(*(pod(f"p{n}", memory=12_288, spec=on[n // 3]) for n in range(300)))
    nodes = [each["spec"].get("nodeName") for each in await cluster.settled()]
    assert sorted(filter(None, nodes)) == sorted([f"n{run}" for run in range(100)] * 2)


async def test_a_card_stays_full_after_init_and_after_a_restart(cluster):
    await cluster.add_node("n", 24_576)
    operator = await cluster.start_operator()
    await cluster.submit(pod("whole", container("app", gpu=1), init=[container("setup")]))
    assert slices_of(await cluster.bound("whole")).keys() == {"app"}
    await cluster.set_phase("whole", "Running")
    await operator.stop()
    await cluster.submit(pod("shared", memory=1))
    await cluster.start_operator()
    assert "fully booked" in await cluster.waiting("shared")


async def test_a_terminating_pod_holds_its_slice_and_a_finished_one_does_not(cluster):
    await cluster.add_node("n", 1000)
    operator = await cluster.start_operator()
    await cluster.submit(pod("first", gpu=1))
    await cluster.bound("first")
    await cluster.kube.request("DELETE", paths.pod("default", "first"))
    await cluster.submit(pod("second", gpu=1))
    await cluster.waiting("second", "Waiting for pods to leave")
    await operator.reports("vgpu_waiting_pods", 1, reason="WaitingForVictims")
    await cluster.delete_pod("first")
    await cluster.bound("second")
    await cluster.submit(pod("third", gpu=1))
    await cluster.waiting("third")
    await cluster.set_phase("second", "Succeeded")
    assert reason_of(await cluster.bound("third")) is None
    assert len(await cluster.events("third", "FailedScheduling")) == 1


async def test_other_schedulers_pods_take_cpu_and_are_left_alone(cluster):
    await cluster.add_node("n", 1000)
    other = {"schedulerName": "default-scheduler"}
    await cluster.submit(
        pod("hog", cpu=60, spec=other | {"nodeName": "n"}), pod("theirs", spec=other)
    )
    await cluster.start_operator()
    await cluster.submit(pod("p", gpu=1, cpu=8))
    await cluster.waiting("p", "short of cpu (wants 8; the best node has 4 free)")
    await cluster.delete_pod("hog")
    await cluster.bound("p")
    assert not (await cluster.pod("theirs"))["status"].get("conditions")


async def test_a_node_is_ready_by_its_allocatable_resources_alone(cluster):
    await cluster.add_node("n", 1000, allocatable={"vgpu.io/cores": "0"})
    await cluster.start_operator()
    await cluster.submit(pod("p", memory=1))
    await cluster.waiting("p", "1 node not ready for slices")
    await cluster.vgpunode_when(
        "n", lambda s: "vgpu.io/cores" in s.get("usage", {}).get("reason", "")
    )
    ready = {"status": {"allocatable": {"vgpu.io/cores": "100"}}}
    await cluster.kube.patch(f"{paths.NODES}/n/status", ready)
    await cluster.bound("p")


async def test_a_gated_pod_is_untouched_until_its_gate_is_lifted(cluster):
    await cluster.add_node("n", 1000, 1000)
    await cluster.start_operator()
    await cluster.submit(pod("gated", gpu=1, spec={"schedulingGates": [{"name": "x.io/hold"}]}))
    await cluster.submit(pod("later", gpu=1))
    await cluster.bound("later")
    assert (await cluster.pod("gated"))["status"]["conditions"][0]["reason"] == "SchedulingGated"
    await cluster.kube.patch(paths.pod("default", "gated"), {"spec": {"schedulingGates": None}})
    await cluster.bound("gated")


async def test_bad_objects_are_told_so_and_stop_nobody(cluster):
    twins = builders.gpus("broken", 1000) * 2
    await cluster.add_node("broken", cards=twins)
    await cluster.add_node("n", 1000)
    await cluster.kube.post(paths.VGPUNODES, {**builders.vgpunode("empty", []), "status": None})
    garbled = pod("garbled", annotations={"vgpu.io/slices": "{\n"}, spec={"nodeName": "n"})
    disk = {"volumes": [{"name": "d", "awsElasticBlockStore": {"volumeID": "v"}}]}
    bad = {
        "4096 means bytes; write 4096Mi": pod("bytes", memory="4096"),
        "more than any GPU has": pod("absurd", memory="1e30"),
        "add vgpu.io/gpu: 1": pod("countless", gpu=None, cores=10),
        "awsElasticBlockStore": pod("disk", gpu=1, spec=disk),
        "did you mean the annotation vgpu.io/models": pod(
            "typo", gpu=1, annotations={"vgpu.io/modles": "T4"}
        ),
    }
    await cluster.submit(garbled, *bad.values())
    await cluster.start_operator()
    await cluster.submit(pod("good", gpu=1))

    assert (await cluster.bound("good"))["spec"]["nodeName"] == "n"
    for words, manifest in bad.items():
        await cluster.waiting(manifest["metadata"]["name"], words)
        assert words in await cluster.event(manifest["metadata"]["name"], "FailedScheduling")
    assert "is malformed" in await cluster.event("garbled", "InvalidSlices")
    assert "more than once" in await cluster.event("broken", "InvalidVGPUNode")


@pytest.mark.parametrize("forged", [None, "{}"])
async def test_editing_the_annotation_frees_nothing(cluster, forged):
    await cluster.add_node("n", 1000, allocatable={"vgpu.io/memory": "1Ti"})
    await cluster.start_operator()
    await cluster.submit(pod("first", memory=1000))
    await cluster.bound("first")
    edit = {"metadata": {"annotations": {"vgpu.io/slices": forged}}}
    await cluster.kube.patch(paths.pod("default", "first"), edit)
    await cluster.submit(pod("second", memory=1000))
    await cluster.waiting("second", "without enough GPU room")


async def test_other_schedulers_outsized_pods_stop_nothing(cluster):
    await cluster.add_node("n", 1000)
    await cluster.add_node("elsewhere")
    await cluster.start_operator()
    escapes = container() | {"env": [{"name": "X", "value": "<" * 900_000}]}
    many = [container(f"c{number}", cpu="1m", sidecar=number < 2500) for number in range(5000)]
    there = {"nodeName": "elsewhere"}
    await cluster.submit(
        pod("digits", cpu="1" * 130, spec=there),
        pod("escapes", escapes, spec=there),
        pod("many", init=many, spec=there),
    )
    await cluster.submit(pod("p", gpu=1))
    await cluster.bound("p")


async def test_part_of_a_gpu_waits_until_its_node_can_cap_memory(cluster):
    missing = {"type": "NotEnforcing", "status": "True", "reason": "LibraryMissing"}
    await cluster.add_node("n", 1000, 1000, status={"conditions": [missing | {"message": "gone"}]})
    await cluster.start_operator()
    await cluster.submit(pod("part", memory=100), pod("whole", gpu=1))
    await cluster.bound("whole")
    await cluster.waiting("part", "unable to cap GPU memory yet")
    _, explained = await cluster.vgpu("explain", "part")
    assert explained.count("only whole GPUs (n: gone)") == 2  # In all, and for the node.
    await cluster.set_status("n", enforcement="preload", conditions=[])
    await cluster.bound("part")
