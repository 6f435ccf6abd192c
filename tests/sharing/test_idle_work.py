"""Idle work makes way for a request that it helps, and for nothing else. On virtual time."""

import collections
import random

import pytest

from tests.sharing.builders import gang_of, member
from tests.sharing.test_min_runtime import NINE, start, wait_until
from tests.support.fake_api import Write
from tests.support.planning import Plan
from tests.support.seeds import seeds
from vgpu_api.client.failures import KubeError
from vgpu_api.vgpuactivities import REPORT_LIFE_S
from vgpu_operator.core.decisions import WarnIdle
from vgpu_operator.core.model.policies import Pdb
from vgpu_operator.core.model.reasons import Code, Eviction, Rule
from vgpu_operator.core.queue.idle_replacements import EXPECTED_FOR_S

SEEDS = len(seeds(60))
IDLE_S = 1800


def cluster(gpus, **lab):
    """The guarantee of lab covers every GPU, and other has none."""
    plan = Plan()
    plan.set_server_time(NINE)
    plan.add_node("n", *[1000] * gpus)
    plan.add_queue("lab", **({"guaranteed": gpus, "idleAfter": "30m"} | lab))
    plan.add_queue("other")
    return plan


def in_lab(name, **fields):
    return member(name, **({"queue": "lab", "gpu": 1} | fields))


def outsider(name="p", **fields):
    return member(name, **({"queue": "other", "gpu": 1} | fields))


def owned(manifest, controller):
    owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": controller, "uid": controller}
    manifest["metadata"]["ownerReferences"] = [owner | {"controller": True}]
    return manifest


def report(plan, *idle, seconds=IDLE_S, node="n"):
    plan.planner.set_idle(node, dict.fromkeys(idle, seconds), REPORT_LIFE_S)


def pass_time(plan, seconds):
    wait_until(plan, plan.server_time - NINE + seconds)


def test_covered_work_of_a_higher_priority_makes_way_at_idle_after_and_is_warned_first():
    plan = cluster(1)
    start(plan, in_lab("idle", priority=9))
    plan.submit(outsider())
    report(plan, "idle", seconds=IDLE_S - 1)
    pass_time(plan, 30)
    assert plan.evicted == []
    report(plan, "idle")
    assert list(plan.settle()) == ["p"]
    kinds = [write.kind for write in plan.api.writes if write.pod == "idle"]
    assert kinds == ["bind", "dry-run", "event", "evict"]
    assert plan.holds[0].victims[0][1:3] == (Rule.IDLE, "its GPUs have been idle for 30m or more")


def test_a_pod_is_warned_once_for_each_spell_although_nobody_waits():
    plan = cluster(1)
    start(plan, in_lab("idle"))
    warned = []
    for idle in ["idle"], ["idle"], [], ["idle"]:
        report(plan, *idle)
        warned.append([d.pod.name for d in iter(plan.step, None) if isinstance(d, WarnIdle)])
    assert (warned, plan.evicted) == ([["idle"], [], [], ["idle"]], [])


def test_a_refused_warning_shields_nobody():
    plan = cluster(1)
    start(plan, in_lab("idle"))
    plan.fail("event", KubeError(403, "exceeded quota"))
    report(plan, "idle")
    plan.place(outsider())
    assert plan.evicted == ["idle"]


@pytest.mark.parametrize(
    "request_",
    [{"gpu": 2}, {"spec": {"preemptionPolicy": "Never"}}, {"spec": {"nodeSelector": {"a": "b"}}}],
    ids=["it needs a busy GPU too", "it never preempts", "it needs another node"],
)
def test_nobody_is_evicted_for_a_request_that_it_would_not_help(request_):
    plan = cluster(2)
    start(plan, in_lab("idle"), in_lab("busy"))
    report(plan, "idle")
    assert (plan.place(outsider(**request_)), plan.evicted) == (None, [])


