"""Which pods are moved, where to, and what becomes of the room that is held. On virtual time."""

import itertools
import random

import pytest

from tests.moves.builders import movable, owned, successor_of
from tests.sharing.builders import apart, gang_of, member
from tests.sharing.calendars import Calendar
from tests.support import builders
from vgpu_api import names
from vgpu_api.client.failures import KubeError
from vgpu_api.errors import InvalidError
from vgpu_operator.core.model import moves
from vgpu_operator.core.model.policies import Cap, Measure
from vgpu_operator.core.model.reasons import Code

GPU = 100


class Cluster(Calendar):
    """Nodes n0, n1, … with one GPU each, and a list of running pods for each."""

    def __init__(self, *pods_by_node, nodes=None, queues=None, **options):
        super().__init__(**options)
        for name, spec in (queues or {}).items():
            self.plan.add_queue(name, **spec)
        for at, pods in enumerate(pods_by_node):
            node = f"n{at}"
            [uuid] = self.plan.add_node(node, GPU, **(nodes or {}).get(node, {}))
            for pod in pods:
                limits = pod["spec"]["containers"][0]["resources"]["limits"]
                mib = int(limits[names.MEMORY].removesuffix("Mi"))
                self.plan.add_running(pod, node, {"main": [{"gpu": uuid, "memoryMiB": mib}]})

    def ask(self, name="big", memory=GPU, **fields):
        """Returns the pods that have been evicted so far."""
        self.plan.place(member(name, memory=memory, **fields))
        return self.plan.evicted

    def replace(self, pod, uid="next"):
        """Returns the node that its successor is bound to at once, if there is one."""
        self.plan.place(successor := successor_of(pod, uid))
        return successor["spec"].get("nodeName")

    def node_of(self, name):
        return self.plan.manifests[name]["spec"].get("nodeName")

    def why(self, name="big"):
        return self.plan.diagnoses[name].text

    def wait(self, seconds):
        self.plan.now += seconds
        self.plan.run()


def two_halves(pod=None, **options):
    """Only moving `pod` from n0 to n1 frees a whole GPU."""
    pod = pod or movable("a", memory=40)
    return Cluster([pod], [member("fixed", memory=60)], **options), pod


# The way of a move.


def test_a_replica_sets_successor_starts_while_the_moved_pod_terminates():
    cluster, pod = two_halves()
    assert cluster.ask() == ["a"]
    assert [write.kind for write in cluster.plan.api.writes] == [
        "dry-run",
        "record-move",
        "record",
        "evict",
    ]
    assert cluster.why().endswith("It moves default/a. [WaitingForVictims, Moves]")
    assert cluster.replace(pod) == "n1"
    assert cluster.plan.settle()["big"].node == "n0"
    assert not cluster.plan.view.moves_to("n1")


@pytest.mark.parametrize("crash", [False, True])
def test_the_room_waits_for_a_stateful_sets_successor_and_for_no_other_pod(crash):
    cluster, pod = two_halves(movable("a", kind="StatefulSet", memory=40))
    cluster.ask()
    assert cluster.plan.settle().keys() == {"big"}
    cluster.plan.remove("big")
    cluster.ask("blocker")
    if crash:
        cluster.fail_over()
    cluster.plan.place(movable("a-1", kind="StatefulSet", owner="a", memory=40))
    cluster.ask("urgent", memory=40, priority=9, spec={"preemptionPolicy": "Never"})
    assert cluster.replace(pod) == "n1"
    assert (cluster.node_of("a-1"), cluster.node_of("urgent")) == (None, None)


@pytest.mark.parametrize("crash", [False, True])
def test_the_hold_ends_by_itself_if_no_successor_comes(crash):
    cluster, _ = two_halves()
    cluster.ask()
    cluster.plan.settle()
    if crash:
        cluster.fail_over()
    cluster.ask("other", memory=40)
    cluster.wait(119)
    assert cluster.node_of("other") is None
    cluster.wait(2)
    assert cluster.node_of("other") == "n1"


def test_a_new_leader_finishes_a_recorded_move():
    cluster, pod = two_halves()
    cluster.plan.hang("evict")
    cluster.ask()
    cluster.fail_over()
    cluster.plan.run()
    assert [write.kind for write in cluster.plan.api.writes] == ["dry-run", "evict"]
    assert cluster.replace(pod) == "n1"


