"""The GPU keys of ResourceQuotas, enforced at placement."""

import random

import msgspec
import pytest

from tests.support.builders import container, pod
from vgpu_api.k8s.policies import ResourceQuota
from vgpu_operator.core.model.reasons import Code
from vgpu_operator.parsing.dialects import options, quota_keys


def set_quota(plan, hard, *, settings="", used=None, **spec):
    source = {
        "metadata": {"name": "q"},
        "spec": {"hard": hard, **spec},
        "status": {"used": used or {}},
    }
    caps = quota_keys.caps_of(msgspec.convert(source, ResourceQuota), options.parse(settings))
    plan.planner.set_caps({"default": caps} if caps else {})


@pytest.mark.parametrize(
    "hard",
    [
        {"limits.nvidia.com/gpumem": "8192"},
        {"limits.nvidia.com/gpumem": "8Gi"},
        {"requests.nvidia.com/gpu": "5"},
        {"limits.nvidia.com/gpucores": "60"},
        {"requests.volcano.sh/vgpu-memory": "900"},
        {"requests.koordinator.sh/gpu-memory": "8Gi"},
        {"requests.koordinator.sh/gpu-memory-ratio": "100"},
        {"requests.vgpu.io/memory": "10Gi"},
        {"limits.vgpu.io/cores": "59"},
    ],
    ids=str,
)
def test_amounts_are_multiplied_by_the_gpus(plan, hard):
    plan.add_node("n", *[10_240] * 8)
    set_quota(plan, hard, settings="volcanoMemoryFactor: 10")
    cores = 15 if "limits.nvidia.com/gpucores" in hard else 10
    plan.submit(*(pod(name, gpu=2, memory=2048, cores=cores) for name in "abc"))
    assert set(plan.run()) == {"a", "b"}
    assert plan.diagnoses["c"].code is Code.OVER_QUOTA
    assert f"{next(iter(hard))} of ResourceQuota q" in plan.diagnoses["c"].message
    plan.remove("a")
    assert set(plan.run()) == {"c"}


@pytest.mark.parametrize("init", [(), [container("first")], [container("first", memory=100)]])
def test_percentages_count_as_the_memory_that_they_get(plan, init):
    plan.add_node("large", 40_000, 40_000)
    set_quota(plan, {"limits.nvidia.com/gpumem": "24000"})
    both = [container(name, memory_percent=40) for name in "ab"]
    assert plan.place(pod("p", *both, init=init)) is None
    assert (
        "allows 24000 MiB, with 0 in use, and this would add 32000" in plan.diagnoses["p"].message
    )
    plan.add_node("small", 30_000)
    assert plan.run()["p"].node == "small"


def test_a_raised_or_removed_quota_lets_the_pod_in(plan):
    plan.add_node("n", 10_000)
    set_quota(plan, {"limits.nvidia.com/gpumem": "0"})
    plan.submit(pod("a", memory=1000), pod("b", memory=1000), pod("no-gpu", cpu=1))
    assert set(plan.run()) == {"no-gpu"}
    set_quota(plan, {"limits.nvidia.com/gpumem": "1000"})
    assert set(plan.run()) == {"a"}
    set_quota(plan, {"pods": "100"})
    assert set(plan.run()) == {"b"}


def test_pods_that_ran_before_the_quota_and_those_of_the_old_stack_count(plan):
    plan.add_node("n", *[10_000] * 4)
    assert plan.place(pod("early", gpu=1))
    set_quota(plan, {"requests.nvidia.com/gpu": "2"}, used={"requests.nvidia.com/gpu": "1"})
    assert plan.place(pod("late", gpu=1)) is None


def test_a_scope_covers_only_its_pods(plan):
    plan.add_node("n", *[10_000] * 4)
    low = {"scopeName": "PriorityClass", "operator": "In", "values": ["low"]}
    set_quota(plan, {"limits.vgpu.io/gpu": "1"}, scopeSelector={"matchExpressions": [low]})
    plan.submit(
        pod("other", gpu=1), *(pod(n, gpu=1, spec={"priorityClassName": "low"}) for n in "ab")
    )
    assert set(plan.run()) == {"other", "a"}


def test_a_gang_fits_its_quota_whole_and_nobody_is_evicted_to_free_one(plan):
    plan.add_node("n", *[10_000] * 4)
    set_quota(plan, {"limits.vgpu.io/gpu": "2"})
    assert plan.place(pod("low", gpu=1))
    gang = {"labels": {"vgpu.io/gang": "g"}, "annotations": {"vgpu.io/gang-min": "2"}}
    plan.submit(*(pod(name, gpu=1, spec={"priority": 9}, **gang) for name in "ab"))
    assert (plan.settle(), plan.evicted) == ({}, [])
    plan.remove("low")
    assert set(plan.run()) == {"a", "b"}


def test_nobody_is_evicted_for_quota_where_only_a_smaller_gpu_would_fit_it(plan):
    plan.add_node("small", 16_000)
    plan.add_node("big", 80_000, 80_000)
    set_quota(plan, {"limits.nvidia.com/gpumem": "100000"})
    big = {"nodeSelector": {"kubernetes.io/hostname": "big"}}
    assert plan.place(pod("low", gpu=1, spec=big))
    assert not plan.place(pod("high", gpu=1, spec=big | {"priority": 9}))
    assert plan.evicted == []
    assert "ResourceQuota" in plan.diagnoses["high"].text
    plan.remove("low")
    assert set(plan.run()) == {"high"}


@pytest.mark.parametrize("seed", range(15))
def test_under_churn_the_quota_holds_and_nothing_that_fits_waits(plan, seed):
    rng, hard = random.Random(seed), 30_000
    for name, size in ("s", 10_000), ("m", 16_000), ("l", 24_000):
        plan.add_node(name, size, size)
    set_quota(plan, {"limits.nvidia.com/gpumem": str(hard)})
    for number in range(60):
        size = rng.choice(
            [{"memory": rng.randint(500, 9000)}, {"memory_percent": rng.randint(5, 90)}]
        )
        manifest = pod(
            f"p{number}", gpu=rng.choice([1, 2]), spec={"priority": rng.randrange(3)}, **size
        )
        manifest["metadata"]["namespace"] = rng.choice(["default", "default", "free"])
        plan.submit(manifest)
        if rng.random() < 0.5:
            plan.remove(rng.choice(list(plan.manifests)))
        plan.settle()
        ours = [b for b in plan.view.allocations.values() if b.footprint.namespace == "default"]
        assert sum(each.memory_mib for b in ours for each in b.slices["main"]) <= hard
        assert not [name for name in plan.diagnoses if plan.feasible(plan.manifests[name])]
