"""Young work is not evicted, and whoever waits for it is tried again when it is old enough."""

import collections
import datetime
import sys

import pytest

from tests.sharing.builders import gang_of, member
from tests.sharing.trials import Trial
from tests.support.planning import Plan
from tests.support.seeds import seeds
from vgpu_api.client import paths
from vgpu_api.client.failures import KubeError
from vgpu_operator.core.model.reasons import Code, Eviction

SEEDS = len(seeds(60))
NINE = int(datetime.datetime.fromisoformat("2027-03-05T09:00:00Z").timestamp())
YOUNG = Eviction.BLOCKED_BY_MIN_RUNTIME


def cluster(gpus, **lender):
    plan = Plan()
    plan.set_server_time(NINE)
    plan.add_node("n", *[1000] * gpus)
    plan.add_queue("owner", guaranteed=gpus)
    plan.add_queue("lender", **({"minRuntime": "10m"} | lender))
    return plan


def start(plan, *pods):
    plan.submit(*pods)
    assert len(plan.run()) == len(pods)


def wait_until(plan, seconds):
    """Wakes the planner only when it has asked to be woken, as the leader does."""
    plan.run()
    while plan.planner.due <= plan.now + (NINE + seconds - plan.server_time):
        plan.now = plan.planner.due
        plan.run()
    plan.now += NINE + seconds - plan.server_time


@pytest.mark.parametrize(
    "claimant", [{"queue": "owner"}, {"queue": "lender", "priority": 1}], ids=["reclaim", "preempt"]
)
@pytest.mark.parametrize("failover", [False, True])
def test_a_request_is_told_when_it_can_evict_and_does_so_at_that_second(claimant, failover):
    plan = cluster(1)
    start(plan, member("young", queue="lender", gpu=1))
    wait_until(plan, 100)
    plan.submit(member("p", gpu=1, **claimant))
    plan = plan.successor() if failover else plan
    wait_until(plan, 600.9)
    assert plan.evicted == []
    assert plan.diagnoses["p"].text.endswith(
        "minRuntime forbids it until 2027-03-05T09:10:01Z. [NoCapacity, BlockedByMinRuntime]"
    )
    wait_until(plan, 601)
    assert plan.evicted == ["young"]


def test_a_request_over_its_limit_preempts_once_the_protection_ends():
    plan = cluster(2, limit=1)
    start(plan, member("young", queue="lender", gpu=1))
    plan.submit(member("p", queue="lender", priority=1, gpu=1))
    wait_until(plan, 600)
    assert (plan.diagnoses["p"].code, plan.diagnoses["p"].eviction) == (Code.OVER_LIMIT, YOUNG)
    wait_until(plan, 601)
    assert plan.evicted == ["young"]


def test_older_work_goes_at_once_although_younger_work_would_be_preferred():
    plan = cluster(2)
    start(plan, member("old", queue="lender", priority=5, gpu=1))
    wait_until(plan, 700)
    start(plan, member("young", queue="lender", gpu=1))
    plan.place(member("p", queue="owner", gpu=1))
    assert plan.evicted == ["old"]


def test_the_time_is_the_first_at_which_enough_work_is_old():
    plan = cluster(4)
    for n in range(4):
        wait_until(plan, 60 * n)
        start(plan, member(f"v{n}", queue="lender", gpu=1))
    plan.place(member("p", queue="owner", gpu=2))
    assert plan.diagnoses["p"].obstacle == "2027-03-05T09:11:01Z"


def test_no_time_is_promised_where_evicting_would_not_help():
    plan = cluster(2)
    start(plan, member("young", queue="lender", gpu=1), member("kept", queue="owner", gpu=1))
    plan.place(member("p", queue="lender", priority=1, gpu=2))
    assert plan.diagnoses["p"].eviction is Eviction.NO_LEGAL_VICTIMS
    wait_until(plan, 601)
    assert plan.diagnoses["p"].eviction is Eviction.WOULD_NOT_HELP


