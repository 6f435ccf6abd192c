"""Whose turn it is, where another scheduler's pods wait for the same room as ours."""

import collections

import pytest

from tests.support.builders import container, pod
from tests.support.planning import Plan
from vgpu_api import names
from vgpu_operator.core.model.rivals import Bars
from vgpu_operator.core.nominations.starvation import STARVED_AFTER_S
from vgpu_operator.core.rivals.rivals import PATIENCE_S

PORT = {"ports": [{"containerPort": 80, "hostPort": 80}]}
BARRED = f'admission webhook "{names.BAR_WEBHOOK}" denied the request'


class Shared(Plan):
    """Bars take effect once they are wanted. The test plays kube-scheduler."""

    def __init__(self, *nodes, can_bar=True, **allocatable):
        super().__init__()
        self.can_bar, self.bars = can_bar, Bars()
        for name in nodes or ["n"]:
            self.add_node(name, 80_000, allocatable={"cpu": "4"} | allocatable)
        self.wait(0.1)

    def wait(self, seconds, step_s=0.1):
        for _ in range(round(seconds / step_s)):
            self.run()
            self.bars = self.planner.wanted_bars()
            self.planner.bars_written(self.bars if self.can_bar else None)
            self.now += step_s
        self.run()

    def add_rival(self, name, *containers, cpu=4, why="", nominated="", **spec):
        spec["schedulerName"] = names.DEFAULT_SCHEDULER
        manifest = pod(name, *containers, cpu=cpu, spec=spec)
        condition = {"type": "PodScheduled", "status": "False", "message": why}
        manifest["status"] = {"conditions": [condition], "nominatedNodeName": nominated}
        self.api.store(manifest)

    def bind_rival(self, name, node="n"):
        self.planner.rival_gone(name)
        self.add_running(self.manifests[name], node)

    def fill(self, node="n", name="resident", cpu=4):
        self.add_running(pod(name, cpu=cpu, spec={"schedulerName": "other"}), node)

    def node_of(self, name):
        return self.manifests[name]["spec"].get("nodeName")


def ours(name, cpu=4, **more):
    return pod(name, cpu=cpu, memory=1000, **more)


def lose_the_next_turn(plan):
    """Takes one vacancy, and leaves that pod there as `resident`."""
    plan.add_rival("rival")
    plan.submit(ours("resident"))
    plan.wait(3)
    assert plan.node_of("resident")


@pytest.mark.parametrize(
    ("allocatable", "wants", "more"),
    [
        pytest.param({}, {"cpu": 3}, {}, id="CPU"),
        pytest.param({"memory": "4Gi"}, {"ram": "3Gi"}, {}, id="RAM"),
        pytest.param({"pods": "1"}, {}, {}, id="the pod count"),
        pytest.param({}, {}, PORT, id="a host port"),
    ],
)
def test_vacancies_alternate_and_ours_are_bound_only_behind_a_bar(allocatable, wants, more):
    plan, winners = Shared(**allocatable), []
    plan.add_running(pod("resident", container(**wants) | more, spec={"schedulerName": "x"}), "n")
    for n in range(6):
        plan.submit(pod(f"ours-{n}", container(memory=1000, **wants) | more))
        plan.add_rival(f"theirs-{n}", container(**wants) | more)
    plan.api.on_bind = lambda manifest: winners.append("n" in plan.bars and "ours")
    for n in range(6):
        plan.wait(2)
        assert plan.bars == {"n"}
        plan.remove(next(filter(plan.node_of, plan.manifests)))
        plan.wait(0.5)
        if len(winners) == n:
            assert plan.bars == Bars()
            plan.bind_rival(f"theirs-{n}")
            winners.append("theirs")
    assert winners == ["ours", "theirs"] * 3


def test_many_vacancies_at_once_are_halved():
    nodes = [f"n{n}" for n in range(10)]
    plan = Shared(*nodes)
    for node in nodes:
        plan.fill(node, name=node)
        plan.submit(ours(f"ours-{node}"))
        plan.add_rival(f"theirs-{node}")
    plan.wait(1)
    for node in nodes:
        plan.remove(node)
    plan.wait(0.5)
    taken = {plan.node_of(f"ours-{node}") for node in nodes} - {None}
    assert len(taken) == 5
    assert plan.bars == taken