def test_a_new_leader_holds_nothing_for_a_successor_that_is_bound():
    cluster, pod = two_halves(movable("a", memory=20))
    cluster.ask()
    cluster.replace(pod)
    cluster.fail_over()
    assert cluster.plan.place(member("other", memory=20)).node == "n1"


def test_a_successor_whose_binding_is_refused_keeps_its_room():
    cluster, pod = two_halves()
    cluster.ask()
    cluster.ask("other", memory=40)
    cluster.plan.fail("bind", KubeError(403, "forbidden"), "next")
    assert cluster.replace(pod) is None
    cluster.plan.recover()
    cluster.wait(10)
    assert (cluster.node_of("next"), cluster.node_of("other")) == ("n1", None)


def test_a_sibling_does_not_get_the_room_while_the_moved_pod_runs():
    cluster, pod = two_halves()
    cluster.plan.fail("evict", KubeError(503, "unavailable"))
    cluster.ask()
    assert cluster.replace(pod, "sibling") is None
    cluster.plan.recover()
    cluster.wait(5)
    assert (cluster.plan.evicted, cluster.node_of("sibling")) == (["a"], "n1")


def test_a_successor_that_asks_for_more_waits_as_any_pod_does():
    cluster, _ = two_halves()
    cluster.ask()
    cluster.ask("other", memory=40)
    cluster.plan.place(movable("next", owner="a", memory=50))
    assert (cluster.node_of("next"), cluster.node_of("other")) == (None, "n1")


@pytest.mark.parametrize(
    "mishap",
    [
        pytest.param(
            lambda plan: plan.add_node("n1", GPU, spec={"unschedulable": True}), id="cordon"
        ),
        pytest.param(lambda plan: plan.remove("big"), id="the request is deleted"),
        pytest.param(lambda plan: plan.add_queue("default", limit="1500m"), id="a lower limit"),
    ],
)
def test_nobody_is_evicted_once_the_move_is_of_no_use(mishap):
    cluster, _ = two_halves()
    cluster.plan.fail("evict", KubeError(503, "unavailable"))
    cluster.ask()
    mishap(cluster.plan)
    cluster.plan.recover()
    cluster.wait(5)
    cluster.wait(11)
    assert (cluster.plan.evicted, cluster.plan.view.moves_to("n1")) == ([], {})


def test_nobody_is_evicted_without_the_record():
    cluster, _ = two_halves()
    cluster.plan.fail("record-move", KubeError(403, "forbidden"))
    assert cluster.ask() == []


# Who is moved.


@pytest.mark.parametrize(
    "pod",
    [
        pytest.param(owned("a", memory=40), id="it does not say so"),
        pytest.param(
            builders.pod("a", memory=40, annotations={names.MOVABLE: "true"}), id="no controller"
        ),
        pytest.param(movable("a", memory=40, spec=apart("app", "fixed", "zone")), id="affinity"),
        pytest.param(
            movable("a", memory=40, spec={"nodeSelector": {"disk": "ssd"}}), id="selector"
        ),
        pytest.param(movable("a", memory=40, cpu=4), id="cpu"),
    ],
)
def test_a_pod_stays_unless_it_is_movable_and_its_successor_is_allowed_elsewhere(pod):
    nodes = {"n0": {"labels": {"disk": "ssd"}}}
    nodes["n1"] = {"labels": {"zone": "y"}, "allocatable": {"cpu": "2"}}
    cluster, _ = two_halves(pod, nodes=nodes)
    assert cluster.ask() == []
    assert cluster.plan.diagnoses["big"].code is Code.FRAGMENTED


def test_a_misspelt_value_or_key_is_refused():
    for annotations in {names.MOVABLE: "yes"}, {"vgpu.io/moveable": "true"}:
        with pytest.raises(InvalidError, match=names.MOVABLE):
            Cluster([]).plan.submit(builders.pod("p", memory=1, annotations=annotations))


def test_annotating_a_running_pod_is_enough():
    cluster, pod = two_halves(owned("a", memory=40))
    successor = successor_of(pod, "next")
    cluster.ask()
    pod["metadata"]["annotations"][names.MOVABLE] = "true"
    cluster.plan.submit(pod)
    cluster.ask("other", memory=GPU)
    assert cluster.plan.place(successor).node == "n1"


def test_a_move_is_made_once_room_for_the_successor_comes_free():
    cluster = Cluster([movable("a", memory=40)], [member(n, memory=35) for n in ("x", "y")])
    assert cluster.ask() == []
    cluster.plan.remove("y")
    cluster.plan.run()
    assert cluster.plan.evicted == ["a"]


