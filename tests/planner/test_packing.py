"""The default policy, with requests that no trace has."""

import copy
import random

import pytest

from tests.support.builders import gpus, pod
from tests.support.planning import Plan
from vgpu_operator.core.placement.packing.policy import Policy
from vgpu_operator.core.placement.packing.room import RoomPolicy

SIZES = {"small": 24_000, "large": 80_000}


def mixed_cluster(policy):
    plan = Plan(policy)
    for number in range(30):
        plan.add_node(f"n{number}", *[SIZES["large" if number % 2 else "small"]] * 4)
    return plan


def requests(seed):
    """Memory and compute differ, and nearly every size is new."""
    rng = random.Random(seed)
    for number in range(260):
        limits = rng.choice(
            [
                {"memory": rng.randint(2000, 22_000), "cores": rng.randint(5, 50)},
                {"memory": rng.randint(25_000, 70_000), "cores": rng.randint(5, 50)},
                {"memory": rng.randint(2000, 22_000), "cores": rng.randint(5, 50)},
                {"gpu": 1},
            ]
        )
        yield pod(f"p{number}", cpu=rng.choice([1, 4, 12]), **limits)


def refusals(policy, seed):
    plan = mixed_cluster(policy)
    return sum(plan.place(manifest) is None for manifest in requests(seed))


def test_it_refuses_fewer_pods_than_best_fit_on_mixed_models():
    for seed in range(3):
        assert refusals(RoomPolicy(), seed) < refusals(Policy(), seed)


def test_after_a_restart_it_knows_the_mix_from_the_bound_pods():
    before, after = Plan(), Plan()
    before.add_node("full", *[10_000] * 20)
    after.add_node("full", *[10_000] * 20)
    for number in range(20):
        before.place(pod(f"p{number}", memory=7000))
        after.api.store(copy.deepcopy(before.manifests[f"p{number}"]))
    after.add_node("tight", 10_000)
    after.add_node("wide", 12_000)
    # Best fit would take the tight GPU, and leave no room there for another 7,000 MiB.
    assert after.place(pod("next", memory=4000)).node == "wide"


def test_after_a_restart_it_keeps_the_model_that_bound_pods_pin_for_them():
    def with_node(plan, name, model, *sizes):
        plan.add_node(name, cards=[each | {"model": model} for each in gpus(name, *sizes)])
        return plan

    before, after = (with_node(Plan(), "full", "rare", *[10_000] * 20) for _ in range(2))
    for number in range(20):
        before.place(pod(f"p{number}", memory=10_000, annotations={"vgpu.io/models": "rare"}))
        after.api.store(copy.deepcopy(before.manifests[f"p{number}"]))
    with_node(after, "a-rare", "rare", 10_000)
    with_node(after, "b-common", "common", 10_000)
    assert after.place(pod("next", memory=4000)).node == "b-common"


@pytest.mark.parametrize(("pods_leave", "chosen"), [(False, "emptier"), (True, "fuller")])
def test_it_lets_a_nearly_free_node_drain_only_where_pods_leave(pods_leave, chosen):
    plan = Plan()
    plan.add_node("elsewhere", *[10_000] * 8)
    for number in range(300):
        plan.submit(pod("passing", gpu=1 if number % 10 else 8, cpu=4))
        if pods_leave:
            plan.run()
        plan.remove("passing")
    plan.planner.set_node("elsewhere", None)
    for name, count, cpu in ("emptier", 1, 4), ("fuller", 4, 46):
        plan.add_node(name, *[10_000] * 8)
        here = {"nodeSelector": {"kubernetes.io/hostname": name}}
        plan.place(pod(f"on-{name}", gpu=count, cpu=cpu, spec=here))
    for number in range(200):  # So that it forecasts anew.
        plan.submit(pod("passing", gpu=1 if number % 10 else 8, cpu=4))
        plan.remove("passing")
    # On the fuller node, these CPUs strand a GPU.
    assert plan.place(pod("next", gpu=1, cpu=7)).node == chosen
