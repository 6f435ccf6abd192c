"""Rules of sharing that the worked cases leave out, on virtual time."""

import pytest

from tests.sharing.builders import gang_of, member
from tests.support import builders
from tests.support.planning import as_pod
from vgpu_api.k8s.selectors import Requirement
from vgpu_operator.core.model.gangs import Group
from vgpu_operator.core.model.policies import Pdb
from vgpu_operator.core.model.reasons import Code, Eviction
from vgpu_operator.parsing import declarations

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def verdict(plan, name):
    return plan.diagnoses[name].code, plan.diagnoses[name].eviction


def protect(plan, *names, allowed=0):
    budget = Pdb("default/pdb", "default", (Requirement("app", "In", names),), allowed)
    plan.planner.set_pdbs({budget.key: budget})


@pytest.mark.parametrize("cards", [2, 40], ids=["exact search", "greedy search"])
def test_two_victims_come_from_one_gpu_and_their_room_is_kept(plan, cards):
    plan.add_node("n", *[24_576] * cards)
    plan.submit(*(member(f"low{number}", memory=12_288) for number in range(2 * cards)))
    low = plan.run()
    plan.place(member("high", memory=24_576, priority=9))
    first, second = plan.evicted
    assert low[first].loads.keys() == low[second].loads.keys()
    assert verdict(plan, "high") == (Code.WAITING_FOR_VICTIMS, Eviction.PLANNED)

    plan.remove(plan.evicted[-1])
    assert not plan.place(member("sneak", memory=12_288))
    assert plan.settle().keys() == {"high"}
    assert len(plan.evicted) == 2


@pytest.mark.parametrize(
    ("requester", "marks", "outcome"),
    [
        ({"spec": {"preemptionPolicy": "Never"}, "priority": 9}, {}, Eviction.POLICY_NEVER),
        ({"priority": 0}, {}, Eviction.NO_LEGAL_VICTIMS),
        ({"priority": 9}, {"volcano.sh/preemptable": "false"}, Eviction.NO_LEGAL_VICTIMS),
        ({"priority": 9, "cpu": 40}, {}, Eviction.WOULD_NOT_HELP),
        ({"queue": "half"}, {}, Eviction.OVER_GUARANTEE),
    ],
)
def test_a_pod_is_told_why_nobody_is_evicted(plan, requester, marks, outcome):
    plan.add_node("n", 1000)
    plan.add_queue("half", guaranteed="500m")
    plan.add_running(
        builders.pod("foreign", cpu=32, spec={"schedulerName": "other", "priority": 9}), "n"
    )
    holder = member("holder", gpu=1)
    holder["metadata"]["annotations"] |= marks
    plan.place(holder)
    plan.place(member("p", gpu=1, **requester))
    assert (verdict(plan, "p"), plan.evicted) == ((Code.NO_CAPACITY, outcome), [])


@pytest.mark.parametrize(("guaranteed", "evicted"), [("1", 0), ("500m", 1)])
def test_a_mark_stops_reclaim_only_within_the_guarantee(plan, guaranteed, evicted):
    plan.add_node("n", 1000, 1000)
    plan.add_queue("a", guaranteed=2)
    plan.add_queue("b", guaranteed=guaranteed)
    marked = member("marked", gpu=1, queue="b", mark="volcano")
    plan.submit(member("covered", gpu=1, queue="b", priority=1), marked)
    plan.run()
    protect(plan, "covered")
    plan.place(member("p", gpu=1, queue="a"))
    assert len(plan.evicted) == evicted


def test_victims_together_must_fit_a_disruption_budget(plan):
    plan.add_node("n", 1000)
    plan.submit(member("a", memory=500), member("b", memory=500))
    plan.run()
    protect(plan, "a", "b", allowed=1)
    plan.place(member("p", gpu=1, priority=9))
    assert "disruption budget default/pdb forbids it" in plan.diagnoses["p"].text
    protect(plan, "a", "b", allowed=2)
    assert plan.settle().keys() == {"p"}


