"""The watchdog's parts, on virtual time."""

import pytest

from tests.support.builders import pod
from tests.support.planning import as_pod
from vgpu_agent.enforcement import attribution, cgroups
from vgpu_agent.enforcement.attribution import ContainerUsage
from vgpu_agent.enforcement.foreign import ForeignMemory
from vgpu_agent.enforcement.watchdog import Watchdog
from vgpu_agent.gpus.cards import Card, Process, Reading
from vgpu_agent.gpus.load import LoadSampler
from vgpu_agent.gpus.sensor import Survey
from vgpu_agent.host import Host
from vgpu_agent.node.profile import Profile
from vgpu_agent.slices.checkpoint import PodContainer
from vgpu_api.slices import Slice

ID, OTHER = "1a" * 32, "2b" * 32
POD = as_pod(
    pod("p") | {"status": {"containerStatuses": [{"name": "main", "containerID": f"x://{ID}"}]}}
)
SLICE = Slice("GPU-a", 10_000)
OURS = PodContainer(POD, "main")


def host_with(folder, cgroup):
    (folder / "1").mkdir()
    (folder / "1/cgroup").write_text(cgroup)
    return Host(proc=folder)


@pytest.mark.parametrize(
    ("cgroup", "owner"),
    [
        (f"0::/kubepods.slice/kubepods-pod1_2.slice/cri-containerd-{ID}.scope", OURS),
        (f"0::/kubepods.slice/kubepods-pod1_2.slice/crio-{ID}.scope/container", OURS),
        (f"0::/../../pod1-2/{ID}", OURS),
        (f"5:devices:/kubepods/burstable/pod1-2/{ID}\n0::/", OURS),
        (f"4:memory:/kubepods/besteffort/pod1-2/crio-{ID}\n1:name=systemd:/", OURS),
        (f"3:cpu:/system.slice/containerd.service/kubepods-pod1_2.slice:cri-containerd:{ID}", OURS),
        (f"0::/kubepods/pod1-2/{ID}/docker/{OTHER}", OURS),
        (f"0::/kubepods/pod3-4/{OTHER}/{ID}", cgroups.UnknownOwner(is_foreign=False)),
        (f"0::/system.slice/docker-{OTHER}.scope", cgroups.UnknownOwner(is_foreign=True)),
        ("0::/user.slice/user-1000.slice/session-3.scope", cgroups.UnknownOwner(is_foreign=True)),
    ],
)
def test_a_process_is_attributed_by_its_cgroup(tmp_path, cgroup, owner):
    assert cgroups.owner_of(1, cgroups.owners_by_id([POD]), host_with(tmp_path, cgroup)) == owner


@pytest.mark.parametrize(("unknown_mib", "foreign_mib"), [(6000, 0), (7000, 1000)])
def test_memory_of_unknown_processes_is_not_counted_twice(tmp_path, unknown_mib, foreign_mib):
    readings = {"GPU-a": Reading(processes=(Process(1, 4000), Process(2, unknown_mib)))}
    host = host_with(tmp_path, f"0::/kubepods/{ID}")
    census = attribution.measure(readings, [POD], lambda _: {"main": (SLICE,)}, host)
    assert census.foreign_mib == {"GPU-a": foreign_mib}


def watch(*memory_mib, processes=1, preloaded=False, capped=0):
    """One sample every 5 s, None where NVML lists nothing. Returns the events and the reports."""
    watchdog = Watchdog((events := []).append)
    for tick, mib in enumerate(memory_mib):
        use = ContainerUsage(POD, "main", "GPU-a", SLICE, True, [1] * processes, mib, capped=capped)
        uses = [use] if mib else []
        watchdog.review(uses, Profile(), 5 * tick, [(POD.metadata.uid, "main")] * preloaded)
    return len(events), [each.seconds for each in watchdog.violations]


@pytest.mark.parametrize(
    ("samples", "outcome"),
    [
        pytest.param([10_000] * 20, (0, []), id="a full slice is fine"),
        pytest.param([20_000, 100], (0, []), id="one sighting is not enough"),
        pytest.param([11_512] * 20, (1, []), id="within the tolerance it is only reported"),
        pytest.param([11_513] * 12, (1, []), id="55 s is not yet a minute"),
        pytest.param([11_513] * 13, (1, [60]), id="after a minute it is to be evicted"),
        pytest.param([11_513] * 16, (1, [75]), id="a lasting report is repeated"),
        pytest.param(
            [20_000] * 12 + [None] + [20_000] * 12, (2, []), id="missing data restarts it"
        ),
        pytest.param([20_000] * 13 + [10_001], (1, []), id="shrinking withdraws the report"),
    ],
)
def test_when_a_breach_is_reported(samples, outcome):
    assert watch(*samples) == outcome


def test_each_process_adds_to_the_tolerance():
    assert watch(*[12_024] * 20, processes=2) == (1, [])


def test_what_the_library_does_not_count_is_no_breach_of_a_container_that_has_it():
    assert watch(*[11_512] * 20, preloaded=True) == (0, [])
    assert watch(*[11_513] * 13, preloaded=True) == (1, [60])
    assert watch(*[11_512 + 2560] * 20, preloaded=True, processes=2, capped=1) == (0, [])
    assert watch(*[11_513 + 2560] * 13, preloaded=True, processes=2, capped=1) == (1, [60])


@pytest.mark.parametrize(
    ("file", "capped"),
    [("/usr/local/vgpu/cache/usage", 1), ("/tmp/cudevshr.cache", 1), ("/tmp/its-own", 0)],
)
def test_a_process_counts_as_capped_where_it_has_our_shared_region_open(tmp_path, file, capped):
    host = host_with(tmp_path, f"0::/kubepods/{ID}")
    (tmp_path / "1/fd").mkdir()
    (tmp_path / "1/fd/2").touch()
    (tmp_path / "1/fd/3").symlink_to(file)
    readings = {"GPU-a": Reading(processes=(Process(1, 10_001),))}
    [use] = attribution.measure(readings, [POD], lambda _: {"main": (SLICE,)}, host).uses
    assert use.capped == capped


def test_foreign_memory_does_not_flap():
    foreign, seen = ForeignMemory(), []
    for mib in [0, 9000, 0] + [4000, 4050, 0] * 10 + [0] * 12:
        foreign.observe({"GPU-a": mib})
        seen.append(foreign.mib["GPU-a"])
    assert [mib for at, mib in enumerate(seen) if seen[at - 1 : at] != [mib]] == [0, 4000, 0]


@pytest.mark.parametrize(("loads", "most"), [([0, 3], 1), ([90, 91], 5), ([20, 95, 0], 20)])
def test_load_is_sampled_at_a_bounded_rate(loads, most):
    sampler, serials = LoadSampler(), set()
    card = Card(uuid="GPU-a", index=0, model="T4", memory_mib=1000)
    for tick in range(120):
        reading = Reading(compute_percent=loads[tick % len(loads)])
        sampler.observe(Survey(cards=(card,), readings={"GPU-a": reading}), 5 * tick)
        serials.add(sampler.sample.serial)
    assert 1 <= len(serials) <= most