def test_free_room_comes_first_and_idle_work_before_a_borrower_that_works():
    plan = cluster(3, guaranteed=1)
    plan.add_queue("owner", guaranteed=2)
    start(plan, in_lab("idle"), outsider("borrower"))
    report(plan, "idle")
    assert plan.place(member("first", queue="owner", gpu=1))
    plan.place(member("second", queue="owner", gpu=1))
    assert plan.evicted == ["idle"]


def test_a_limit_holds_and_only_idle_work_under_it_frees_it():
    plan = cluster(2, guaranteed=0, limit=1)
    plan.add_queue("other", idleAfter="30m")
    start(plan, in_lab("own"), outsider("far"))
    report(plan, "far")
    plan.place(in_lab("p"))
    assert (plan.diagnoses["p"].code, plan.evicted) == (Code.OVER_LIMIT, [])
    report(plan, "far", "own")
    assert (list(plan.settle()), plan.evicted) == (["p"], ["own"])


@pytest.mark.parametrize(
    ("child", "evicted"),
    [({}, ["v"]), ({"idleAfter": 0}, []), ({"idleAfter": "1h"}, []), ({"guaranteed": 9}, [])],
    ids=["it is inherited", "zero is never", "its own counts", "an invalid queue has none"],
)
def test_a_child_has_its_parents_idle_after_unless_it_has_its_own(child, evicted):
    plan = cluster(1)
    plan.add_queue("child", parent="lab")
    start(plan, member("v", queue="child", gpu=1))
    report(plan, "v")
    plan.add_queue("child", parent="lab", **child)
    plan.place(outsider())
    assert plan.evicted == evicted


def test_a_report_that_is_stale_or_from_another_node_is_no_ground():
    plan = cluster(1)
    start(plan, in_lab("v"))
    report(plan, "v")
    pass_time(plan, REPORT_LIFE_S)
    report(plan, "v", node="another")
    plan.place(outsider())
    assert (plan.diagnoses["p"].eviction, plan.evicted) == (Eviction.NO_LEGAL_VICTIMS, [])


def test_a_gang_is_idle_only_when_all_its_gpus_are_and_then_goes_with_its_launcher():
    plan = cluster(3)
    launcher = member("launcher", queue="lab", gang="g", size=3)
    start(plan, launcher, *gang_of("g", 3, queue="lab", gpu=1))
    report(plan, "g0", "g2")
    plan.place(outsider(gpu=2))
    assert plan.evicted == []
    report(plan, "g0", "g1", "g2")
    plan.run()
    assert sorted(plan.evicted) == ["g0", "g1", "g2", "launcher"]


def test_a_disruption_budget_min_runtime_and_a_non_preemptible_mark_hold():
    plan = cluster(3, minRuntime="1h")
    start(plan, in_lab("guarded"), in_lab("marked", mark="volcano"))
    pass_time(plan, 3601)
    plan.planner.set_pdbs({"b": Pdb("default/b", "default", (), 0)})
    report(plan, "guarded", "marked")
    start(plan, in_lab("young"))
    plan.place(outsider())
    assert plan.diagnoses["p"].eviction is Eviction.BLOCKED_BY_PDB
    report(plan, "marked", "young")
    plan.planner.set_pdbs({})
    plan.run()
    assert (plan.diagnoses["p"].eviction, plan.evicted) == (Eviction.BLOCKED_BY_MIN_RUNTIME, [])


@pytest.mark.parametrize("write", ["dry-run", "record", "evict"])
@pytest.mark.parametrize(
    "change",
    [
        lambda plan: report(plan, "g1"),
        lambda plan: report(plan, "g0"),
        lambda plan: pass_time(plan, REPORT_LIFE_S),
        lambda plan: plan.add_queue("lab", guaranteed=2),
    ],
    ids=["one works again", "the other does", "the agent falls silent", "idleAfter is removed"],
)
def test_a_victim_is_spared_up_to_the_last_moment(write, change):
    plan = cluster(2)
    start(plan, *gang_of("g", 2, size=1, queue="lab", gpu=1))
    report(plan, "g0", "g1")
    plan.fail(write, KubeError(429, "too many requests"))
    plan.place(outsider())
    assert plan.view.is_victim("g1")
    change(plan)
    plan.recover()
    plan.now += 20
    plan.run()
    assert (plan.evicted, plan.view.is_victim("g1"), plan.view.state_of("p")) == ([], False, None)


