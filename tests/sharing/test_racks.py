"""Gangs that require or prefer one rack or zone. On virtual time."""

import collections

import pytest

from tests.sharing.builders import annotated, apart, gang_of, member
from tests.sharing.calendars import Calendar
from tests.sharing.test_owners import owned, owner
from tests.support import builders
from tests.support.planning import Plan
from vgpu_api import names
from vgpu_api.errors import InvalidError
from vgpu_operator.core.model.reasons import Code, Eviction
from vgpu_operator.core.placement.packing.policy import BEST_FIT
from vgpu_operator.core.preemption import domain_victims, victims

REQUIRED, PREFERRED = names.GANG_TOPOLOGY, names.GANG_TOPOLOGY_PREFERRED
ONE_RACK, FEW_RACKS = {REQUIRED: "rack"}, {PREFERRED: "rack"}


def add_racks(plan, gpus=1, **sizes):
    """Rack `a` has the nodes a0, a1 and so on. A name of two letters begins with its zone's."""
    for rack, size in sizes.items():
        for number in range(size):
            labels = {"rack": rack[-1], "zone": rack[0]}
            plan.add_node(f"{rack}{number}", *[1000] * gpus, labels=labels)


def racked(count, keys=ONE_RACK, name="g", **fields):
    return annotated(gang_of(name, count, **fields or {"gpu": 1}), keys)


def fill(plan, *nodes, **fields):
    for node in nodes:
        spec = {"nodeSelector": {"kubernetes.io/hostname": node}}
        assert plan.place(member(f"on-{node}", spec=spec, **{"gpu": 1} | fields))


def racks_of(placed):
    return collections.Counter(each.node.rstrip("0123456789") for each in placed.values())


@pytest.fixture(params=["exact", "greedy"])
def search(request, monkeypatch):
    if request.param == "greedy":
        monkeypatch.setattr(victims, "_MOST_UNITS_FOR_EXACT", -1)


@pytest.mark.parametrize("keys", [ONE_RACK, FEW_RACKS])
def test_a_gang_takes_the_tightest_rack_that_holds_it(plan, keys):
    add_racks(plan, a=6, b=2, c=5, d=4)
    fill(plan, "c0", "c1")
    for number in range(3):
        plan.add_node(f"unlabelled{number}", 1000)
    plan.submit(*racked(3, keys))
    assert racks_of(plan.run()) == {"c": 3}


def test_a_rack_that_holds_it_only_by_count_is_passed_over(plan):
    add_racks(plan, a=2, b=3)
    plan.submit(
        *annotated(
            [member(f"g{n}", gang="g", size=3, memory=m) for n, m in enumerate([600, 700, 800])],
            ONE_RACK,
        )
    )
    assert racks_of(plan.run()) == {"b": 3}


def test_pods_that_go_one_to_a_node_count_nodes_and_not_gpus(plan):
    add_racks(plan, gpus=8, a=2)
    add_racks(plan, gpus=1, b=4)
    plan.submit(*racked(3, FEW_RACKS, gpu=1, spec=apart(names.GANG, "g")))
    assert racks_of(plan.run()) == {"b": 3}


def test_a_wish_that_no_rack_meets_takes_the_fewest_and_ends_with_the_tightest(plan):
    add_racks(plan, a=1, b=4, c=2, d=3, e=1)
    plan.submit(*racked(6, FEW_RACKS))
    assert racks_of(plan.run()) == {"b": 4, "c": 2}


def test_a_wish_uses_nodes_without_the_label_only_where_it_must(plan):
    add_racks(plan, a=2, b=1)
    for number in range(4):
        plan.add_node(f"unlabelled{number}", 1000)
    plan.submit(*racked(3, FEW_RACKS))
    assert racks_of(plan.run()) == {"a": 2, "b": 1}
    plan.submit(*racked(3, FEW_RACKS, name="h"))
    assert racks_of(plan.run()) == {"unlabelled": 3}


