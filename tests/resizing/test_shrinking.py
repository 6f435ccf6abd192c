"""The operator and the agent together: the cap follows the use down, and then the room is freed."""

import msgspec
import pytest

from tests.resizing.world import sizes_of
from tests.support.builders import container, pod
from vgpu_agent.gpus.cards import Process, Reading
from vgpu_api.vgpunodes import ResizeReport


@pytest.fixture
def world(new_world):
    return new_world(10_240)


def test_the_cap_follows_the_use_down_and_the_room_is_freed_only_at_the_end(world):
    main = world.start(pod("p", memory=8192))
    main.use(6000)
    world.plan.submit(pod("next", memory=8192))
    answer = world.resize("p", "main=2Gi")
    assert answer.reason == "Blocked"
    assert "uses 6000 MiB" in answer.message
    assert (main.caps, main.told, sizes_of(world.plan, "p")) == ([6000], [2048], [8192])
    main.use(3000)
    world.settle()
    assert (main.caps, sizes_of(world.plan, "p")) == ([3000], [8192])
    assert "next" not in world.pods
    main.use(2048)
    world.settle()
    assert (main.caps, sizes_of(world.plan, "p")) == ([2048], [2048])
    assert (world.plan.answers["p"].reason, world.events) == ("Resized", [])
    assert "next" in world.pods


def test_an_allocation_since_the_last_poll_is_not_left_above_the_cap(world):
    main = world.start(pod("p", memory=8192))
    stale = world.true_readings()
    world.readings = lambda: stale
    main.use(6000)
    world.plan.resize("p", "main=2Gi")
    world.plan.run()
    world.watch()
    world.poll()
    assert main.caps == [6000]


def test_the_watchdog_holds_a_container_to_its_old_size_until_it_has_shrunk(new_world):
    world = new_world(10_240, library="")
    main = world.start(pod("p", memory=8192))
    main.use(8000)
    assert world.resize("p", "main=2Gi").reason == "Blocked"
    assert world.events == []
    main.use(2000)
    world.settle()
    assert sizes_of(world.plan, "p") == [2048]
    main.use(8000)
    world.settle()
    assert "over its slice of 2048 MiB" in world.enforcer.watchdog.violations[0].message


def test_one_low_reading_frees_nothing(new_world):
    world = new_world(10_240, library="")
    main = world.start(pod("p", memory=8192))
    world.plan.resize("p", "main=2Gi")
    for mib in [1000, 8000] * 4:
        main.use(mib)
        world.settle(rounds=1)
    assert sizes_of(world.plan, "p") == [8192]


@pytest.mark.parametrize(
    ("processes", "words"),
    [
        pytest.param(None, "NVML does not say", id="no list"),
        pytest.param((Process(1, None),), "NVML does not say", id="no figure"),
        pytest.param((Process(999, 3000),), "uses 3000 MiB", id="a process of no known owner"),
    ],
)
def test_missing_data_frees_nothing(world, processes, words):
    world.start(pod("p", memory=8192))
    world.readings = lambda: dict.fromkeys(world.sizes_mib, Reading(processes=processes))
    assert words in world.resize("p", "main=2Gi").message
    assert sizes_of(world.plan, "p") == [8192]


def test_nothing_is_freed_before_the_node_lists_the_room_for_the_kubelet(world):
    world.start(pod("p", memory=8192))
    world.plan.resize("p", "main=2Gi")
    world.plan.run()
    world.watch()
    for _ in range(5):
        world.poll()
    assert [each.done for each in world.resizer.reports] == [False]


def test_room_that_was_asked_for_by_percent_can_be_had_by_percent(world):
    world.start(pod("p", memory_percent=80))
    world.resize("p", "main=2Gi")
    assert world.plan.place(pod("next", memory_percent=80))


def test_an_agent_that_cannot_resize_is_not_taken_to_have_shrunk_anything(plan):
    plan.add_node("n", 10_240)
    plan.place(pod("p", memory=8192))
    plan.resize("p", "main=2Gi")
    assert not plan.place(pod("next", memory=8192))
    assert (plan.answers["p"].reason, sizes_of(plan, "p")) == ("OldAgent", [8192])


@pytest.mark.parametrize(("node", "revision"), [("n", 1), ("other", 3)])
def test_a_report_counts_only_for_its_own_node_and_revision(plan, node, revision):
    plan.add_node("n", 10_240)
    plan.place(pod("p", memory=8192))
    for sizes in "main=2Gi", "", "main=2Gi":
        plan.resize("p", sizes)
        plan.run()
    plan.planner.set_resize_reports(node, [ResizeReport("p", revision, done=True)])
    plan.run()
    assert sizes_of(plan, "p") == [8192]
    plan.planner.set_resize_reports("n", [ResizeReport("p", 3, done=True)])
    plan.run()
    assert sizes_of(plan, "p") == [2048]


def test_a_shrink_that_is_withdrawn_gives_the_cap_back(world):
    main = world.start(pod("p", memory=8192))
    main.use(3000)
    world.resize("p", "main=2Gi")
    assert world.resize("p", "") is None
    assert (main.caps, main.told, sizes_of(world.plan, "p")) == ([8192], [8192], [8192])


@pytest.mark.parametrize("mib", [2048, 6144])
def test_the_size_outlives_the_container_the_agent_the_leader_and_the_annotation(world, mib):
    world.start(pod("p", memory=4096))
    world.resize("p", f"main={mib}Mi")
    world.resize("p", "")
    world.restart_agent()
    world.plan = world.plan.successor()
    main = world.restart("p")
    assert (main.caps, main.told) == ([mib], [mib])
    world.settle()
    assert world.plan.place(pod("rest", memory=10_240 - mib))
    assert not world.plan.place(pod("more", memory=1))


def test_a_container_that_restarts_in_a_shrink_starts_at_the_new_size(world):
    world.start(pod("p", memory=8192)).use(6000)
    world.resize("p", "main=2Gi")
    assert world.restart("p").caps == [2048]


def test_one_container_grows_into_the_room_that_another_frees(world):
    world.start(pod("p", container("a", memory=8192), container("b", memory=2048)))
    assert world.resize("p", "a=2Gi, b=8Gi").reason == "Resized"
    assert [world.containers["p", name].caps for name in "ab"] == [[2048], [8192]]


def test_a_cap_that_the_agent_did_not_seed_is_not_taken_to_change(world):
    world.start(pod("p", memory=8192))
    world.checkpoint.add(msgspec.structs.replace(world.checkpoint.of("p", "main"), is_seeded=False))
    assert "an older agent started it" in world.resize("p", "main=2Gi").message
    assert sizes_of(world.plan, "p") == [8192]


def test_the_agent_refuses_a_growth_that_would_overcommit_the_gpu(world):
    main = world.start(pod("p", memory=2048))
    world.start(pod("neighbour", memory=8192))
    world.cards[0]["memoryMiB"] *= 2
    world.publish()
    assert "would overcommit" in world.resize("p", "main=4Gi").message
    assert main.caps == [2048]


@pytest.mark.parametrize("content", [b"", b"\xff" * 2_100_000], ids=["cut short", "garbage"])
def test_a_damaged_shared_region_lifts_no_cap_and_harms_no_other_pod(world, content):
    main, _ = world.start(pod("p", memory=4096)), world.start(pod("other", memory=4096))
    main.region.write_bytes(content)
    world.resize("p", "main=2Gi")
    assert main.caps == [2048]
    assert world.resize("other", "main=2Gi").reason == "Resized"