def test_preemption_frees_quota_as_well_as_space(plan):
    plan.add_node("n", *[1000] * 20)
    plan.add_queue("q", limit=12)
    plan.submit(*(member(f"low{number}", gpu=1, queue="q") for number in range(13)))
    plan.run()
    assert "queue q uses 12 of its 12 GPUs, and this would add 1" in plan.diagnoses["low12"].message
    plan.submit(member("high", gpu=2, queue="q", priority=1), member("launcher", cpu=1, queue="q"))
    assert (plan.settle().keys(), len(plan.evicted)) == ({"high", "launcher"}, 2)
    plan.add_queue("q", limit=1)
    assert (plan.settle(), len(plan.evicted)) == ({}, 2)
    plan.add_queue("q")
    assert plan.run().keys() == {"low12"}


def test_a_dearer_model_is_charged_more(plan):
    plan.add_node("n", cards=builders.gpus("n", 1000, 1000, cost=4))
    plan.add_queue("q", limit=5)
    plan.submit(
        member("a", gpu=1, queue="q"),
        member("b", cores=25, queue="q"),
        member("c", cores=1, queue="q"),
    )
    assert plan.run().keys() == {"a", "b"}


@pytest.mark.parametrize("others", [0, 12], ids=["exact search", "greedy search"])
def test_a_victim_can_be_in_the_way_by_its_anti_affinity(plan, others):
    plan.add_node("n", 10_000)
    term = {"labelSelector": {"matchLabels": {"app": "p"}}, "topologyKey": "kubernetes.io/hostname"}
    plan.submit(
        member("hostile", memory=1, spec={"affinity": {"podAntiAffinity": {REQUIRED: [term]}}})
    )
    plan.submit(*(member(f"other{number}", memory=1) for number in range(others)))
    plan.run()
    plan.submit(member("p", memory=1, priority=1))
    assert (plan.settle().keys(), plan.evicted) == ({"p"}, ["hostile"])


@pytest.mark.parametrize(
    ("queues", "words"),
    [
        ({}, "create the VGPUQueue q"),
        ({"q": {"guaranteed": 2, "limit": 1}}, "guaranteed is above limit"),
        ({"q": {"parent": "ghost"}}, "its parent ghost does not exist"),
        ({"q": {"parent": "r"}, "r": {"parent": "q"}}, "it is its own ancestor"),
        ({"q": {}, "child": {"parent": "q"}}, "use a queue below it, such as child"),
        (
            {"top": {"namespaces": ["theirs"]}, "q": {"parent": "top"}},
            "closed to namespace default",
        ),
        (
            {
                "top": {"guaranteed": 1},
                "ok": {"parent": "top", "guaranteed": 1},
                "q": {"parent": "top", "guaranteed": 1},
            },
            "has only 0 left",
        ),
    ],
)
def test_a_bad_queue_admits_nothing_and_harms_no_other(plan, queues, words):
    plan.add_node("n", 1000)
    for name, spec in ({"ok": {}} | queues).items() if "ok" not in queues else queues.items():
        plan.add_queue(name, **spec)
    plan.submit(member("p", memory=1, queue="q"), member("fine", memory=1, queue="ok"))
    assert plan.run().keys() == {"fine"}
    assert words in plan.diagnoses["p"].message


@pytest.mark.parametrize(("guaranteed", "evicted"), [("1", ["old1"]), ("0", [])])
def test_a_new_child_reclaims_its_guarantee_from_the_pods_left_in_its_parent(
    plan, guaranteed, evicted
):
    plan.add_node("n", 1000, 1000)
    plan.add_queue("org", guaranteed="2")
    plan.add_queue("outsider", guaranteed="1")
    plan.submit(*(member(f"old{n}", gpu=1, queue="org") for n in range(2)))
    plan.run()
    plan.add_queue("team", parent="org", guaranteed=guaranteed)
    plan.submit(member("stranger", gpu=1, queue="outsider"))
    plan.submit(*(member(f"new{n}", gpu=1, queue="team") for n in range(2)))
    assert (list(plan.settle()), plan.evicted) == (["new0"][: len(evicted)], evicted)


