"""What a reservation takes, lends, evicts and says."""

import pytest

from tests.sharing.builders import gang_of, member
from tests.sharing.calendars import Calendar
from tests.support import builders
from vgpu_api.client.failures import KubeError
from vgpu_operator.core.model.reasons import Code

MIB = 1000
FRIDAY = {"queue": "owner", "start": 1000, "end": 2000}


def cluster(*counts, **queues):
    """A node of so many GPUs, and 4 CPUs for each of them."""
    calendar = Calendar()
    for at, count in enumerate(counts):
        calendar.plan.add_node(f"n{at}", *[MIB] * count, allocatable={"cpu": str(4 * count)})
    for name, spec in ({"owner": {}, "other": {}} | queues).items():
        calendar.plan.add_queue(name, **spec)
    return calendar


def whole(name, queue="other", *, gpu=1, grace=30, **fields):
    spec = {"terminationGracePeriodSeconds": grace} | fields.pop("spec", {})
    return member(name, queue=queue, gpu=gpu, spec=spec, **fields)


def on(node):
    return {"nodeSelector": {"kubernetes.io/hostname": node}}


def sizes(calendar, name):
    return {node: len(gpus) for node, gpus in calendar.gpus(name).items()}


def break_gpu(calendar, node, count, uuid):
    cards = builders.gpus(node, *[MIB] * count)
    cards = [card | {"healthy": card["uuid"] != uuid} for card in cards]
    calendar.plan.set_vgpunode(builders.vgpunode(node, cards))
    calendar.run()


# The choice.


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [(2, {"n0": 2}), (3, {"n1": 3}), (8, {"n2": 8}), (10, {"n0": 2, "n2": 8})],
)
def test_it_takes_the_fewest_nodes_and_among_those_the_tightest(gpus, expected):
    calendar = cluster(2, 4, 8)
    calendar.reserve("r", gpus=gpus, **FRIDAY)
    calendar.run()
    assert (calendar.state("r"), sizes(calendar, "r")) == (
        ("Scheduled", f"{gpus}/{gpus}"),
        expected,
    )


def test_it_prefers_gpus_on_which_nobody_has_to_be_evicted():
    calendar = cluster(2, 2)
    calendar.place(whole("busy", spec=on("n0")))
    calendar.reserve("r", gpus=2, **FRIDAY)
    calendar.run()
    assert sizes(calendar, "r") == {"n1": 2}


def test_it_keeps_to_its_pool_and_its_selector():
    calendar = cluster(2)
    calendar.plan.add_node("fast", MIB, MIB, MIB, status={"pool": "h100"})
    calendar.plan.add_node("west", MIB, MIB, MIB, labels={"zone": "west"})
    calendar.reserve("pooled", gpus=2, pool="h100", **FRIDAY)
    calendar.reserve("zoned", gpus=2, nodeSelector={"matchLabels": {"zone": "west"}}, **FRIDAY)
    calendar.run()
    assert (sizes(calendar, "pooled"), sizes(calendar, "zoned")) == ({"fast": 2}, {"west": 2})


def test_its_pool_may_be_written_in_any_case_as_a_pods_may():
    calendar = cluster(2)
    calendar.plan.add_node("fast", MIB, status={"pool": "h100"})
    calendar.reserve("r", gpus=1, pool="H100", **FRIDAY)
    calendar.run()
    assert sizes(calendar, "r") == {"fast": 1}


def test_one_that_is_too_large_keeps_nothing_until_a_node_is_added():
    calendar = cluster(2)
    calendar.reserve("r", queue="owner", gpus=3, end=2000)
    assert calendar.place(whole("stranger"))
    assert (calendar.state("r"), calendar.gpus("r")) == (("Short", "TooFewGPUs"), {})
    assert [(event.reason, event.warning) for event in calendar.events] == [("Short", True)]
    calendar.plan.add_node("new", MIB, MIB)
    calendar.wait_until(2)
    assert (calendar.state("r"), calendar.plan.evicted) == (("Active", "3/3"), [])


def test_two_share_gpus_only_if_they_do_not_overlap():
    calendar = cluster(2)
    calendar.reserve("first", gpus=2, **FRIDAY)
    calendar.reserve("after", queue="other", gpus=2, start=2000, end=3000)
    calendar.reserve("during", queue="other", gpus=1, start=1500, end=1600)
    calendar.run()
    assert calendar.gpus("first") == calendar.gpus("after") != {}
    assert calendar.state("during") == ("Short", "Overlap")
    assert "first" in calendar.status("during")["message"]
    calendar.cancel("first")
    calendar.run()
    assert calendar.state("during") == ("Scheduled", "1/1")