def test_a_required_zone_is_the_one_with_the_fewest_racks_although_names_repeat(plan):
    add_racks(plan, xa=2, xb=2, ya=1, yb=4, za=3, zb=3)
    plan.submit(*racked(4, {REQUIRED: "zone", PREFERRED: "rack"}))
    assert racks_of(plan.run()) == {"yb": 4}
    plan.submit(*racked(5, {REQUIRED: "zone", PREFERRED: "rack"}, name="h"))
    assert racks_of(plan.run()).keys() == {"za", "zb"}


@pytest.mark.usefixtures("search")
def test_a_wish_evicts_nobody(plan):
    add_racks(plan, a=2, b=2)
    fill(plan, "a0", "b0")
    plan.submit(*racked(2, FEW_RACKS, gpu=1, priority=9))
    assert (racks_of(plan.settle()), plan.evicted) == ({"a": 1, "b": 1}, [])


@pytest.mark.usefixtures("search")
@pytest.mark.parametrize(("priority", "racks"), [(0, {"a": 2}), (1, {"a": 1, "b": 1})])
def test_a_wish_chooses_only_among_victims_that_cost_the_same(plan, priority, racks):
    add_racks(plan, a=2, b=1)
    fill(plan, "a0", priority=priority)
    fill(plan, "a1", "b0")
    plan.submit(*racked(2, FEW_RACKS, gpu=1, priority=9))
    assert (racks_of(plan.settle()), len(plan.evicted)) == (racks, 2)


@pytest.mark.usefixtures("search")
def test_victims_come_from_the_rack_with_the_earliest_tier_and_then_the_least_loss(plan):
    add_racks(plan, a=3, b=3, c=3, d=3)
    fill(plan, "a0", priority=5)
    fill(plan, "b0", "b1", "b2", "c0", "c1", "d0", "d1", "d2")
    plan.submit(*racked(3, gpu=1, priority=9))
    assert racks_of(plan.settle()) == {"c": 3}
    assert sorted(plan.evicted) == ["on-c0", "on-c1"]


@pytest.mark.parametrize("limits", [{"gpu": 2}, {"gpu": 1}, {"memory": 500, "cores": 50}])
def test_one_search_finds_the_cheapest_of_many_racks(plan, monkeypatch, limits):
    monkeypatch.setattr(domain_victims, "_MOST_COMPARED", 1)
    add_racks(plan, gpus=2, **dict.fromkeys("abcdefgh", 2))
    fill(plan, *(f"{rack}{n}" for rack in "abcdegh" for n in (0, 1)), "f0", gpu=2)
    count = 4 // limits["gpu"] if "gpu" in limits else 8
    plan.submit(*racked(count, priority=9, **limits))
    assert (racks_of(plan.settle()), plan.evicted) == ({"f": count}, ["on-f0"])


def test_victims_are_found_for_cpu_in_the_rack_that_has_gpus_to_spare(plan):
    add_racks(plan, gpus=2, a=2, b=2)
    fill(plan, "a0", "a1", cpu=64, priority=9)
    fill(plan, "b0", "b1", cpu=64)
    plan.submit(*racked(2, gpu=1, cpu=8, priority=5))
    assert racks_of(plan.settle()) == {"b": 2}


def test_a_hold_binds_sooner_only_in_a_whole_rack(plan):
    add_racks(plan, a=2, b=2, c=1)
    fill(plan, "a0", "a1")
    fill(plan, "b0", "b1", "c0", priority=9)
    plan.submit(*racked(2, gpu=1, priority=5))
    plan.run()
    plan.remove("on-c0")
    plan.remove("on-b0")
    assert not plan.run()
    plan.remove("on-b1")
    assert racks_of(plan.run()) == {"b": 2}


@pytest.mark.parametrize("fails_over", [False, True])
def test_a_hold_is_dropped_when_one_of_its_nodes_moves_to_another_rack(plan, fails_over):
    add_racks(plan, a=2)
    fill(plan, "a0", "a1")
    plan.submit(*racked(2, gpu=1, priority=5))
    plan.run()
    plan.add_node("a1", 1000, labels={"rack": "b"})
    plan = plan.successor() if fails_over else plan
    assert not plan.settle()
    assert not plan.view.nominations