@pytest.mark.parametrize(("own", "evicted"), [({}, []), ({"minRuntime": 0}, ["young"])])
def test_a_child_inherits_it_unless_it_has_its_own(own, evicted):
    plan = cluster(1)
    plan.add_queue("child", parent="lender", **own)
    start(plan, member("young", queue="child", gpu=1))
    plan.place(member("p", queue="owner", gpu=1))
    assert plan.evicted == evicted


def test_lowering_it_frees_the_work_at_once():
    plan = cluster(1)
    start(plan, member("young", queue="lender", gpu=1))
    plan.place(member("p", queue="owner", gpu=1))
    wait_until(plan, 100)
    plan.add_queue("lender", minRuntime="1m")
    plan.run()
    assert plan.evicted == ["young"]


def test_a_queue_whose_duration_cannot_be_read_is_invalid():
    plan = cluster(1, minRuntime="1d")
    assert "write a duration such as" in plan.view.queues.problems["lender"]


def replace(plan, old, new):
    plan.remove(old)
    start(plan, member(new, queue="lender", gang="g", size=2, gpu=1))


def test_a_gang_is_as_young_as_the_latest_pod_of_its_core():
    plan = cluster(2)
    start(plan, *gang_of("g", 2, queue="lender", gpu=1))
    wait_until(plan, 3600)
    replace(plan, "g1", "g2")
    plan.place(member("p", queue="owner", gpu=2))
    assert plan.diagnoses["p"].obstacle == "2027-03-05T10:10:01Z"


def test_a_young_surplus_pod_does_not_shield_its_gang():
    plan = cluster(3)
    start(plan, *gang_of("g", 2, queue="lender", gpu=1))
    wait_until(plan, 3600)
    start(plan, member("extra", queue="lender", gang="g", size=2, gpu=1))
    plan.place(member("p", queue="owner", gpu=3))
    assert sorted(plan.evicted) == ["extra", "g0", "g1"]


@pytest.mark.parametrize("replaced", [-1, 0], ids=["the same member", "each member in turn"])
def test_replacing_members_shields_a_gang_for_twice_its_min_runtime_at_most(replaced):
    plan, members = cluster(2, minRuntime="100s"), ["g0", "g1"]
    start(plan, *gang_of("g", 2, queue="lender", gpu=1))
    plan.submit(member("p", queue="owner", gpu=2))
    for seconds in range(30, 200, 30):
        wait_until(plan, seconds)
        members.append(f"at{seconds}")
        replace(plan, members.pop(replaced - 1 if replaced else 0), members[-1])
        assert plan.evicted == []
        plan = plan.successor()
    wait_until(plan, 200)
    assert plan.evicted == []
    wait_until(plan, 201)
    assert sorted(plan.evicted) == sorted(members)


async def test_it_holds_across_a_failover_between_operators_whose_clocks_are_wrong(cluster, team):
    async def start_operator(skew_s):
        operator = cluster.program("operator")
        operator.launcher = [sys.executable, "-m", "tests.support.skewed", str(skew_s)]
        return await operator.start()

    for bad in 600, "600", "1d", "-1s", "8761h", "9999999999999999999h":
        with pytest.raises(KubeError, match="write a duration such as"):
            await team.add_queue("bad", minRuntime=bad)
    await cluster.add_node("n", 1000)
    await team.add_queue("owner", guaranteed=1, minRuntime=0)
    await team.add_queue("lender", minRuntime="1h")
    first = await start_operator(86400)
    await team.submit(member("young", queue="lender", gpu=1))
    bound = (await cluster.bound("young"))["status"]["conditions"][0]["lastTransitionTime"]
    started = datetime.datetime.fromisoformat(bound)
    await team.submit(member("p", queue="owner", gpu=1))
    await cluster.waiting("p", f"until {started + datetime.timedelta(seconds=3601):%FT%TZ}")
    assert "[NoCapacity, BlockedByMinRuntime]" in (await cluster.vgpu("explain", "p"))[1]
    await first.stop()
    await start_operator(-86400)

    age_s = int((datetime.datetime.now(datetime.UTC) - started).total_seconds())
    shorter = {"spec": {"minRuntime": f"{age_s + 2}s"}}
    await cluster.kube.patch(f"{paths.VGPUQUEUES}/lender", shorter)
    victim = (await cluster.pod_when("young", lambda p: "deletionTimestamp" in p["metadata"]))[
        "metadata"
    ]
    ran = datetime.datetime.fromisoformat(victim["deletionTimestamp"]) - started
    assert ran.total_seconds() - victim["deletionGracePeriodSeconds"] > age_s + 2