def test_reservations_fit_the_limits_above_their_queue_at_every_moment():
    calendar = cluster(8, org={"limit": 4}, owner={"parent": "org"}, other={"parent": "org"})
    calendar.reserve("morning", queue="other", gpus=2, start=1000, end=1500)
    calendar.reserve("evening", queue="other", gpus=2, start=1500, end=2000)
    calendar.reserve("r", gpus=3, **FRIDAY)
    calendar.run()
    assert (calendar.state("r"), calendar.gpus("r")) == (("Short", "OverLimit"), {})
    calendar.reserve("r", gpus=2)
    calendar.run()
    assert calendar.state("r") == ("Scheduled", "2/2")


def test_a_pools_limit_holds_too():
    calendar = cluster(owner={"pools": {"h100": {"limit": 1}}})
    calendar.plan.add_node("fast", MIB, MIB, status={"pool": "h100"})
    calendar.reserve("r", gpus=2, **FRIDAY)
    calendar.run()
    assert calendar.state("r") == ("Short", "OverLimit")
    calendar.plan.add_node("slow", MIB, MIB, MIB)
    calendar.wait_until(2)
    assert calendar.state("r") == ("Scheduled", "2/2")


def test_it_waits_for_its_queue_and_outlasts_a_slip():
    calendar = cluster(2)
    calendar.reserve("r", gpus=2, **FRIDAY | {"queue": "late"})
    calendar.run()
    assert (calendar.state("r"), calendar.gpus("r")) == (("Short", "QueueMissing"), {})
    calendar.plan.add_queue("late")
    calendar.run()
    assert calendar.state("r") == ("Scheduled", "2/2")
    calendar.plan.remove_queue("late")
    calendar.run()
    assert (calendar.state("r"), sizes(calendar, "r")) == (("Short", "QueueMissing"), {"n0": 2})


def protected(calendar, kind):
    """A pod that a reservation could not count on evicting."""
    queues = {"covered": {"guaranteed": 1}, "young": {"minRuntime": "1h"}}
    calendar.plan.add_queue("other", **queues.get(kind, {}))
    if kind == "budget":
        calendar.set_budget(1, app="safe")
    return whole("safe", mark="volcano" if kind == "marked" else None)


PROTECTIONS = {
    "covered": "covered by its queue's guarantee",
    "marked": "non-preemptible",
    "young": "minRuntime",
    "budget": "disruption budget",
}


@pytest.mark.parametrize(("kind", "words"), PROTECTIONS.items())
def test_protected_work_makes_it_short_until_that_ends(kind, words):
    calendar = cluster(2)
    calendar.place(protected(calendar, kind))
    calendar.reserve("r", gpus=2, **FRIDAY)
    calendar.run()
    assert calendar.state("r") == ("Short", "ProtectedWork")
    assert words in calendar.status("r")["message"]
    calendar.wait_until(1100)
    calendar.plan.remove("safe")
    calendar.wait_until(1102)
    assert (calendar.state("r"), calendar.plan.evicted) == (("Active", "2/2"), [])


def test_protected_work_that_has_its_cpu_makes_it_choose_another_node():
    calendar = cluster(2, 4)
    calendar.place(whole("hog", mark="volcano", cpu=6, spec=on("n0")))
    calendar.reserve("r", gpus=1, **FRIDAY)
    calendar.run()
    assert sizes(calendar, "r") == {"n1": 1}


# Lending.


def test_each_borrower_is_evicted_when_its_grace_period_makes_it_time():
    calendar = cluster(2)
    calendar.reserve("r", gpus=2, **FRIDAY)
    assert len(calendar.place(whole("quick", grace=10), whole("slow", grace=300))) == 2
    assert calendar.status("r")["lent"] == "2"
    for time, evicted in (694, []), (695, ["slow"]), (984, ["slow"]), (985, ["slow", "quick"]):
        calendar.wait_until(time)
        assert calendar.plan.evicted == evicted, time
    calendar.wait_until(1000)
    assert calendar.state("r") == ("Clearing", "2/2")
    calendar.reap()
    assert calendar.state("r") == ("Active", "2/2")
    assert [event.reason for event in calendar.events] == ["Scheduled", "Clearing", "Active"]