@pytest.mark.parametrize("keys", [ONE_RACK, FEW_RACKS])
def test_a_core_goes_where_its_surplus_can_follow(plan, keys):
    add_racks(plan, a=2, b=4, c=6)
    plan.submit(*racked(4, keys, size=2, gpu=1))
    assert racks_of(plan.run()) == {"b": 4}


def test_a_core_takes_the_roomiest_rack_where_its_surplus_fits_none(plan):
    add_racks(plan, a=2, b=3)
    plan.submit(*racked(5, size=2, gpu=1))
    assert racks_of(plan.run()) == {"b": 3}
    assert "beside its gang, which is in rack=b" in plan.diagnoses["g4"].message


def test_a_core_leaves_room_for_the_pods_that_its_job_has_not_made_yet(plan):
    add_racks(plan, a=1, b=3, c=4)
    plan.add_owner(job := owner("Job", "job", {"parallelism": 3}))
    plan.submit(owned(racked(1)[0], job))
    assert racks_of(plan.run()) == {"b": 1}


def in_order_of_a_stateful_set(plan, count, **limits):
    plan.add_owner(made_by := owner("StatefulSet", "s", {"podManagementPolicy": "OrderedReady"}))
    pods = enumerate(racked(count, **limits))
    return [owned(pod, made_by, {"apps.kubernetes.io/pod-index": str(n)}) for n, pod in pods]


def test_a_first_wave_waits_for_the_only_rack_that_could_hold_the_later_ones(plan):
    add_racks(plan, a=1, b=3)
    fill(plan, "b0", "b1", "b2")
    first, *later = in_order_of_a_stateful_set(plan, 3)
    assert not plan.place(first)
    assert "large enough for 2 more pods" in plan.diagnoses["g0"].message
    for node in "b0", "b1", "b2":
        plan.remove(f"on-{node}")
    assert racks_of(plan.run()) == {"b": 1}
    assert [plan.place(pod).node[0] for pod in later] == ["b", "b"]


def test_a_leader_without_gpus_takes_the_rack_with_the_most_idle_gpus(plan):
    add_racks(plan, a=1, b=3, c=2)
    assert plan.place(in_order_of_a_stateful_set(plan, 3, cpu=1)[0]).node[0] == "b"


@pytest.mark.parametrize("fails_over", [False, True])
def test_a_replacement_waits_for_its_gangs_rack(plan, fails_over):
    add_racks(plan, a=2, b=3)
    plan.submit(*racked(2))
    node = plan.run()["g1"].node
    plan.remove("g1")
    plan.add_node(node, 1000, labels={"rack": "a"}, spec={"unschedulable": True})
    plan = plan.successor() if fails_over else plan
    assert not plan.place(member("again", gang="g", size=2, gpu=1))
    plan.add_node("a9", 1000, labels={"rack": "a"})
    assert plan.run()["again"].node == "a9"


def test_a_gang_is_free_to_move_once_its_last_member_has_gone(plan):
    add_racks(plan, a=1)
    plan.submit(*racked(2, size=1, gpu=1))
    assert plan.run().keys() == {"g0"}
    add_racks(plan, b=1)
    assert not plan.run()
    plan.terminate("g0")
    assert plan.run()["g1"].node == "b0"


def test_a_victim_that_may_be_spared_keeps_its_gang_in_its_rack(plan):
    add_racks(plan, a=1)
    plan.submit(*racked(2, size=1, gpu=1))
    plan.run()
    plan.hang("evict")
    plan.place(member("urgent", priority=9, gpu=1, spec={"nodeSelector": {"rack": "a"}}))
    assert plan.view.is_victim("g0")
    add_racks(plan, b=1)
    assert not plan.run()


