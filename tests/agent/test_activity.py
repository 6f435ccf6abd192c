"""What counts as idle, what outlives a restart, and how often it is reported. On virtual time."""

import random

import msgspec
import pytest

from tests.support.builders import container, pod
from tests.support.planning import as_pod
from vgpu_agent.activity import reporter, samples
from vgpu_agent.activity.history import History
from vgpu_agent.activity.samples import Sample
from vgpu_agent.enforcement import attribution
from vgpu_agent.gpus.sensor import Sensor
from vgpu_agent.host import Host
from vgpu_agent.simulator.library import SimulatedNvml
from vgpu_agent.simulator.machine import Machine
from vgpu_agent.slices.checkpoint import Checkpoint, Grant
from vgpu_api.slices import Slice
from vgpu_api.vgpuactivities import MOST_SLICES, PodActivity, SliceActivity
from vgpu_cli.local.kubelet import container_id

OWN, NEIGHBOUR, ON_HOST, ENDED = 1, 2, 3, 4
NO_SAMPLES = {"nvmlDeviceGetProcessUtilization": "NOT_SUPPORTED"}


def started(name, *, phase="Running"):
    statuses = [{"name": "main", "containerID": container_id(name, "main")}]
    status = {"phase": phase, "containerStatuses": statuses if phase == "Running" else []}
    return as_pod(pod(name, container(memory=4000), init=[container("first")]) | {"status": status})


def sample_of(folder, processes, errors=None, *, phase="Running"):
    """Polls a simulated GPU that the pod `p` shares with a neighbour."""
    keys, host = ("pid", "memoryMiB", "compute"), Host(proc=folder)
    listed = [dict(zip(keys, each, strict=True)) for each in processes]
    gpu = {"model": "T4", "processes": listed, "errors": errors or {}}
    (folder / "gpus.yaml").write_bytes(msgspec.json.encode({"gpus": [gpu]}))
    machine = Machine(str(folder / "gpus.yaml"), node="n", state_file=folder / "machine.json")
    survey = Sensor(lambda: SimulatedNvml(machine, host), None).survey()
    pods, checkpoint = [started("p", phase=phase), started("q")], Checkpoint(folder / "grants.json")
    cgroups = {OWN: container_id("p", "main"), NEIGHBOUR: container_id("q", "main"), ON_HOST: "x"}
    for pid, cgroup in cgroups.items():
        (folder / str(pid)).mkdir()
        (folder / str(pid) / "cgroup").write_text(f"0::/{cgroup}\n")
    held = (Slice(survey.cards[0].uuid, 4000),)
    for uid in "pq":
        checkpoint.add(Grant(uid=uid, holder=uid, name="main", slots=frozenset(), slices=held))
    measured = attribution.measure(survey.readings, pods, checkpoint.slices_of, host)
    return dict(samples.take(pods, checkpoint, survey.readings, measured)).get("p")


@pytest.mark.parametrize(
    ("processes", "errors", "works", "memory_mib", "cores"),
    [
        pytest.param([(OWN, 900, 30)], {}, True, 900, 30, id="it computes"),
        pytest.param([(OWN, 900, 0)], {}, False, 900, 0, id="it only holds memory"),
        pytest.param([], {}, False, 0, 0, id="it has no process"),
        pytest.param([(OWN, 9, 0), (NEIGHBOUR, 5, 90)], {}, False, 9, 0, id="its neighbour works"),
        pytest.param([(ON_HOST, 5, 90)], {}, False, 0, 0, id="a process of the host works"),
        pytest.param([(ENDED, 5, 90)], {}, None, None, None, id="an unknown process works"),
        pytest.param([(ENDED, 5, 0)], {}, False, None, 0, id="an unknown process rests"),
        pytest.param([(OWN, None, 30)], {}, True, None, 30, id="NVML does not give its memory"),
        pytest.param([(OWN, 900, 0)], NO_SAMPLES, None, 900, None, id="NVML has no samples"),
        pytest.param([], NO_SAMPLES, False, 0, 0, id="NVML has no samples, and needs none"),
        pytest.param(
            [(OWN, 900, 30)],
            {"nvmlDeviceGetProcessUtilization": "NOT_FOUND"},
            *(None, 900, None),
            id="the GPU works, and NVML does not say for whom",
        ),
        pytest.param(
            [],
            {"nvmlDeviceGetComputeRunningProcesses": "UNKNOWN"},
            *(None, None, None),
            id="NVML lists no processes",
        ),
    ],
)
def test_a_poll_says_only_what_it_knows(tmp_path, processes, errors, works, memory_mib, cores):
    found, [used] = sample_of(tmp_path, processes, errors)
    assert (found, used.container, used.memory_mib, used.cores) == (works, 1, memory_mib, cores)