@pytest.mark.parametrize(("kind", "words"), PROTECTIONS.items())
def test_a_pod_that_it_could_not_evict_is_not_lent_them_and_is_told_why(kind, words):
    calendar = cluster(1)
    calendar.reserve("r", gpus=1, **FRIDAY)
    assert not calendar.place(protected(calendar, kind))
    diagnosis = calendar.plan.diagnoses["safe"]
    assert diagnosis.code is Code.RESERVED
    assert "Reservation r " in diagnosis.message
    assert words in diagnosis.message
    assert list(calendar.wait_until(1999)) == []
    assert list(calendar.wait_until(2000)) == ["safe"]


def test_a_pod_is_lent_them_once_its_budget_is_gone():
    calendar = cluster(1)
    calendar.reserve("r", gpus=1, **FRIDAY)
    assert not calendar.place(protected(calendar, "budget"))
    calendar.set_budget(None, app="safe")
    assert calendar.wait_until(2)


def test_a_pod_is_lent_them_only_if_it_can_be_gone_in_time():
    calendar = cluster(2, other={"minRuntime": "10m"})
    calendar.reserve("r", gpus=2, **FRIDAY)
    assert list(calendar.place(whole("slow", grace=1000), whole("quick"))) == ["quick"]
    calendar.wait_until(400)
    assert not calendar.place(whole("late"))
    calendar.wait_until(970)
    assert calendar.plan.evicted == ["quick"]


def test_a_stranger_takes_other_gpus_before_it_borrows():
    calendar = cluster(1, 2)
    calendar.reserve("r", gpus=1, **FRIDAY)
    assert {each.node for each in calendar.place(whole("a"), whole("b")).values()} == {"n1"}


def test_a_gang_goes_whole_and_a_new_leader_finishes_that():
    calendar = cluster(1, 1)
    calendar.reserve("r", gpus=1, **FRIDAY)
    assert len(calendar.place(*gang_of("g", 2, queue="other", gpu=1))) == 2
    outside = next(n for n, it in calendar.plan.view.allocations.items() if it.node == "n1")
    calendar.plan.hang("evict", outside)
    calendar.wait_until(970)
    assert len(calendar.plan.evicted) == 1
    calendar.fail_over()
    calendar.wait_until(1100)
    assert sorted(calendar.plan.terminating) == ["g0", "g1"]


def test_a_borrower_that_becomes_covered_makes_it_move():
    calendar = cluster(1, 1, other={"guaranteed": 1})
    calendar.place(whole("old", spec=on("n1")))
    calendar.reserve("r", gpus=1, **FRIDAY)
    assert calendar.place(whole("new"))["new"].node == "n0"
    calendar.plan.remove("old")
    calendar.wait_until(1000)
    assert (sizes(calendar, "r"), calendar.plan.evicted) == ({"n1": 1}, [])


def test_a_budget_that_comes_later_is_reported_at_once_and_is_obeyed():
    calendar = cluster(1)
    calendar.reserve("r", gpus=1, **FRIDAY)
    calendar.place(whole("safe"))
    calendar.set_budget(0, app="safe")
    calendar.wait_until(2)
    assert calendar.state("r") == ("Short", "ProtectedWork")
    calendar.wait_until(1100)
    assert calendar.plan.evicted == []
    calendar.set_budget(1, app="safe")
    calendar.wait_until(1102)
    assert calendar.plan.evicted == ["safe"]


def test_a_strangers_hold_is_dropped_before_the_start():
    calendar = cluster(1)
    calendar.reserve("r", gpus=1, **FRIDAY)
    calendar.place(whole("low", grace=0))
    calendar.wait_until(950)
    calendar.place(whole("high", priority=1))
    assert calendar.plan.view.nominations
    calendar.wait_until(970)
    assert not calendar.reap()
    assert calendar.plan.diagnoses["high"].code is Code.RESERVED


def test_a_borrower_whose_bind_lands_late_is_evicted():
    calendar = cluster(1)
    calendar.reserve("r", gpus=1, **FRIDAY)
    calendar.plan.fail("bind", KubeError(503, "unavailable"))
    calendar.place(whole("late"))
    calendar.wait_until(970)
    calendar.plan.recover()
    calendar.wait_until(1100)
    assert "nodeName" not in calendar.plan.manifests["late"]["spec"] or calendar.plan.evicted


# While it lasts.