def test_a_starved_gang_fences_the_rack_with_the_least_to_drain(plan):
    add_racks(plan, a=2, b=2, c=1)
    fill(plan, "a0", "a1", "b0", gpu=1, memory=600)
    plan.submit(*racked(2))
    plan.run()
    plan.now += 300
    plan.run()
    assert [node for node in plan.view.nodes if plan.view.fences_on(node)] == ["b0", "b1"]
    plan.remove("on-b0")
    assert racks_of(plan.run()) == {"b": 2}


def test_a_gang_that_fits_the_cluster_but_no_rack_says_so_until_a_node_is_relabelled(plan):
    add_racks(plan, a=2, b=3)
    fill(plan, "b0")
    plan.add_node("spare", 1000)
    plan.submit(*racked(3))
    assert not plan.run()
    diagnosis = plan.diagnoses["g0"]
    assert (diagnosis.code, diagnosis.eviction) == (Code.FRAGMENTED, Eviction.NO_LEGAL_VICTIMS)
    assert diagnosis.message == (
        "Does not fit now. Its gang needs one domain of rack, and fits only across several. "
        "The closest is rack=a: 2 of the 3 pods that its gang needs fit, and for g2: 2 nodes "
        "without enough GPU room (wants a whole GPU; every GPU is fully booked, out of slots, "
        "unhealthy or cordoned); 3 nodes outside the domain of its gang; 1 node without the "
        "label rack."
    )
    plan.add_node("spare", 1000, labels={"rack": "a"})
    assert racks_of(plan.run()) == {"a": 2, "spare": 1}


def test_room_in_another_rack_than_the_closest_wakes_it(plan):
    add_racks(plan, a=3, b=3)
    fill(plan, "a0", "b0", "b1")
    plan.submit(*racked(3))
    plan.run()
    plan.remove("on-b0")
    plan.remove("on-b1")
    assert racks_of(plan.run()) == {"b": 3}


@pytest.mark.parametrize(
    ("key", "words"),
    [("rack", "The closest is rack=b: 3 of the 4"), ("row", "without the label row")],
)
def test_a_gang_larger_than_every_rack_can_never_fit(plan, key, words):
    add_racks(plan, a=2, b=3)
    plan.submit(*racked(4, {REQUIRED: key}))
    assert not plan.run()
    assert plan.diagnoses["g0"].code is Code.NEVER_FITS
    assert words in plan.diagnoses["g0"].message


def test_members_that_disagree_wait_and_are_told(plan):
    add_racks(plan, a=2)
    first, second = racked(2)
    plan.submit(first, *annotated([second], {REQUIRED: "zone"}))
    assert not plan.run()
    assert "disagree on vgpu.io/gang-topology: some have rack" in plan.diagnoses["g0"].message
    plan.submit(*annotated([second], ONE_RACK))
    assert len(plan.run()) == 2


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        (builders.pod("p", annotations=ONE_RACK, gpu=1), "gang-topology needs a gang"),
        (builders.pod("p", annotations=FEW_RACKS, gpu=1), "preferred needs a gang"),
        (racked(1, {REQUIRED: "rack=a"})[0], "write the key of a node label"),
        (racked(1, {"vgpu.io/gang-topolgy": "rack"})[0], "did you mean the annotation"),
    ],
)
def test_an_annotation_that_cannot_be_used_is_refused_with_a_cure(plan, manifest, words):
    with pytest.raises(InvalidError, match=words):
        plan.submit(manifest)


def gpus_of(placed):
    return sorted(
        collections.Counter(gpu for each in placed.values() for gpu in each.loads).values()
    )


@pytest.mark.parametrize("size", [1, 4])
def test_a_gangs_slices_share_a_gpu_only_where_they_must(plan, size):
    add_racks(plan, gpus=2, a=2)
    plan.submit(*gang_of("g", 4, size=size, memory=200))
    assert gpus_of(plan.run()) == [1] * 4
    assert plan.place(member("fifth", gang="g", size=size, memory=200))