def test_moving_goes_before_preempting_but_not_for_a_pod_that_never_evicts():
    cluster, _ = two_halves(movable("a", memory=40, priority=9))
    assert cluster.ask("meek", priority=5, spec={"preemptionPolicy": "Never"}) == []
    assert cluster.ask(priority=5) == ["a"]


def fewest_by_brute_force(sizes, is_movable, wanted):
    pods = [(node, at) for node, on in enumerate(sizes) for at in range(len(on))]
    for count in range(len(pods) + 1):
        for moved in itertools.combinations(filter(is_movable.get, pods), count):
            free = [GPU - sum(on) for on in sizes]
            for node in {node for node, _ in moved} if moved else range(len(sizes)):
                freed = sum(sizes[n][at] for n, at in moved if n == node)
                others = [n for n in range(len(sizes)) if n != node]
                for targets in itertools.product(others, repeat=count):
                    taken = [0] * len(sizes)
                    for (n, at), target in zip(moved, targets, strict=True):
                        taken[target] += sizes[n][at]
                    if free[node] + freed >= wanted and all(map(int.__le__, taken, free)):
                        return count
    return 0


def test_it_moves_as_few_pods_as_a_search_of_all_ways_does():
    counts = set()
    for seed in range(60):
        rng = random.Random(seed)
        sizes = [[rng.choice([10, 20, 30]) for _ in range(rng.randint(2, 3))] for _ in range(3)]
        flags = {(n, at): rng.random() < 0.8 for n, on in enumerate(sizes) for at in range(len(on))}
        pods = [
            [(movable if flags[n, at] else owned)(f"p{n}{at}", memory=s) for at, s in enumerate(on)]
            for n, on in enumerate(sizes)
        ]
        wanted = rng.choice([70, 90, 100])
        counts.add(fewest := fewest_by_brute_force(sizes, flags, wanted))
        assert len(Cluster(*pods).ask(memory=wanted)) == fewest, f"seed {seed}"
    assert counts >= {0, 1, 2}


def test_among_many_nodes_it_finds_the_one_that_needs_one_move():
    crowded = [[movable(f"p{n}-{at}", memory=15) for at in range(3)] for n in range(40)]
    assert Cluster(*crowded, [movable("one", memory=45)]).ask() == ["one"]


@pytest.mark.parametrize("cpu_s", [0, 0.05], ids=["at once", "in the background"])
def test_pods_are_moved_for_a_gang_within_one_rack(cpu_s):
    racks = {f"n{n}": {"labels": {"rack": rack}} for n, rack in enumerate("xxyy")}
    pods = [[movable(name, memory=30)] for name in "abc"] + [[member("fixed", memory=30)]]
    ticks = itertools.count()
    cluster = Cluster(*pods, nodes=racks, cpu_time=lambda: cpu_s * next(ticks))
    for pod in (gang := gang_of("g", 2, memory=GPU)):
        pod["metadata"]["annotations"][names.GANG_TOPOLOGY] = "rack"
    cluster.plan.submit(*gang)
    assert {each.node for each in cluster.plan.settle().values()} == {"n0", "n1"}
    assert sorted(cluster.plan.evicted) == ["a", "b"]


@pytest.mark.parametrize(("size", "rack", "moved"), [(1, "x", ["a"]), (2, "x", []), (1, "y", [])])
def test_a_gangs_pod_moves_only_if_the_gang_stays_whole_and_in_its_rack(size, rack, moved):
    pod, peer = (
        movable("a", gang="g", size=size, memory=40),
        owned("b", gang="g", size=size, memory=70),
    )
    for each in pod, peer:
        each["metadata"]["annotations"][names.GANG_TOPOLOGY] = "rack"
    racks = {f"n{n}": {"labels": {"rack": each}} for n, each in enumerate(["x", rack, "x"])}
    cluster = Cluster([pod], [member("fixed", memory=60)], [peer], nodes=racks)
    assert cluster.ask() == moved
    if moved:
        assert cluster.replace(pod) == "n1"


# What holds a move back.


def test_a_disruption_budget_holds_until_it_allows_the_move():
    cluster, _ = two_halves()
    cluster.set_budget(0, app="a")
    assert cluster.ask() == []
    assert "Moving pods would help, but a disruption budget" in cluster.why()
    cluster.set_budget(1, app="a")
    cluster.plan.run()
    assert cluster.plan.evicted == ["a"]