def test_a_gang_that_has_lost_a_pod_is_finished_off_and_the_room_stays_held():
    plan = cluster(2)
    start(plan, *gang_of("g", 2, queue="lab", gpu=1))
    report(plan, "g0", "g1")
    plan.fail("evict", KubeError(429, "too many requests"), "g1")
    plan.place(outsider(gpu=2))
    report(plan)
    plan.recover()
    plan.now += 20
    assert (list(plan.settle()), plan.evicted, len(plan.holds)) == (["p"], ["g0", "g1"], 1)


@pytest.mark.parametrize("is_still_idle", [True, False])
def test_a_new_leader_resumes_the_plan_only_if_the_victim_is_still_idle(is_still_idle):
    plan = cluster(1)
    start(plan, in_lab("v"))
    report(plan, "v")
    plan.hang("evict")
    plan.place(outsider())
    idle_s = {"v": IDLE_S * is_still_idle}
    plan = plan.successor(prepare=lambda planner: planner.set_idle("n", idle_s, REPORT_LIFE_S))
    plan.settle()
    assert plan.evicted == ["v"] * is_still_idle
    assert [hold.is_recorded for hold in plan.holds] == [True] * is_still_idle


@pytest.mark.parametrize("failover", [False, True])
def test_the_replacement_neither_takes_its_room_back_nor_evicts_other_idle_work(failover):
    plan = cluster(2)
    start(plan, owned(in_lab("a"), "A"), owned(in_lab("b"), "B"))
    report(plan, "a")
    pass_time(plan, 1)
    plan.place(outsider())
    plan.submit(owned(in_lab("a2"), "A"))
    plan = plan.successor() if failover else plan
    plan.settle()
    pass_time(plan, 3600)
    plan.api.store(plan.manifests["a2"])
    report(plan, "b")
    plan.settle()
    assert plan.manifests.keys() == {"a2", "b", "p"}
    assert (plan.diagnoses["a2"].eviction, plan.view.fence_count) == (Eviction.REPLACES_IDLE, 0)
    plan.remove("p")
    assert list(plan.run()) == ["a2"]


def test_a_later_pod_of_the_same_controller_has_all_its_rights():
    plan = cluster(1)
    start(plan, owned(in_lab("a"), "A"))
    report(plan, "a")
    plan.submit(outsider())
    plan.settle()
    pass_time(plan, EXPECTED_FOR_S)
    plan.place(owned(in_lab("a2"), "A"))
    assert plan.evicted == ["a", "p"]


def test_a_replica_does_not_evict_its_idle_like_and_holds_up_nobody_who_may():
    plan = cluster(1)
    start(plan, owned(in_lab("a"), "A"))
    plan.submit(owned(in_lab("a2"), "A"), in_lab("p"))
    plan.run()
    report(plan, "a")
    assert list(plan.settle()) == ["p"]