def test_a_namespace_names_the_queue_of_its_pods(plan):
    plan.add_node("n", 1000)
    plan.planner.set_namespace("default", {"vgpu.io/queue": "team"})
    assert not plan.place(member("p", gpu=1))
    plan.add_queue("team")
    assert plan.run()
    plan.planner.set_namespace("default", {})
    plan.run()
    assert plan.view.used_by("team") == 1000


def test_a_gang_backtracks_and_its_surplus_is_elastic(plan):
    plan.add_node("n", 10, 10)
    sizes = [5, 4, 4, 3, 2, 2, 1]
    plan.submit(*(member(f"g{at}", gang="g", size=6, memory=mib) for at, mib in enumerate(sizes)))
    assert len(plan.run()) == 6
    plan.add_node("more", 10)
    assert plan.run().keys() == {"g6"}


def test_a_surplus_pod_goes_before_its_gang(plan):
    plan.add_node("n", 1000, 1000, 1000)
    plan.submit(*gang_of("g", 3, size=2, gpu=1))
    plan.run()
    plan.submit(member("p", gpu=1, priority=1))
    plan.settle()
    assert plan.evicted == ["g2"]


def test_succeeded_pods_and_another_schedulers_launcher_make_up_the_number(plan):
    plan.add_node("n", 1000)
    done, launcher, worker = gang_of("g", 3)
    assert not plan.place(worker)
    plan.handlers.succeeded_pod(as_pod(done))
    launcher["spec"]["schedulerName"] = "default-scheduler"
    plan.add_running(launcher, "n")
    assert plan.run().keys() == {"g2"}


@pytest.mark.parametrize(("job", "bound"), [("first", {"g2"}), ("second", set())])
def test_a_gang_that_succeeded_counts_only_for_its_own_job(plan, job, bound):
    plan.add_node("n", 1000)
    pods = gang_of("g", 4, size=2, memory=1000)
    for manifest, owner in zip(pods, ["first", "first", job, job], strict=True):
        manifest["metadata"]["ownerReferences"] = [{"uid": owner, "controller": True}]
    for manifest in pods[:2]:
        plan.handlers.succeeded_pod(as_pod(manifest))
    assert bool(plan.place(pods[2])) == bool(bound)
    plan.submit(pods[3])
    assert not plan.run()
    plan.add_node("more", 1000)
    assert plan.run().keys() == {"g2", "g3"} - bound


def test_a_gang_cut_short_is_evicted_after_a_minute_but_one_that_ran_is_not(plan):
    uuids = plan.add_node("n", 1000, 1000, 1000)
    short, ran = gang_of("short", 2, gpu=1), gang_of("ran", 2, gpu=1)
    plan.submit(short[1])
    for manifest, gpu in zip([short[0], *ran], uuids, strict=True):
        plan.add_running(manifest, "n", {"main": [{"gpu": gpu, "memoryMiB": 1000, "cores": 100}]})
    plan.mark("short0", "binding")
    plan.run()
    plan.submit(member("ran2", gang="ran", size=3, gpu=2))
    plan.now = 59
    assert (plan.run(), plan.evicted, plan.planner.due) == ({}, [], 60)
    plan.now = 1000
    plan.run()
    assert plan.evicted == ["short0"]


def test_a_hold_on_a_stuck_victim_expires_and_goes_elsewhere(plan):
    plan.add_node("n", 1000, 1000)
    plan.submit(member("a", gpu=1), member("b", gpu=1))
    plan.run()
    plan.place(member("p", gpu=1, priority=1))
    plan.now = 30 + 119
    plan.run()
    [stuck] = plan.evicted
    plan.now += 1
    plan.run()
    plan.remove(plan.evicted[-1])
    assert plan.run().keys() == {"p"}
    assert stuck in plan.view.allocations