def test_the_owner_prefers_its_gpus_and_its_pods_outlast_the_end():
    calendar = cluster(1, 4, team={"parent": "owner"})
    calendar.reserve("r", queue="owner", gpus=2, end=100)
    calendar.run()
    placed = calendar.place(*gang_of("g", 3, queue="team", gpu=1))
    assert {uuid for each in placed.values() for uuid in each.loads} > calendar.gpus("r")["n1"]
    assert calendar.status("r")["used"] == "2"
    calendar.wait_until(100)
    assert (calendar.state("r"), calendar.plan.evicted) == (("Ended", "0/2"), [])
    assert set(calendar.plan.view.allocations) == set(placed)


def test_the_owner_prefers_its_gpus_even_to_its_guarantee_in_another_pool():
    calendar = cluster(owner={"pools": {"t4": {"guaranteed": 1}, "h100": {}}})
    for pool in "t4", "h100":
        calendar.plan.add_node(pool, MIB, status={"pool": pool})
    calendar.reserve("r", queue="owner", gpus=1, pool="h100", end=100)
    assert calendar.place(whole("own", "owner"))["own"].node == "h100"


def test_the_owners_pods_count_against_its_limit():
    calendar = cluster(1, 2, owner={"limit": 2})
    calendar.place(whole("outside", "owner", spec=on("n0")))
    calendar.reserve("r", queue="owner", gpus=2, end=100)
    assert list(calendar.place(whole("a", "owner"), whole("b", "owner"))) == ["a"]
    assert calendar.plan.diagnoses["b"].code is Code.OVER_LIMIT


def test_the_owners_gang_is_not_reclaimed_until_the_end():
    calendar = cluster(1, 1, other={"guaranteed": 1})
    calendar.reserve("r", queue="owner", gpus=1, end=100)
    calendar.place(*gang_of("g", 2, queue="owner", gpu=1))
    calendar.place(whole("claimant"))
    calendar.wait_until(99)
    assert calendar.plan.evicted == []
    calendar.wait_until(100)
    assert sorted(calendar.plan.evicted) == ["g0", "g1"]


def test_priority_still_counts_within_the_owners_queue():
    calendar = cluster(1)
    calendar.reserve("r", queue="owner", gpus=1, end=100)
    calendar.place(whole("low", "owner"))
    calendar.place(whole("high", "owner", priority=1))
    assert list(calendar.reap()) == ["high"]


def test_its_share_of_cpu_is_kept_and_is_counted_once():
    calendar = cluster(2)
    calendar.reserve("r", queue="owner", gpus=1, end=100)
    assert not calendar.place(whole("hog", cpu=5))
    assert calendar.plan.diagnoses["hog"].code is Code.RESERVED
    assert list(calendar.place(whole("own", "owner", cpu=4))) == ["own"]
    assert list(calendar.place(whole("modest", cpu=4))) == ["modest"]


def test_a_borrower_of_only_its_cpu_is_evicted_too_but_no_more_than_it_takes():
    calendar = cluster(2)
    calendar.reserve("r", gpus=1, **FRIDAY)
    pods = [member(f"cpu{at}", queue="other", cpu=2, priority=at) for at in range(3)]
    assert len(calendar.place(*pods)) == 3
    calendar.wait_until(1000)
    assert calendar.plan.evicted == ["cpu0"]


def test_the_next_reservation_neither_shuts_the_owner_out_nor_evicts_it_early():
    calendar = cluster(1)
    calendar.reserve("first", queue="owner", gpus=1, end=1000)
    calendar.reserve("next", queue="other", gpus=1, start=1000, end=2000)
    assert calendar.place(whole("own", "owner", grace=5000))
    calendar.wait_until(999)
    assert calendar.plan.evicted == []
    calendar.wait_until(1000)
    assert calendar.plan.evicted == ["own"]


def test_a_starved_owner_gets_a_fence_on_its_own_gpus():
    calendar = cluster(1)
    calendar.reserve("r", queue="owner", gpus=1, end=2000)
    calendar.place(whole("small", "owner", memory=100), whole("large", "owner"))
    calendar.wait_until(310)
    assert not calendar.place(whole("another", "owner", memory=100))


# Changes.


def test_a_failed_gpu_is_replaced_or_else_missed():
    calendar = cluster(2, 1)
    calendar.reserve("r", queue="owner", gpus=2, end=2000)
    calendar.run()
    calendar.place(whole("stranger"))
    break_gpu(calendar, "n0", 2, min(calendar.gpus("r")["n0"]))
    assert (sizes(calendar, "r"), calendar.plan.evicted) == ({"n0": 1, "n1": 1}, ["stranger"])
    calendar.reap()
    calendar.plan.planner.set_node("n1", None)
    calendar.run()
    assert (calendar.state("r"), calendar.status("r")["gpus"]) == (("Short", "TooFewGPUs"), "1/2")


