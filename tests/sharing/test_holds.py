"""What a hold means to other pods, and when it gives way. On virtual time."""

import pytest

from tests.sharing.builders import apart, gang_of, indexed_gang, member, near, spread
from tests.support.planning import Plan
from vgpu_operator.core.model.reasons import Code

HOUR = {"terminationGracePeriodSeconds": 3600}


@pytest.fixture
def held_in_x(plan):
    """The pod `held` has a hold on node x. Both nodes have room left for a small pod."""
    for zone in "xy":
        plan.add_node(zone, 1000, 10, labels={"zone": zone})
    plan.place(member("victim", memory=1000, spec={"nodeSelector": {"zone": "x"}}))
    plan.place(member("peer", memory=1000, priority=5))
    plan.place(member("held", memory=1000, priority=5))
    assert (plan.evicted, plan.view.allocations["held"].node) == (["victim"], "x")
    return plan


def test_a_hold_satisfies_no_affinity_until_its_pod_is_bound(held_in_x):
    assert not held_in_x.place(member("follower", memory=1, spec=near("app", "held", "zone")))
    placed = held_in_x.settle()
    assert (list(placed), placed["follower"].node) == (["held", "follower"], "x")


def test_a_hold_repels(held_in_x):
    assert held_in_x.feasible(member("p", memory=1, spec=apart("app", "held", "zone"))) == {"y"}


def test_a_hold_fills_its_own_domain_for_a_spread_but_opens_no_other(held_in_x):
    def replica(name, zone=None):
        where = {"nodeSelector": {"zone": zone}} if zone else spread("app", "held", "zone")
        manifest = member(name, memory=1, spec=where)
        manifest["metadata"]["labels"]["app"] = "held"
        return manifest

    assert held_in_x.feasible(replica("p")) == {"y"}
    held_in_x.place(replica("first", "y"))
    assert held_in_x.feasible(replica("p")) == {"x"}
    held_in_x.settle()
    assert held_in_x.feasible(replica("p")) == {"x", "y"}


@pytest.mark.parametrize("size", [1, 2], ids=["a lone pod", "a gang"])
def test_a_held_request_takes_a_new_node_before_a_lower_pod_does(plan, size):
    plan.add_node("n", *[1000] * size)
    plan.submit(*(member(f"slow{n}", gpu=1, spec=HOUR) for n in range(size)))
    plan.run()
    plan.submit(*gang_of("held", size, gpu=1, priority=5))
    plan.place(member("later", gpu=1))
    plan.add_node("new", *[1000] * size)
    assert {name: each.node for name, each in plan.run().items()} == {
        f"held{n}": "new" for n in range(size)
    }


def test_a_held_request_takes_room_that_comes_free_beside_its_victim(plan):
    plan.add_node("n", 1000)
    plan.submit(member("slow", memory=500, spec=HOUR), member("brief", memory=500, priority=5))
    plan.run()
    plan.place(member("held", memory=500, priority=5))
    plan.remove("brief")
    assert plan.run().keys() == {"held"}


def test_a_held_request_that_binds_elsewhere_spares_the_victims_not_yet_evicted(plan):
    plan.add_node("n", 1000)
    plan.place(member("victim", gpu=1))
    plan.hang("record")
    plan.place(member("held", gpu=1, priority=5))
    plan.add_node("new", 1000)
    assert (plan.settle().keys(), plan.evicted) == ({"held"}, [])
    assert plan.view.used_by("default") == 2000


def test_a_higher_pod_takes_a_new_node_before_a_held_one(plan):
    plan.add_node("n", 1000)
    plan.place(member("slow", gpu=1, spec=HOUR))
    plan.place(member("held", gpu=1, priority=5))
    plan.place(member("higher", memory=2000, priority=9))
    plan.add_node("new", 2000)
    assert plan.run().keys() == {"higher"}
    assert plan.diagnoses["held"].code is Code.WAITING_FOR_VICTIMS


def full_of_borrowers(nodes, gpus=2):
    plan = Plan()
    plan.add_queue("owed", guaranteed=nodes * gpus)
    for number in range(nodes):
        plan.add_node(f"n{number}", *[1000] * gpus, labels={"zone": f"z{number % 3}"})
    plan.submit(*(member(f"low{n}", gpu=1, priority=n % 7) for n in range(nodes * gpus)))
    plan.run()
    return plan


def test_a_gang_with_labels_of_its_own_reclaims_one_gpu_on_each_node():
    plan = full_of_borrowers(80)
    plan.submit(*indexed_gang("g", 80, gpu=1, queue="owed"))
    assert len({each.node for each in plan.settle().values()}) == len(plan.evicted) == 80


@pytest.mark.parametrize("key", ["zone", "kubernetes.io/hostname"])
def test_a_gang_that_spreads_reclaims_round_after_round(key):
    plan = full_of_borrowers(30, gpus=3)
    plan.submit(*gang_of("g", 60, gpu=1, queue="owed", spec=spread("vgpu.io/gang", "g", key)))
    assert len(plan.settle()) == len(plan.evicted) == 60


def test_a_gang_whose_pods_have_terms_of_their_own_reclaims_too():
    plan = full_of_borrowers(60)
    pods = indexed_gang("g", 60, gpu=1, queue="owed")
    for at, manifest in enumerate(pods):
        [shared] = next(iter(manifest["spec"]["affinity"]["podAntiAffinity"].values()))
        manifest["spec"] |= apart("app", f"stranger{at}")
        next(iter(manifest["spec"]["affinity"]["podAntiAffinity"].values())).append(shared)
    plan.submit(*pods)
    assert len(plan.settle()) == len(plan.evicted) == 60