@pytest.mark.parametrize(
    "rival",
    [
        pytest.param({"cpu": 5}, id="too large"),
        pytest.param({"nodeSelector": {"zone": "far"}}, id="for other nodes"),
        pytest.param({"schedulingGates": [{"name": "g"}]}, id="gated"),
        pytest.param(
            {"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "missing"}}]},
            id="without its claim",
        ),
        pytest.param({"cpu": 1}, id="with room beside ours"),
    ],
)
def test_a_rival_that_wants_other_room_costs_nothing(rival):
    plan = Shared()
    plan.add_rival("rival", **rival)
    plan.place(ours("p", cpu=3))
    assert plan.node_of("p")
    assert plan.planner.wanted_bars() == Bars()


def test_pods_that_wait_only_for_gpus_bar_nothing():
    plan = Shared()
    plan.add_rival("rival")
    plan.fill(cpu=2)
    plan.submit(pod("first", gpu=1), pod("second", gpu=1))
    plan.wait(1)
    assert plan.bars == Bars()


@pytest.mark.parametrize("can_bar", [True, False])
def test_a_scheduler_that_is_down_is_waited_for_once(can_bar):
    plan, waits = Shared(can_bar=can_bar), []
    plan.add_rival("rival")
    for n in range(5):
        plan.submit(ours(name := f"p{n}"))
        began = plan.now
        while not plan.node_of(name) and plan.now < began + 2 * PATIENCE_S:
            plan.wait(0.1)
        waits.append(round(plan.now - began))
        plan.remove(name)
    assert [seconds for seconds in waits if seconds > 1] in ([PATIENCE_S], [PATIENCE_S + 1])


def test_a_bar_that_never_comes_is_not_awaited_for_ever():
    plan = Shared()
    plan.add_rival("rival")
    plan.place(ours("p"))
    plan.now += 3 * PATIENCE_S
    plan.run()
    assert plan.node_of("p")


def test_a_rival_that_has_left_one_watch_counts_until_the_other_shows_it():
    plan = Shared(can_bar=False)
    plan.add_rival("rival")
    plan.planner.rival_gone("rival")
    plan.submit(ours("p"))
    plan.wait(1)
    plan.add_running(plan.manifests["rival"], "n")
    plan.wait(5)
    assert not plan.node_of("p")


def test_a_pod_that_lands_between_our_decision_and_its_binding_keeps_the_room():
    plan = Shared()
    plan.submit(ours("p"))
    decision = plan.planner.step()
    plan.fill()
    plan.carry_out(decision)
    plan.wait(1)
    assert not plan.node_of("p")


def test_a_node_that_was_cordoned_during_the_wait_gets_no_binding():
    plan = Shared()
    plan.add_rival("rival")
    plan.place(ours("p"))
    plan.add_node("n", 80_000, spec={"unschedulable": True})
    plan.wait(2)
    assert not plan.node_of("p")


def test_a_cordoned_node_is_barred_before_it_opens():
    plan = Shared()
    plan.add_node("n", 80_000, allocatable={"cpu": "4"}, spec={"unschedulable": True})
    plan.add_rival("rival")
    plan.submit(ours("p"))
    plan.wait(1)
    assert plan.bars == {"n"}
    plan.add_node("n", 80_000, allocatable={"cpu": "4"})
    plan.wait(0.1)
    assert plan.node_of("p")


def test_a_vacancy_that_we_could_not_see_coming_is_owed_to_us():
    plan = Shared()
    lose_the_next_turn(plan)
    plan.submit(ours("p"))
    plan.wait(1)
    plan.remove("resident")
    plan.bind_rival("rival")
    plan.add_rival("next")
    plan.wait(1)
    plan.remove("rival")
    plan.wait(0.1)
    assert plan.node_of("p")


def test_a_gang_that_loses_one_node_binds_no_pod():
    plan = Shared("a", "b", can_bar=False)
    plan.add_rival("rival", nodeSelector={"kubernetes.io/hostname": "b"})
    gang = {"labels": {names.GANG: "g"}, "annotations": {names.GANG_MIN: "2"}}
    plan.submit(ours("g0", **gang), ours("g1", **gang))
    plan.wait(1)
    plan.bind_rival("rival", "b")
    plan.wait(2 * PATIENCE_S)
    assert collections.Counter(write.kind for write in plan.api.writes)["bind"] == 0


@pytest.mark.parametrize(("priority", "is_ours"), [(-1, True), (1, False)])
def test_the_higher_priority_has_every_turn(priority, is_ours):
    plan = Shared()
    plan.add_rival("rival", priority=priority)
    for n in range(3):
        plan.submit(ours(name := f"p{n}"))
        plan.wait(2)
        assert bool(plan.node_of(name)) == is_ours
        plan.remove(name)


def test_the_room_that_we_evict_for_is_barred_first_and_is_ours_out_of_turn():
    plan = Shared()
    lose_the_next_turn(plan)
    plan.wait(20)
    plan.submit(ours("urgent", spec={"priority": 9}))
    plan.add_rival("rival", priority=9)
    plan.run()
    assert plan.evicted == []
    plan.wait(1)
    assert plan.evicted == ["resident"]
    assert plan.bars == {"n"}
    plan.remove("resident")
    plan.wait(0.1)
    assert plan.node_of("urgent")


def test_a_pod_that_leaves_by_itself_earns_us_no_turn():
    plan = Shared()
    lose_the_next_turn(plan)
    plan.submit(ours("p"))
    plan.terminate("resident")
    plan.wait(1)
    plan.remove("resident")
    plan.wait(1)
    assert (plan.node_of("p"), plan.bars) == (None, Bars())


def test_the_room_that_kube_scheduler_preempted_for_is_left_to_it():
    plan = Shared()
    plan.fill(name="slow", cpu=2)
    plan.terminate("slow")
    plan.add_rival("rival", nominated="n")
    plan.submit(ours("p", cpu=2))
    plan.wait(4 * PATIENCE_S, step_s=1)
    plan.remove("slow")
    plan.wait(5)
    assert (plan.node_of("p"), plan.bars) == (None, Bars())
    plan.wait(3 * PATIENCE_S, step_s=0.5)
    assert plan.node_of("p"), "a nomination that nobody takes up must lapse"


def test_a_fence_keeps_small_rivals_from_starving_a_large_pod():
    plan = Shared()
    for name in "a", "b":
        plan.place(ours(name, cpu=2))
    plan.submit(ours("large"))
    plan.add_rival("small", cpu=2)
    plan.wait(STARVED_AFTER_S + 30, step_s=5)
    plan.remove("a")
    plan.add_rival("small", cpu=2, why=BARRED)
    plan.wait(4 * PATIENCE_S, step_s=1)
    assert plan.bars == {"n"}
    plan.remove("b")
    plan.wait(0.1)
    assert plan.node_of("large")


def test_an_endless_stream_of_small_rivals_does_not_starve_a_large_pod():
    plan, running = Shared(), collections.deque(["a", "b"])
    for name in running:
        plan.fill(name=name, cpu=2)
    plan.submit(ours("large"))
    plan.wait(2 * STARVED_AFTER_S, step_s=10)  # No fence waits for pods that were there before.
    for minute in range(3 * STARVED_AFTER_S // 60):
        plan.add_rival(name := f"small-{minute}", cpu=2)
        plan.wait(60, step_s=2)
        plan.remove(running.popleft())
        plan.wait(1)
        if plan.node_of("large"):
            break
        if not plan.bars:
            plan.bind_rival(name)
            running.append(name)
    assert plan.node_of("large")


def test_room_from_a_pod_that_shrinks_is_contested_too():
    plan = Shared(can_bar=False)
    plan.fill()
    plan.add_rival("rival", cpu=3)
    plan.submit(ours("p", cpu=3))
    plan.wait(1)
    plan.fill(cpu=1)
    plan.wait(5)
    assert plan.view.is_placed("p")
    assert not plan.node_of("p")


def test_a_rival_is_let_in_to_room_that_our_pods_cannot_use():
    plan = Shared()
    for name in "a", "b":
        plan.fill(name=name, cpu=2)
    plan.submit(ours("large"))
    plan.add_rival("small", cpu=2)
    plan.wait(1)
    assert plan.bars == {"n"}
    plan.remove("a")
    plan.wait(0.5)
    assert plan.bars == Bars()


def test_a_scheduler_that_sees_room_where_we_see_none_gets_its_way():
    plan = Shared()
    plan.fill()
    plan.submit(ours("p"))
    plan.add_rival("rival", why=BARRED)
    plan.wait(PATIENCE_S, step_s=1)
    assert plan.bars == {"n"}
    plan.wait(2 * PATIENCE_S, step_s=1)
    assert plan.bars == Bars()


def test_nothing_is_left_once_the_rivals_have_gone():
    plan = Shared()
    lose_the_next_turn(plan)
    plan.add_rival("rival", nominated="n")
    plan.planner.rival_gone("rival")
    plan.wait(20, step_s=1)
    assert plan.bars == Bars()
    assert list(plan.view.allocations) == ["resident"]


@pytest.mark.parametrize(("priority", "node"), [(0, None), (1, "n")])
def test_only_a_higher_priority_takes_the_room_for_which_a_rival_is_nominated(priority, node):
    plan = Shared()
    plan.fill(cpu=1)
    plan.terminate("resident")
    plan.add_rival("rival", nominated="n")
    plan.submit(ours("p", cpu=1, spec={"priority": priority}))
    plan.wait(2)
    assert plan.node_of("p") == node