def test_a_pod_that_still_pulls_its_image_is_not_measured(tmp_path):
    assert sample_of(tmp_path, [], phase="Pending") is None


def poll(history, now, works, mib=100):
    known = {} if works is None else {"memory_mib": mib, "cores": 50 * works}
    sample = Sample(works, (SliceActivity(container=0, gpu="GPU-a", **known),))
    history.observe({"p": sample}, {"p"}, now)
    return history.pods["p"]


@pytest.mark.parametrize(
    ("back_at", "idle_s"),
    [(1640, 600), (1600 + 3600, 0), (20, 0)],
    ids=["an upgrade", "an hour's outage", "a reboot"],
)
def test_a_restart_keeps_the_peak_and_counts_none_of_its_own_time(tmp_path, back_at, idle_s):
    history = History(tmp_path / "activity.json", poll_s=5)
    poll(history, 1000, True, mib=3000)
    for now in range(1005, 1601, 5):
        poll(history, now, False)
    after = poll(History(tmp_path / "activity.json", poll_s=5), back_at, False)
    assert (after.idle_seconds, after.watched_seconds) == (idle_s, 0)
    assert (after.slices[0].peak_memory_mib, after.slices[0].peak_cores) == (3000, 50)


def test_a_pod_that_has_gone_is_forgotten_on_disk(tmp_path):
    history = History(tmp_path / "activity.json", poll_s=5)
    poll(history, 0, True)
    history.observe({}, (), 30)
    assert "GPU-a" not in (tmp_path / "activity.json").read_text()


@pytest.mark.parametrize("seed", range(4))
def test_no_mix_of_crashes_and_blind_polls_overstates_idleness_or_loses_a_peak(tmp_path, seed):
    rng, history = random.Random(seed), History(tmp_path / "activity.json", poll_s=5)
    now = worked_at = blind_at = peak = longest = 0
    for _ in range(300):
        now += 5
        if (mishap := rng.random()) < 0.06:
            now = blind_at = now + rng.choice([20, 400])
            if mishap < 0.03:
                history = History(tmp_path / "activity.json", poll_s=5)
        works, mib = rng.choices([False, True, None], [30, 1, 1])[0], rng.randint(1, 5000)
        activity = poll(history, now, works, mib)
        if works is None:
            blind_at = now + 5
            assert activity.idle_seconds is None
            continue
        worked_at, peak = now if works else worked_at, max(peak, mib)
        assert activity.slices[0].peak_memory_mib == peak
        assert activity.idle_seconds <= now - worked_at
        sure_s = min(activity.idle_seconds, activity.watched_seconds)
        assert sure_s == now - max(worked_at, blind_at, 5)
        longest = max(longest, sure_s)
    assert longest >= 60


def writes_of(history, works_at, seconds, idle_after_s=()):
    pace, written = reporter.Pace(5), []
    for now in range(0, seconds, 5):
        poll(history, now, works_at(now), mib=100 + now % 7)
        if pace.is_due(facts := set(reporter.facts_of(history.pods.values(), idle_after_s)), now):
            pace.written(facts, now)
            written.append(now)
    return written


def test_work_that_comes_in_bursts_is_reported_twice_a_minute(tmp_path):
    history = History(tmp_path / "activity.json", poll_s=5)
    assert writes_of(history, lambda now: now % 20 == 0, 600) == list(range(0, 600, 30))


def test_a_new_peak_is_reported_at_once(tmp_path):
    history = History(tmp_path / "activity.json", poll_s=5)
    assert writes_of(history, lambda now: now == 10, 60) == [0, 10, 40]


def test_a_pod_is_reported_at_once_when_it_passes_an_idle_after_and_when_it_works_again(tmp_path):
    history = History(tmp_path / "activity.json", poll_s=5)
    assert writes_of(history, lambda now: now in (0, 55), 80, [40]) == [0, 30, 40, 55]


def test_a_node_without_slices_says_so_once():
    pace = reporter.Pace(5)
    assert not pace.is_due(set(), 0)
    pace.written({"p"}, 0)
    assert pace.is_due(set(), 5)
    pace.written(set(), 5)
    assert not pace.is_due(set(), 1000)


def test_a_report_has_a_bounded_size_and_no_part_of_a_pod():
    three = (SliceActivity(container=0, gpu="GPU-a"),) * 3
    pods = [PodActivity(uid=str(n), slices=three) for n in range(MOST_SLICES)]
    assert reporter.within_limit(pods) == pods[: MOST_SLICES // 3]
