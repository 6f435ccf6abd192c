"""Growing is a request like any other. These run the planner and its writes, with no agent."""

import json

import msgspec
import pytest

from tests.resizing.world import sizes_of
from tests.sharing.builders import member
from tests.sharing.calendars import Calendar
from tests.support.builders import container, gpus, pod
from vgpu_api import names
from vgpu_api.client.failures import KubeError
from vgpu_api.k8s.policies import LimitRange
from vgpu_operator.core.model.policies import Cap, Measure
from vgpu_operator.core.nominations.starvation import LIFETIME_S, STARVED_AFTER_S
from vgpu_operator.core.resizing.resizes import RETRY_S
from vgpu_operator.parsing import resizes
from vgpu_operator.parsing.dialects.options import DEFAULT


def ask(plan, name, sizes):
    plan.resize(name, sizes)
    plan.run()
    return plan.answers.get(name)


def wait(plan, seconds):
    for _ in range(seconds // RETRY_S + 1):
        plan.now += RETRY_S
        plan.run()


@pytest.fixture
def shared(plan):
    """`p` has 2 GiB of 10, and `neighbour` has 6."""
    plan.add_node("n", 10_240)
    plan.place(member("p", memory=2048))
    plan.place(member("neighbour", memory=6144))
    return plan


def test_a_growth_is_booked_and_charged_and_a_new_leader_finds_it(shared):
    ask(shared, "p", "main=4Gi")
    for plan in shared, shared.successor():
        assert sizes_of(plan, "p") == [4096]
        assert plan.view.used_by("default") == 1000
        assert not plan.place(pod("late", memory=1))


def test_a_growth_waits_for_room_on_its_own_gpu_and_evicts_nobody(plan):
    plan.add_node("n", 10_240)
    plan.place(member("p", memory=2048, priority=100))
    plan.place(member("neighbour", memory=6144))
    plan.add_node("empty", 10_240)
    answer = ask(plan, "p", "main=4097Mi")
    assert answer.reason == "NoCapacity"
    assert "wants 2049 MiB more of GPU" in answer.message
    assert "where 2048 are free" in answer.message
    assert (sizes_of(plan, "p"), plan.evicted) == ([2048], [])
    plan.remove("neighbour")
    plan.run()
    assert sizes_of(plan, "p") == [4097]


@pytest.mark.parametrize(
    ("sizes", "reason", "words"),
    [
        ("main=11Gi", "NeverFits", "has 10240 MiB in all"),
        ("main=4096", "Invalid", "write 4096Mi"),
        ("main=lots", "Invalid", "not a quantity"),
        ("main=0", "Invalid", "at least 1Mi"),
        ("4Gi", "Invalid", "as in main=16Gi"),
        ("main=3Gi,main=4Gi", "Invalid", "one size"),
        ("mian=4Gi", "Invalid", "name main"),
        ("main=cores:50", "Invalid", "compute cannot be changed"),
        ("main=4Gi,main.cores=50", "Invalid", "compute cannot be changed"),
        pytest.param("main=4Gi" + " " * 9000, "Invalid", "too long", id="huge"),
    ],
)
def test_a_wish_that_cannot_be_met_says_why_and_changes_nothing(shared, sizes, reason, words):
    answer = ask(shared, "p", sizes)
    assert (answer.reason, sizes_of(shared, "p")) == (reason, [2048])
    assert words in answer.message
    assert ask(shared, "p", "") is None


@pytest.mark.parametrize("sizes", ["whole=4Gi", "init=4Gi", "plain=4Gi"])
def test_only_a_lasting_container_with_part_of_a_gpu_can_be_resized(plan, sizes):
    plan.add_node("n", 10_240, 10_240)
    containers = container("whole", gpu=1), container("plain"), container("part", memory=1024)
    plan.place(pod("p", *containers, init=[container("init", memory=1024)]))
    assert "cannot be resized; name part" in ask(plan, "p", sizes).message


def test_a_container_grows_on_all_its_gpus_or_on_none(plan):
    plan.add_node("n", 10_240, 10_240)
    plan.place(pod("p", gpu=2, memory=2048))
    plan.place(pod("neighbour", memory=6144))
    assert ask(plan, "p", "main=5Gi").reason == "NoCapacity"
    assert sizes_of(plan, "p") == [2048, 2048]
    ask(plan, "p", "main=4Gi")
    assert sizes_of(plan, "p") == [4096, 4096]


@pytest.mark.parametrize(
    "spec", [{"limit": "0.3"}, {"pools": {"fast": {"limit": "0.3"}}}], ids=["queue", "pool"]
)
def test_a_growth_waits_for_its_queues_limit(plan, spec):
    plan.add_node("n", 10_240, status={"pool": "fast"})
    plan.add_queue("team", **spec)
    plan.place(member("p", queue="team", memory=2048))
    answer = ask(plan, "p", "main=4Gi")
    assert answer.reason == "OverLimit"
    assert "queue team uses 0.2 of its 0.3" in answer.message
    plan.add_queue("team", limit="0.4")
    plan.run()
    assert (sizes_of(plan, "p"), plan.view.used_by("team")) == ([4096], 400)


def test_a_pod_that_may_not_borrow_grows_only_within_its_guarantee(plan):
    plan.add_node("n", 10_240)
    plan.add_queue("team", guaranteed="0.3")
    plan.place(member("p", queue="team", memory=2048, mark="kai"))
    assert "cannot borrow" in ask(plan, "p", "main=4Gi").message
    ask(plan, "p", "main=3Gi")
    assert sizes_of(plan, "p") == [3072]


def test_a_growth_waits_for_its_namespaces_quota(shared):
    shared.planner.set_caps({"default": [Cap("gpus", names.MEMORY, Measure.MEMORY, (), 9216)]})
    answer = ask(shared, "p", "main=4Gi")
    assert answer.reason == "OverQuota"
    assert "allows 9216 MiB, with 8192 in use, and this would add 2048" in answer.message
    shared.remove("neighbour")
    shared.run()
    assert sizes_of(shared, "p") == [4096]


@pytest.mark.parametrize(
    ("item", "sizes", "words"),
    [
        ({"max": {names.MEMORY: "3Gi"}}, "a=3Gi,b=3Gi", None),
        ({"max": {names.MEMORY: "3Gi"}}, "a=3073Mi", "container a at most 3072 MiB"),
        ({"max": {"nvidia.com/gpumem": "3000"}}, "a=3Gi", "container a at most 3000 MiB"),
        ({"max": {names.MEMORY_PERCENT: "25"}}, "b=3Gi", "container b at most 25% of memory"),
        ({"max": {names.MEMORY_PERCENT: "25"}}, "a=3Gi", None),
        ({"max": {names.MEMORY: "5Gi"}, "type": "Pod"}, "a=4Gi", "the pod at most 5120 MiB"),
        ({"min": {names.MEMORY: "1Gi"}}, "a=512Mi", "container a at least 1024 MiB"),
        ({"max": {names.MEMORY: "1Gi"}}, "a=1536Mi", None),
    ],
)
def test_a_limit_range_bounds_a_resize(plan, item, sizes, words):
    plan.add_node("n", 10_240)
    plan.place(pod("p", container("a", memory=2048), container("b", memory_percent=20)))
    source = msgspec.convert({"spec": {"limits": [item]}}, LimitRange)
    plan.planner.set_limit_ranges({"default": list(resizes.limits_of(source, DEFAULT))})
    answer = ask(plan, "p", sizes)
    assert (names.RESIZE_RECORD in plan.manifests["p"]["metadata"]["annotations"]) == (not words)
    assert words in answer.message if words else answer.reason != "Invalid"


def test_a_growth_waits_while_its_gpu_is_out_of_service(shared):
    shared.add_node("n", cards=gpus("n", 10_240, healthy=False))
    assert "Waiting for its node" in ask(shared, "p", "main=4Gi").message
    shared.add_node("n", 10_240)
    shared.run()
    assert sizes_of(shared, "p") == [4096]


def test_a_growth_leaves_held_room_alone(plan):
    plan.add_node("n", 10_240)
    plan.place(member("p", memory=2048, priority=10))
    plan.place(member("victim", memory=4096))
    plan.place(member("urgent", memory=8192, priority=10))
    assert ask(plan, "p", "main=3Gi").reason == "NoCapacity"
    assert list(plan.settle()) == ["urgent"]
    assert sizes_of(plan, "p") == [2048]


def test_a_growth_leaves_a_starved_pods_fence_alone(plan):
    plan.add_node("n", 10_240)
    plan.place(member("p", memory=4096))
    plan.place(member("large", memory=8192))
    wait(plan, STARVED_AFTER_S)
    assert ask(plan, "p", "main=5Gi").reason == "Fenced"
    plan.remove("large")
    plan.run()
    assert sizes_of(plan, "p") == [5120]


@pytest.mark.parametrize(("priority", "winner"), [(0, "waiter"), (10, "p")])
def test_freed_room_goes_to_a_waiting_pod_unless_the_growth_outranks_it(plan, priority, winner):
    plan.add_node("n", 10_240)
    plan.place(member("p", memory=2048, priority=priority))
    plan.place(member("neighbour", memory=8192))
    plan.place(member("waiter", memory=8192))
    ask(plan, "p", "main=4Gi")
    plan.remove("neighbour")
    assert (list(plan.run()) or ["p"]) == [winner]
    assert sizes_of(plan, "p") == [4096 if winner == "p" else 2048]


def test_a_starved_growth_gets_a_fence_behind_which_its_gpu_drains(shared):
    ask(shared, "p", "main=8Gi")
    wait(shared, STARVED_AFTER_S)
    assert not shared.place(member("small", memory=1024))
    assert "kept for pod default/p, which has waited long" in shared.diagnoses["small"].message
    shared.submit(member("large", memory=4096))
    shared.remove("neighbour")
    assert list(shared.run()) == ["small"]
    assert (sizes_of(shared, "p"), shared.view.fence_count) == ([8192], 0)


@pytest.mark.parametrize("end", ["expires", "is withdrawn", "loses its pod"])
def test_a_growths_fence_ends(shared, end):
    ask(shared, "p", "main=8Gi")
    wait(shared, STARVED_AFTER_S)
    assert shared.view.fence_count == 1
    if end == "expires":
        wait(shared, LIFETIME_S)
    elif end == "is withdrawn":
        ask(shared, "p", "")
    else:
        shared.remove("p")
    assert shared.place(member("small", memory=1024))


@pytest.mark.parametrize(
    ("queue", "start", "has_budget", "grows"),
    [
        pytest.param("owner", 0, True, True, id="the owner"),
        pytest.param("other", 3600, False, True, id="a borrower before the start"),
        pytest.param("other", 3600, True, False, id="one that would not be lent them"),
    ],
)
def test_a_growth_uses_reserved_gpus_as_a_new_pod_would(queue, start, has_budget, grows):
    plan = (calendar := Calendar()).plan
    plan.add_node("n", 10_240)
    plan.add_queue("owner")
    plan.add_queue("other")
    calendar.reserve("friday", queue="owner", gpus=1, start=start, end=7200)
    calendar.run()
    assert calendar.place(member("p", queue=queue, memory=2048))
    calendar.set_budget(1 if has_budget else None, app="p")
    answer = ask(plan, "p", "main=4Gi")
    assert sizes_of(plan, "p") == [4096 if grows else 2048]
    assert (answer.reason == "Reserved") != grows


@pytest.mark.parametrize("status", [0, 403])
def test_the_room_stays_booked_while_its_write_fails(shared, status):
    shared.fail("mark", KubeError(status, "no"))
    ask(shared, "p", "main=4Gi")
    assert not shared.place(pod("late", memory=1024))
    shared.recover()
    wait(shared, 0)
    assert sizes_of(shared, "p") == [4096]


def test_the_room_is_free_again_once_the_write_can_no_longer_land(shared):
    shared.hang("mark")
    ask(shared, "p", "main=4Gi")
    assert not shared.place(pod("late", memory=1024))
    shared.resize("p", "")
    assert list(shared.run()) == ["late"]


@pytest.mark.parametrize("forged", ["no revision", "another GPU"])
def test_an_edit_of_the_slices_that_is_no_resize_frees_nothing(shared, forged):
    ask(shared, "p", "main=4Gi")
    noted = shared.manifests["p"]["metadata"]["annotations"]
    noted[names.SLICES] = noted[names.SLICES].replace(":4096,", ":1,")
    if forged == "another GPU":
        noted[names.SLICES] = noted[names.SLICES].replace("GPU-", "GPU-x")
        noted[names.RESIZE_RECORD] = json.dumps({"v": 1, "uid": "p", "revision": 9})
    ask(shared, "p", "")
    assert not shared.place(pod("late", memory=1024))
