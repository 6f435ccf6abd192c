import asyncio

import pytest

from tests.support.builders import pod
from tests.support.cluster import eventually
from vgpu_agent.gpus.xids import XidTable
from vgpu_api.client import paths

NOT_SUPPORTED_EVERYWHERE = dict.fromkeys(
    (
        "nvmlDeviceGetSupportedEventTypes",
        "nvmlDeviceGetFieldValues",
        "nvmlDeviceGetRemappedRows",
        "nvmlDeviceGetRetiredPagesPendingStatus",
        "nvmlDeviceGetComputeRunningProcesses",
        "nvmlDeviceGetUtilizationRates",
    ),
    "NOT_SUPPORTED",
)
QUICK = ["--recovery-seconds=1"]


def t4(**fields):
    return {"model": "T4", **fields}


async def test_the_three_outcomes_of_registering_for_events(cluster, node):
    gpus = [t4(), t4(registerEvents="NOT_SUPPORTED"), t4(registerEvents="UNKNOWN")]
    status = await node.start(*gpus)
    assert [gpu["healthy"] for gpu in status["gpus"]] == [True, True, False]
    assert "NVML_ERROR_UNKNOWN" in status["gpus"][2]["reason"]

    node.simulate(t4(xids=[48]), *gpus[1:])
    await node.until_health(False, True, False)
    await cluster.start_operator()
    await cluster.submit(pod("p", gpu=1))
    running = await node.outcome("p")
    assert running["status"]["phase"] == "Running"
    assert node.uuids[1] in running["metadata"]["annotations"]["vgpu.io/slices"]
    [warning] = [line for line in node.agent.log.splitlines() if "NOT_SUPPORTED" in line]
    assert "WARNING" in warning
    assert node.uuids[1] in warning


async def test_missing_features_are_no_fault_and_only_supported_events_are_asked_for(node):
    gpus = [t4(errors=NOT_SUPPORTED_EVERYWHERE), t4(supportedEvents=0), {"model": "RTX-4090"}]
    status = await node.start(*gpus, driver="535.1")
    assert all(gpu["healthy"] for gpu in status["gpus"])
    node.simulate(*gpus[:2], {"model": "RTX-4090", "xids": [48]}, driver="535.1")
    await node.until_health(True, True, False)


async def test_an_old_driver_that_refuses_the_whole_call_for_an_unknown_field_is_no_fault(node):
    refusing = t4(errors={"nvmlDeviceGetFieldValues": "INVALID_ARGUMENT"})
    status = await node.start(refusing, driver="535.1")
    assert status["gpus"][0]["healthy"]


async def test_a_fatal_xid_lasts_until_a_reset(cluster, node):
    await node.start(t4(), t4(), flags=QUICK)
    await node.run(pod("victim", memory=1000), main=[(1, 1000)])
    node.simulate(t4(xids=[13, 94]), t4())
    await node.agent.logs("raised XID 94")
    node.simulate(t4(xids=[13, 94]), t4(xids=[79]))
    status = await node.until_health(True, False)
    assert status["gpus"][1]["reason"] == "XID 79 (fallen off the bus)"
    await node.until_slots(
        lambda slots: all(ok is (node.uuids[0] in id) for id, ok in slots.items())
    )
    assert len(node.devices.devices) == 40
    for subject in "n", "victim":
        assert "XID 79" in await cluster.event(subject, "GPUUnhealthy")

    node.simulate(t4(), t4())
    await node.agent.stop()
    await node.agent.start()
    await asyncio.sleep(2)
    assert await node.agent.metric("vgpu_gpu_healthy", gpu=node.uuids[1]) == 0
    assert (await node.allocatable_when(lambda amounts: True))["vgpu.io/cores"] == 200

    node.simulate(t4(), t4(reset=True))
    await node.until_health(True, True)
    await cluster.event("n", "GPURecovered")
    node.simulate(t4(), t4(reset=True, xids=[48]))
    await node.until_health(True, False)


async def test_an_administrator_clears_a_fault_with_one_command(cluster, node):
    await node.start(t4(), t4(), flags=["--fatal-xids=13", "--ignore-xids=48"], driver="535.1")
    node.simulate(t4(xids=[13]), t4(xids=[48]), driver="535.1")
    await node.agent.logs("raised XID 48")
    await node.until_health(False, True)
    assert (await cluster.vgpu("clear-fault", "n", "7"))[0] == 1
    assert await cluster.vgpu("clear-fault", "n") == (
        0,
        f"Cleared GPU 0 ({node.uuids[0]}): XID 13\n",
    )
    await node.until_health(True, True)
    node.simulate(t4(xids=[13, 13]), t4(), driver="535.1")
    await node.until_health(False, True)