def test_before_its_start_a_failure_moves_it_to_one_node_again():
    calendar = cluster(2, 2)
    calendar.reserve("r", gpus=2, **FRIDAY)
    calendar.run()
    break_gpu(calendar, "n0", 2, min(calendar.gpus("r")["n0"]))
    assert sizes(calendar, "r") == {"n1": 2}


def test_a_node_that_is_not_ready_is_given_a_minute():
    calendar = cluster(1, 1)
    calendar.reserve("r", queue="owner", gpus=1, end=2000)
    calendar.run()
    taint = {"key": "node.kubernetes.io/unreachable", "effect": "NoSchedule"}
    calendar.plan.add_node("n0", MIB, spec={"taints": [taint]})
    calendar.wait_until(59)
    assert sizes(calendar, "r") == {"n0": 1}
    calendar.wait_until(60)
    assert sizes(calendar, "r") == {"n1": 1}


def test_a_new_leader_keeps_the_choice_and_nobody_is_evicted_before_it_is_recorded():
    calendar = cluster(1, 1)
    calendar.place(whole("a"), whole("b"))
    calendar.writes_status = False
    calendar.reserve("r", queue="owner", gpus=1, end=2000)
    calendar.wait_until(10)
    assert calendar.plan.evicted == []
    calendar.writes_status = True
    calendar.plan.hang("evict")
    calendar.run()
    [chosen] = calendar.gpus("r")
    [free] = (n for n, it in calendar.plan.manifests.items() if it["spec"]["nodeName"] != chosen)
    calendar.plan.remove(free)
    calendar.fail_over()
    calendar.run()
    assert (list(calendar.gpus("r")), len(calendar.plan.evicted)) == ([chosen], 1)


def test_a_smaller_one_keeps_the_gpus_that_its_owner_uses():
    calendar = cluster(1, 1)
    calendar.reserve("r", queue="owner", gpus=2, end=2000)
    calendar.place(whole("own", "owner", spec=on("n1")))
    assert not calendar.place(whole("stranger"))
    calendar.reserve("r", gpus=1)
    assert calendar.run()["stranger"].node == "n0"


@pytest.mark.parametrize("fails_over", [False, True])
def test_an_edit_displaces_no_other_reservation(fails_over):
    calendar = cluster(1)
    calendar.reserve("older", gpus=1, **FRIDAY)
    calendar.reserve("newer", queue="other", gpus=1, start=2000, end=3000)
    calendar.run()
    calendar.reserve("older", end=2500)
    if fails_over:
        calendar.fail_over()
    calendar.run()
    assert calendar.state("older") == ("Short", "Overlap")
    assert calendar.state("newer") == ("Scheduled", "1/1")


def test_deleting_it_opens_the_room_and_spares_those_not_yet_evicted():
    calendar = cluster(2)
    calendar.place(whole("borrower"))
    calendar.plan.fail("evict", KubeError(429, "too many requests"))
    calendar.reserve("r", queue="owner", gpus=2, end=2000)
    assert not calendar.place(whole("waiting"))
    calendar.cancel("r")
    calendar.plan.recover()
    assert list(calendar.wait_until(60)) == ["waiting"]
    assert (calendar.plan.evicted, calendar.plan.view.is_victim("borrower")) == ([], False)


def test_one_that_has_ended_or_cannot_be_read_harms_nothing():
    calendar = cluster(2)
    calendar.reserve("past", queue="owner", gpus=2, end=-10)
    calendar.reserve("odd", queue="owner", gpus=2, end="Friday")
    calendar.reserve("good", queue="owner", gpus=1, end=2000)
    assert calendar.place(whole("stranger"))
    states = [calendar.state(name) for name in ("past", "odd", "good")]
    assert states == [("Ended", "0/2"), ("Short", "Invalid"), ("Active", "1/1")]


def test_once_none_is_left_the_planner_does_no_work_for_them():
    calendar = cluster(1)
    listeners = list(calendar.plan.planner._cache.listeners)
    calendar.reserve("r", queue="owner", gpus=1, end=10)
    calendar.wait_until(100)
    assert calendar.plan.planner._cache.listeners == listeners
    assert calendar.plan.planner.due == float("inf")
