"""The properties of sharing again, with pools."""

import random

import pytest

from tests.sharing import oracle, pool_oracle, test_invariants
from tests.sharing.pool_oracle import NAMED
from tests.sharing.test_invariants import (  # noqa: F401
    search,
    test_a_crash_after_any_write_adds_no_victims,
    test_at_rest_no_request_has_a_plan_and_explain_agrees_with_each_reason,
    test_evictions_stop_though_every_victim_comes_back,
    test_nothing_is_overbooked_and_gangs_stay_whole_while_victims_linger,
    test_the_order_of_input_changes_nothing,
    test_victims_are_legal_needed_and_on_small_cases_the_best,
)
from tests.sharing.trials import TREE, UNLIMITED, Trial
from vgpu_operator.core.decisions import Bind, Nominate
from vgpu_operator.core.placement import pools
from vgpu_operator.core.preemption.entitlement import Entitlement

SEEDS = test_invariants.SEEDS[: len(test_invariants.SEEDS) // 8]


class PoolTrial(Trial):
    """Its nodes are in two pools that queues name, in one that none does, and in none."""

    def __init__(self, seed, *, scale=1):
        super().__init__(seed, scale=scale)
        self._dice = dice = random.Random(f"pools {seed}")
        self.nodes.setdefault("n1", 1)
        kinds = ["x", dice.choice(["y", "y", "", "unnamed"]), *dice.choices([*NAMED, ""], k=4)]
        self.pools = dict(zip(self.nodes, kinds, strict=False))
        for node, pool in self.pools.items():
            sizes, cpu = [oracle.GPU_MIB] * self.nodes[node], {"cpu": str(oracle.CPU)}
            self.plan.add_node(node, *sizes, status={"pool": pool}, allocatable=cpu)
        self.shares = {(name, ""): (self.queues[name][1], UNLIMITED) for name in TREE}
        for pool in NAMED:
            amounts = {name: dice.choice([0, 0, 500, 750, 1000]) for name in TREE}
            amounts["top"] += amounts["a"] + amounts["b"]
            for name, amount in amounts.items():
                self.shares[name, pool] = amount, amount + dice.choice([500, UNLIMITED, UNLIMITED])
        for name, (parent, guaranteed, limit, weight) in self.queues.items():
            own = {pool: self.shares[name, pool] for pool in NAMED}
            limit = max(limit, *(amount for amount, _ in own.values()))
            self.queues[name] = parent, guaranteed, limit, weight
            self.plan.add_queue(
                name,
                parent=parent or "",
                guaranteed=f"{guaranteed}m",
                limit=f"{limit}m",
                weight=weight,
                pools={p: {"guaranteed": f"{g}m", "limit": f"{m}m"} for p, (g, m) in own.items()},
            )

    def add_pod(self, *fields):
        """A pod that comes back has its pool among the fields."""
        wish = self._dice.choice(["", "", self._dice.choice(list(self.pools.values()))])
        manifest = super().add_pod(*(*fields, wish)[:10])
        pool = self.pods[manifest["metadata"]["name"]].pool
        manifest["metadata"]["annotations"]["vgpu.io/pool"] = pool
        return manifest

    def world(self, **options):
        plain = vars(super().world(**options))
        return pool_oracle.World(**plain, pools=self.pools, shares=self.shares)

    def check_queues(self, world, placed):
        assert all(p.pool in ("", self.pools[at[0]]) for p, at in placed.items() if p.gpus)
        for queue, (_, _, limit, _) in self.queues.items():
            assert self.plan.view.used_by(queue) == world.used(queue, placed) <= limit
        for pool in "", *NAMED:
            here = world.charged_in(pool, placed)
            for queue in self.queues:
                guaranteed, limit = self.shares[queue, pool]
                assert self.plan.view.used_by(queue, pool) == world.used(queue, here) <= limit
                assert world.used(queue, filter(oracle.never_borrows, here)) <= guaranteed


@pytest.fixture(autouse=True)
def _with_pools(monkeypatch):
    monkeypatch.setattr(test_invariants, "Trial", PoolTrial)
    monkeypatch.setattr(test_invariants, "SEEDS", SEEDS)


def check_guarantees_come_first(seeds):
    """Returns how often a lone pod could have borrowed, although its guarantee had room."""
    choices = 0
    for seed in seeds:
        trial = PoolTrial(seed, scale=2)
        for _ in range(8):
            trial.plan.submit(*trial.new_job())
            world = trial.world()
            while (decision := trial.plan.step()) and not isinstance(decision, Bind | Nominate):
                pass
            if isinstance(decision, Bind) and len(decision.placements) == 1:
                [(pending, allocation)] = decision.placements
                pod = trial.pods[pending.name]
                places = (way[pod] for way in world.legal_ways([pod], []))
                is_owed = {at[0]: is_within_guarantee(world, pod, at) for at in places}
                assert is_owed[allocation.node] == any(is_owed.values()), f"{seed}: it borrows"
                choices += len(set(is_owed.values())) > 1
            trial.plan.settle()
    return choices


def is_within_guarantee(world, pod, place):
    pool = world.pool_at(place[0])
    used = world.used(pod.queue, world.charged_in(pool, world.running | {pod: place}))
    return not pod.gpus or used <= world.guaranteed(pod.queue, pool)


def test_a_pod_borrows_only_where_its_guarantee_has_no_room():
    assert check_guarantees_come_first(SEEDS) > len(SEEDS) / 8


def test_the_trials_find_a_pod_that_borrows_first(monkeypatch):
    monkeypatch.setattr(pools, "preferences", lambda *given: [given[-1]])
    with pytest.raises(AssertionError, match="it borrows"):
        check_guarantees_come_first(range(40))


def test_the_trials_find_reclaim_that_looks_at_the_wrong_pool(monkeypatch):
    def in_no_pool(entitlement, queue, pool, *, shedding=False):
        return entitlement._usage.owed(queue, "") > 0

    monkeypatch.setattr(Entitlement, "_is_within", in_no_pool)
    monkeypatch.setattr(test_invariants, "SEEDS", range(40))
    with pytest.raises(AssertionError, match=r"plans\(|least_cost"):
        test_at_rest_no_request_has_a_plan_and_explain_agrees_with_each_reason()