@pytest.mark.parametrize(
    ("trouble", "words"),
    [
        ({"remap": "failed"}, "replace the GPU"),
        ({"errors": {"nvmlDeviceGetUUID": "GPU_IS_LOST"}}, "NVML_ERROR_GPU_IS_LOST"),
    ],
)
async def test_polling_covers_a_gpu_without_events(node, trouble, words):
    silent = {"model": "A10", "registerEvents": "NOT_SUPPORTED"}
    await node.start(silent, t4(), flags=QUICK)
    node.simulate(silent | trouble, t4())
    assert words in (await node.until_health(False, True))["gpus"][0]["reason"]
    node.simulate(silent, t4())
    await node.until_health(True, True)


async def test_a_pending_row_is_a_warning_and_a_pending_page_a_fault(node):
    status = await node.start({"model": "A10", "remap": "pending"}, t4(remap="pending"))
    assert [gpu["healthy"] for gpu in status["gpus"]] == [True, False]
    await node.agent.logs(f"GPU {node.uuids[0]} has a memory row to remap")


@pytest.mark.parametrize("xid", [14, 108, 162, 165])
def test_an_xid_that_asks_for_no_action_is_harmless(xid):
    assert not XidTable().is_fatal(xid)


async def test_gpus_without_a_size_or_in_mig_mode_are_skipped(node):
    status = await node.start("GB10", {"model": "H100", "mig": True}, "T4")
    assert [gpu["model"] for gpu in status["gpus"]] == ["Tesla T4"]
    assert await node.problem("GPUsSkipped") == (
        "skipped GPU 0: NVML reports no memory size; set memoryMiB in a VGPUProfile; "
        "skipped GPU 1: it is in MIG mode; turn MIG off to share it, or create instances on it"
    )
    await node.set_profile(memoryMiB=65_536)
    await node.status_when(lambda s: [gpu["memoryMiB"] for gpu in s["gpus"]] == [65_536, 14_912])


async def test_a_hung_driver_stops_new_slices_but_not_allocate_or_the_probes(cluster, node):
    await node.start(t4())
    admitted = await node.run(pod("p", memory=1000), main=[(0, 1000)])
    node.simulate(t4(), hang=True)
    assert "has not answered" in await node.problem("NVMLUnavailable")
    await node.until_health(False)
    assert await node.devices.allocate(admitted.slots["main"]) == admitted.responses["main"]
    assert await node.agent.probe("healthz")

    async def node_condition():
        conditions = (await cluster.get(f"{paths.NODES}/n"))["status"]["conditions"]
        return {(each["type"], each["status"]) for each in conditions} >= {
            ("VGPUProblem", "True"),
            ("Ready", "True"),
        }

    await eventually(node_condition)
    node.simulate(t4(), driver="615.10")
    await node.status_when(lambda s: s["driverVersion"] == "615.10" and s["gpus"][0]["healthy"])
    node.simulate(t4(), hang=True)
    await node.until_health(False)
    assert await node.agent.stop() == 0


async def test_a_driver_that_comes_late_is_picked_up(node):
    await node.start(t4(), init="DRIVER_NOT_LOADED", ready=False)
    assert "Load the NVIDIA kernel module" in await node.problem("NVMLUnavailable")
    node.simulate(t4())
    assert "conditions" not in await node.until_health(True)


async def test_lasting_unknown_errors_fail_liveness(node):
    await node.start(t4(), flags=["--poll-seconds=0.1"])
    node.simulate(t4(), init="UNKNOWN")

    async def dead():
        return await node.agent.probe("healthz") is False

    await eventually(dead)


async def test_clearing_a_gpu_that_is_still_lost_never_makes_it_healthy(cluster, node):
    await node.start(t4(), t4())
    node.simulate(t4(xids=[79]), t4())
    await node.until_health(False, True)
    await cluster.vgpu("clear-fault", "n")
    await node.status_when(lambda status: "cleared, but" in status["gpus"][0]["reason"])
    assert await cluster.events("n", "GPURecovered") == []