def test_the_moves_of_one_plan_fit_a_budget_together():
    pods = [movable(name, memory=20, queue="default") for name in "ab"]
    cluster = Cluster(pods, [member("fixed", memory=60)])
    cluster.set_budget(1, **{names.QUEUE: "default"})
    assert cluster.ask() == []


def test_a_young_pod_is_moved_when_its_min_runtime_ends():
    cluster, _ = two_halves(queues={"default": {"minRuntime": "100s"}})
    assert cluster.ask(spec={"priority": 0}) == []
    assert "minRuntime" in cluster.why()
    cluster.wait(99)
    assert cluster.plan.evicted == []
    cluster.wait(3)
    assert cluster.plan.evicted == ["a"]


@pytest.mark.parametrize("crash", [False, True])
def test_a_successor_is_not_moved_back_for_an_hour(crash):
    cluster, pod = two_halves()
    cluster.ask()
    cluster.replace(pod)
    cluster.plan.settle()
    for name in "big", "fixed":
        cluster.plan.remove(name)
    cluster.plan.place(
        member("half", memory=60, spec={"nodeSelector": {"kubernetes.io/hostname": "n0"}})
    )
    if crash:
        cluster.fail_over()
    assert "next" not in cluster.ask("again")
    assert "one was moved only lately" in cluster.why("again")
    cluster.wait(moves.REST_S)
    assert "next" in cluster.plan.evicted


@pytest.mark.parametrize("crash", [False, True])
def test_moves_are_rate_limited(monkeypatch, crash):
    monkeypatch.setattr(moves, "MOST_IN_PERIOD", 2)
    pods = [movable(name, memory=10) for name in "abc"]
    cluster = Cluster(*([pod] for pod in pods), [member("fixed", memory=10)])
    cluster.plan.submit(*(member(f"big{n}", memory=GPU) for n in range(2)))
    cluster.plan.run()
    for pod in pods:
        if (name := pod["metadata"]["name"]) in cluster.plan.evicted:
            assert cluster.replace(pod, f"next-{name}")
    assert len(cluster.plan.settle()) == 2
    if crash:
        cluster.fail_over()
    cluster.ask()
    assert "too many have been moved lately" in cluster.why()


def test_the_successor_keeps_its_part_of_the_queues_limit():
    pod = movable("a", memory=40, queue="q")
    cluster = Cluster([pod], [member("fixed", memory=20)], queues={"q": {"limit": "400m"}})
    cluster.ask()
    cluster.plan.settle()
    cluster.ask("other", memory=40, queue="q")
    assert cluster.plan.diagnoses["other"].code is Code.OVER_LIMIT
    assert cluster.replace(pod) == "n1"


@pytest.mark.parametrize(("hard", "moved"), [(199, []), (200, ["a"])])
def test_a_move_frees_none_of_a_resource_quota(hard, moved):
    cluster, pod = two_halves()
    cluster.plan.planner.set_caps({"default": [Cap("q", "memory", Measure.MEMORY, (), hard)]})
    assert cluster.ask() == moved
    if moved:
        cluster.replace(pod)
        cluster.plan.settle()
        assert (cluster.node_of("big"), cluster.node_of("next")) == ("n0", "n1")


def test_a_successor_stays_in_its_pool():
    queues = {"default": {"pools": {"p": {"guaranteed": "1"}}}}
    cluster, _ = two_halves(nodes={"n0": {"status": {"pool": "p"}}}, queues=queues)
    assert cluster.ask() == []


def test_a_successor_takes_no_gpu_that_is_reserved_for_the_request():
    pods = [movable("a", memory=40, queue="other")], [member("own", memory=60, queue="owner")]
    cluster = Cluster(*pods, queues={"owner": {}, "other": {}})
    cluster.reserve("r", queue="owner", gpus=1, end=9999)
    cluster.run()
    assert list(cluster.gpus("r")) == ["n1"]
    assert cluster.ask(queue="owner") == []


def test_a_new_reservation_leaves_the_successor_its_room():
    cluster, pod = two_halves(queues={"owner": {}})
    cluster.ask()
    cluster.reserve("r", queue="owner", gpus=2, start=500, end=9999)
    cluster.run()
    assert "n1" not in cluster.gpus("r")
    assert cluster.replace(pod) == "n1"


def test_a_resized_pod_stays_since_its_successor_would_have_another_size():
    cluster, _ = two_halves(movable("a", memory=30))
    cluster.plan.resize("a", "main=40Mi")
    cluster.plan.run()
    assert cluster.ask() == []
    assert cluster.plan.diagnoses["big"].code is Code.FRAGMENTED