class Office:
    """Deployments and gangs that work and rest, agents that fall silent, and changing leaders."""

    IDLE_AFTER_S = {"a": 60, "b": 120, "c": 0}

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.plan = plan = Plan()
        plan.set_server_time(NINE)
        self.nodes = [f"n{n}" for n in range(rng.randint(1, 3))]
        for node in self.nodes:
            plan.add_node(node, *[1000] * rng.randint(1, 2))
        plan.add_queue("top", guaranteed=2, idleAfter="1m")
        plan.add_queue("a", parent="top", guaranteed=rng.randint(0, 1), minRuntime="100s")
        plan.add_queue("b", parent="top", guaranteed=rng.randint(0, 1), idleAfter="2m", limit=2)
        plan.add_queue("c", guaranteed=rng.randint(0, 1))
        self.jobs, self.job_of, self.resting, self.silent = {}, {}, {}, set()
        self.reports, self.bound_at, self.replacements = {}, {}, set()
        self.seen = collections.Counter()

    def add_job(self):
        rng, name = self.rng, f"j{len(self.jobs)}"
        gang = {"gang": name, "size": 2} if rng.random() < 0.3 else {}
        size = {"memory": rng.choice([400, 500, 1000]), "priority": rng.randint(0, 1)}
        self.jobs[name] = {"queue": rng.choice("aabc"), **size, **gang}
        for _ in range(gang.get("size", 1)):
            self.add_pod(name)

    def add_pod(self, job):
        self.job_of[name := f"p{len(self.job_of)}"] = job
        self.plan.submit(owned(member(name, **self.jobs[job]), job))
        return name

    def running(self):
        return {
            n: m["spec"]["nodeName"]
            for n, m in self.plan.manifests.items()
            if m["spec"].get("nodeName")
        }

    def tick(self, *, all_rest=False):
        """Thirty seconds pass, and then the agents report."""
        rng, now = self.rng, self.plan.server_time + 30
        self.plan.now += 30
        for name in self.running():
            if name not in self.resting or (rng.random() < 0.15 and not all_rest):
                self.resting[name] = now
        for node in self.nodes:
            if all_rest or rng.random() < 0.7:
                there = (name for name, where in self.running().items() if where == node)
                self.reports[node] = now, {name: int(now - self.resting[name]) for name in there}
        self.tell(self.plan.planner)
        self.settle()

    def tell(self, planner):
        for node, (at, idle_s) in self.reports.items():
            planner.set_idle(node, idle_s, at + REPORT_LIFE_S - self.plan.server_time)

    def fail_over(self):
        for name, diagnosis in self.plan.diagnoses.items():
            if diagnosis.eviction is Eviction.REPLACES_IDLE:  # The outbox would have written this.
                self.plan.manifests[name]["metadata"]["annotations"]["vgpu.io/replaces-idle"] = ""
        self.plan = self.plan.successor(prepare=self.tell)

    def settle(self):
        plan = self.plan
        while True:
            self.bound_at |= dict.fromkeys(plan.run(), plan.server_time)
            idle = {v.allocation.name for hold in plan.holds for v in self.checked(hold)}
            plan.holds.clear()
            if not (evicted := plan.terminating):
                return
            for name in evicted:
                plan.remove(name)
                replacement = self.add_pod(self.job_of[name])
                self.replacements |= {replacement} if name in idle else set()
                self.seen["idle" if name in idle else "other"] += 1

    def checked(self, hold):
        """Returns its idle victims."""
        assert not hold.victims or self.replacements.isdisjoint(p.name for p, _ in hold.placements)
        victims = [victim for victim in hold.victims if victim.rule is Rule.IDLE]
        now, running = self.plan.server_time, self.running()
        for name in (victim.allocation.name for victim in victims):
            job = self.jobs[self.job_of[name]]
            for peer in (each for each in running if self.job_of[each] == self.job_of[name]):
                at, idle_s = self.reports[running[peer]]
                assert now - at < REPORT_LIFE_S
                assert idle_s[peer] >= self.IDLE_AFTER_S[job["queue"]] > 0
            assert job["queue"] != "a" or now - self.bound_at[name] > 100
            writes = self.plan.api.writes
            assert writes.index(Write("event", name)) < writes.index(Write("evict", name))
            self.seen["gang"] += "gang" in job
        return victims


def test_in_random_clusters_only_idle_work_goes_and_the_evictions_come_to_an_end():
    seen = collections.Counter()
    for seed in range(SEEDS // 2):
        office = Office(seed)
        for _ in range(20):
            if office.rng.random() < 0.5:
                office.add_job()
            office.tick()
            if office.rng.random() < 0.1:
                office.fail_over()
        # Each pod that was never evicted as idle may still evict once, and take a few minutes.
        for _ in range(5 * len(office.jobs)):
            office.tick(all_rest=True)
        so_far = office.seen.copy()
        for _ in range(10):
            office.tick(all_rest=True)
        assert office.seen == so_far, seed
        seen += so_far
    assert min(seen[kind] for kind in ("idle", "gang", "other")) >= SEEDS // 10, seen
