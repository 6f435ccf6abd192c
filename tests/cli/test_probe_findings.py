"""What the probe makes of each report, and of each way in which its pod has none."""

import pytest

from tests.cli.installation import ended, in_state
from vgpu_cli.doctor.probe import obstacles, verdicts
from vgpu_cli.doctor.probe.sighting import Failure, Sighting
from vgpu_cli.doctor.probe.trial import Reach

WELL = {
    "told": ["GPU-a"],
    "gpus": ["GPU-a"],
    "allocated_below": True,
    "allocated_above": False,
    "attributed_mib": 776,
    "free_mib": 9000,
}
EARLY = {"allocated_below": False, "allocated_above": None, "attributed_mib": None}


@pytest.mark.parametrize(
    ("changes", "level", "cause", "cure"),
    [
        (EARLY | {"told": []}, "error", "VGPU_GPUS has no GPU", "webhook"),
        (EARLY | {"gpus": ["GPU-a", "GPU-b"]}, "error", "CUDA saw GPU-a, GPU-b", "CDI spec"),
        (EARLY | {"gpus": []}, "error", "CUDA saw no GPU", "CDI spec"),
        (
            EARLY | {"gpus": None, "failure": Failure("dlopen", "no such file")},
            "error",
            "no CUDA driver: no such file",
            "container toolkit",
        ),
        (
            EARLY | {"gpus": None, "failure": Failure("cuInit", "MISMATCH", 803)},
            "error",
            "cuInit failed in the pod: MISMATCH",
            "Reboot",
        ),
        (
            EARLY | {"failure": Failure("cuMemAlloc_v2", "OUT_OF_MEMORY", 2)},
            "error",
            "cuMemAlloc_v2 failed",
            "outside its slice",
        ),
        (
            {"allocated_above": None, "failure": Failure("cuMemAlloc_v2", "error -1", -1)},
            "error",
            "error -1",
            "XID",
        ),
        ({"allocated_above": True}, "error", "should cap it", "preload.image"),
        ({"free_mib": 900}, "warning", "the cap is not shown", "more memory free"),
        ({"attributed_mib": 0}, "error", "attributed 0 MiB", "hostPID"),
        ({"attributed_mib": None, "agent_error": "timed out"}, "error", "timed out", "Policy"),
    ],
)
def test_each_fault_in_a_report_is_one_finding_with_its_cure(changes, level, cause, cure):
    found = verdicts.of_sighting(Sighting(**WELL | changes), ["GPU-a"], Reach.ABOVE)
    [finding] = (each for each in found if each.level != "ok")
    assert finding.level == level
    assert cause in finding.message
    assert cure in finding.fix


@pytest.mark.parametrize(
    ("status", "cause", "cure"),
    [
        (ended(127, "Error", "libcuda.so.1: cannot open"), "libcuda.so.1", "container toolkit"),
        (ended(2, "Error", "No such command 'probe'."), "status 2", "same version"),
        (ended(0, "Completed", "{"), "no report", "same version"),
        (ended(137, "OOMKilled", ""), "OOMKilled", "dmesg"),
        (
            in_state("Pending", waiting={"reason": "CreateContainerError", "message": "CDI: x"}),
            "cannot start: CreateContainerError: CDI: x",
            "nvidia-ctk",
        ),
        ({"phase": "Failed", "reason": "OutOfcpu"}, "OutOfcpu", "Free what"),
        (in_state("Running", running={"startedAt": "now"}), "did not finish", "nvidia-smi"),
        (in_state("Pending", waiting={"reason": "ContainerCreating"}), "not start", "--timeout"),
    ],
)
def test_a_pod_without_a_report_is_explained(status, cause, cure):
    finding = obstacles.of_pod({"spec": {"nodeName": "n"}, "status": status}, "", 120)
    assert cause in finding.message
    assert cure in finding.fix


def test_a_pending_pod_gives_the_operators_reason():
    condition = {"type": "PodScheduled", "status": "False", "message": "Does not fit now"}
    pod = {"spec": {}, "status": {"phase": "Pending", "conditions": [condition]}}
    finding = obstacles.of_pod(pod, "", 120)
    assert finding.message == "The pod stayed Pending: Does not fit now"
    assert "vgpu status" in finding.fix