PERIODS = {"top": 20, "a": None, "b": 0, "c": 35}
IN_EFFECT = {"a": 20, "b": 0, "c": 35}


class TimedTrial(Trial):
    """The pods come one job a second at most, so their starts have the oracle's order."""

    def __init__(self, seed):
        super().__init__(seed)
        self.plan.set_server_time(NINE)
        for name, (parent, guaranteed, limit, weight) in self.queues.items():
            period = {} if PERIODS[name] is None else {"minRuntime": f"{PERIODS[name]}s"}
            amounts = {"guaranteed": f"{guaranteed}m", "limit": f"{limit}m", "weight": weight}
            self.plan.add_queue(name, parent=parent or "", **amounts, **period)

    def end_of(self, world, unit):
        """Every request was made in 1960, so a gang has twice the period from its first start."""
        starts = {pod: self.plan.view.allocations[pod.name].started for pod in unit}
        core = next(work for work, _ in world.works(list(world.running)) if work[0] in unit)
        period = IN_EFFECT[core[0].queue]
        latest = min(max(map(starts.get, core)), min(map(starts.get, core)) + period)
        return period and latest + period + 1

    def first_chance(self, request):
        """When the oracle first has a plan for it, if it ever does."""
        world = self.world()
        ends = ([self.end_of(world, unit) for unit in units] for units in world.plans(request))
        return min((max(each, default=0) for each in ends), default=None)


def test_in_random_clusters_a_request_evicts_exactly_when_the_oracle_first_allows_it():
    outcomes = collections.Counter()
    for seed in range(SEEDS * 3):
        trial = TimedTrial(seed)
        plan = trial.plan
        for _ in range(6):
            for manifest in trial.new_job():
                plan.now += trial.rng.randint(1, 3)
                plan.submit(manifest)
                plan.settle()
            for name, manifest in list(plan.manifests.items()):
                if "nodeName" not in manifest["spec"]:
                    plan.handlers.pending_pod_gone(plan.manifests.pop(name)["metadata"]["uid"])
        outcomes[play_claim(trial, failover=seed % 2, seed=seed)] += 1
    assert min(outcomes[each] for each in ("never", "at once", "later")) >= SEEDS // 20, outcomes


def play_claim(trial, *, failover, seed):
    rng, plan = trial.rng, trial.plan
    gangs = collections.Counter(pod.gang for pod in trial.world().running)
    if any(pod.gang and gangs[pod.gang] < pod.size for pod in trial.world().running):
        return "short"
    shape = rng.choice([1, 1, 2]), rng.randint(2, 4), 50, 1
    manifest = trial.add_pod(rng.choice("abc"), rng.randint(1, 3), None, 1, None, *shape)
    name, before = manifest["metadata"]["name"], len(plan.evicted)
    chance = trial.first_chance([trial.pods[name]])
    plan.submit(manifest)
    if failover:
        plan, before = plan.successor(), 0
    plan.run()
    if chance is not None and chance <= plan.server_time:
        plan.settle()
        assert plan.view.is_placed(name), seed
        return "at once"
    told = plan.diagnoses[name]
    assert (told.retry_at if told.eviction is YOUNG else None) == chance, seed
    wait_until(plan, (chance or plan.server_time + 100) - NINE - 1)
    assert plan.evicted[before:] == [], seed
    if chance is None:
        return "never"
    wait_until(plan, chance - NINE)
    plan.settle()
    assert plan.view.is_placed(name), seed
    return "later"