def test_a_hold_is_dropped_with_its_gpu_and_taken_by_a_stronger_claim(plan):
    plan.add_node("n", 1000)
    plan.place(member("low", gpu=1))
    plan.place(member("mid", gpu=1, priority=1))
    plan.place(member("high", gpu=1, priority=2))
    assert (sorted(plan.view.allocations), plan.evicted) == (["high", "low"], ["low"])
    plan.set_vgpunode(builders.vgpunode("n", builders.gpus("n", 1000, healthy=False)))
    plan.run()
    assert not plan.view.nominations


def test_a_fence_keeps_newcomers_out_and_moves_on_when_nothing_drains(plan):
    first, second = plan.add_node("n", 1000, 1000)
    plan.submit(member("a", memory=600), member("b", memory=700))
    plan.run()
    plan.place(member("large", gpu=1))
    assert plan.diagnoses["large"].code is Code.NO_CAPACITY
    plan.now = 300
    plan.run()
    assert plan.place(member("c", memory=300)).loads.keys() == {second}
    assert not plan.place(member("d", memory=300))
    assert plan.diagnoses["d"].code is Code.FENCED
    assert plan.place(member("urgent", memory=100, priority=1)).loads.keys() == {first}
    plan.now += 1800
    assert plan.run()["d"].loads.keys() == {first}
    plan.now += 300
    plan.run()
    [fence] = plan.view.fences_on("n")
    assert (fence.uid, fence.containers["main"][0].gpu) == ("large", second)


def test_room_in_pieces_is_called_fragmented(plan):
    plan.add_node("n", 1000, 1000)
    plan.submit(*(member(name, memory=600) for name in "abc"))
    plan.run()
    assert plan.diagnoses["c"].code is Code.FRAGMENTED


@pytest.mark.parametrize(
    ("keys", "group"),
    [
        ({"scheduling.k8s.io/group-name": "g"}, "podgroups.scheduling.volcano.sh default/g"),
        ({"scheduling.x-k8s.io/pod-group": "g"}, "podgroups.scheduling.x-k8s.io default/g"),
        ({"pod-group.scheduling.sigs.k8s.io": "g"}, "podgroups.scheduling.sigs.k8s.io default/g"),
        ({"pod-group-name": "g"}, "podgroups.scheduling.run.ai default/g"),
        (
            {
                "gang.scheduling.koordinator.sh/name": "g",
                "gang.scheduling.koordinator.sh/min-available": "2",
            },
            None,
        ),
        ({"kueue.x-k8s.io/pod-group-name": "g", "kueue.x-k8s.io/pod-group-total-count": "2"}, None),
        (
            {"leaderworkerset.sigs.k8s.io/group-key": "g", "leaderworkerset.sigs.k8s.io/size": "2"},
            None,
        ),
    ],
)
def test_other_projects_declarations_make_a_gang(plan, keys, group):
    plan.add_node("n", 1000, 1000)
    assert not plan.place(builders.pod("a", gpu=1, annotations=keys))
    assert plan.diagnoses["a"].code is (Code.GROUP_MISSING if group else Code.GANG_INCOMPLETE)
    plan.planner.set_groups({group: Group(size=2)})
    assert not plan.run()
    plan.submit(builders.pod("b", gpu=1, labels=keys))
    assert len(plan.run()) == 2


@pytest.mark.parametrize("size", ["0", "two", "2501", "-1", "1" * 5000])
def test_a_bad_gang_size_names_the_range(size):
    with pytest.raises(ValueError, match="write a number from 1 to 2500"):
        declarations.membership_of(as_pod(member("p", gang="g", size=size)))