def test_a_gangs_slices_still_fill_other_pods_gpus_first(plan):
    add_racks(plan, gpus=4, a=1)
    used = {gpu for name in "xy" for gpu in plan.place(member(name, memory=600)).loads}
    plan.submit(*gang_of("g", 2, memory=200))
    assert {gpu for each in plan.run().values() for gpu in each.loads} == used


def test_a_large_gang_of_unlike_slices_is_packed_where_spreading_would_not_fit():
    plan = Plan(BEST_FIT)
    add_racks(plan, gpus=4, a=5)
    sizes = [500] * 20 + [333] * 30
    plan.submit(*(member(f"g{n}", gang="g", size=50, memory=m) for n, m in enumerate(sizes)))
    assert len(plan.run()) == 50


def test_the_nodes_of_other_racks_are_not_said_to_fit_a_replacement(plan):
    add_racks(plan, a=1)
    plan.submit(*(gang := racked(2, size=1, gpu=1)))
    assert plan.run().keys() == {"g0"}
    add_racks(plan, b=1)
    assert not plan.run()
    assert not plan.feasible(gang[1])


def add_pooled_racks(plan, **pools):
    """Each rack has one node with one GPU for each letter, which names its pool."""
    for rack, letters in pools.items():
        for number, pool in enumerate(letters):
            plan.add_node(f"{rack}{number}", 1000, labels={"rack": rack}, status={"pool": pool})


@pytest.mark.parametrize("keys", [ONE_RACK, FEW_RACKS])
def test_a_roomy_rack_within_its_guarantee_goes_before_a_tight_one_that_it_would_borrow(plan, keys):
    plan.add_queue("q", pools={"h": {"guaranteed": 2}, "t": {"guaranteed": 0}})
    add_pooled_racks(plan, a="tt", b="hhh", c="h")
    plan.submit(*racked(2, keys, gpu=1, queue="q"))
    assert racks_of(plan.run()) == {"b": 2}


@pytest.mark.usefixtures("search")
@pytest.mark.parametrize(("owed", "rack"), [({"h": 2}, "b"), ({"h": 1, "t": 1}, "c")])
def test_a_gang_reclaims_the_rack_that_has_the_kinds_that_it_is_owed(plan, owed, rack):
    plan.add_queue("q", pools={pool: {"guaranteed": owed.get(pool, 0)} for pool in "ht"})
    add_pooled_racks(plan, a="tt", b="hh", c="ht")
    fill(plan, "a0", "a1", "b0", "b1", "c0", "c1")
    plan.submit(*racked(2, gpu=1, queue="q"))
    assert racks_of(plan.settle()) == {rack: 2}
    assert sorted(plan.evicted) == [f"on-{rack}0", f"on-{rack}1"]


@pytest.mark.parametrize("keys", [ONE_RACK, FEW_RACKS])
def test_a_reserved_rack_draws_its_owners_gang_and_keeps_out_a_strangers(keys):
    plan = (calendar := Calendar()).plan
    plan.add_queue("q")
    add_racks(plan, a=2, b=3)
    in_b = {"matchLabels": {"rack": "b"}}
    calendar.reserve("r", queue="q", gpus=3, end=1000, nodeSelector=in_b)
    calendar.run()
    plan.submit(*racked(3, keys, name="stranger"))
    assert not plan.run()
    assert plan.diagnoses["stranger0"].code is Code.RESERVED
    plan.submit(*racked(2, keys, gpu=1, queue="q"))
    assert racks_of(plan.run()) == {"b": 2}


def test_a_rack_that_opens_among_many_tiers_is_found_at_its_own(plan, monkeypatch):
    monkeypatch.setattr(domain_victims, "_MOST_COMPARED", 1)
    add_racks(plan, **dict.fromkeys("abcdefghijkl", 2))
    for number, rack in enumerate("lkjihgfedcba"):
        fill(plan, f"{rack}0", priority=number)
        fill(plan, f"{rack}1", priority=20 + (number + 7) % 12)
    plan.submit(*racked(2, gpu=1, priority=99))
    assert racks_of(plan.settle()) == {"g": 2}
