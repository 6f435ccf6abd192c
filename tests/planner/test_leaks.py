"""Pods that have come and gone leave nothing behind in the planner."""

import collections
import gc

import pytest

from tests.sharing.builders import gang_of, member


def entries_under(root):
    """In all the containers that it can reach, short of code."""
    seen, todo, entries = set(), [root], 0
    while todo:
        if id(each := todo.pop()) not in seen and not callable(each):
            seen.add(id(each))
            entries += len(each) if isinstance(each, dict | set | list | collections.deque) else 0
            todo += gc.get_referents(each)
    return entries


def come_and_go(plan, numbers, *, leading):
    for number in numbers:
        pods = [*gang_of(f"g{number}-", 2, cpu=1), member(f"lone{number}", cpu=1)]
        plan.submit(*pods)
        if leading:
            assert len(plan.run()) == len(pods)
        for manifest in pods:
            if not leading:
                plan.add_running(manifest, "n")
            plan.remove(manifest["metadata"]["name"])
    plan.run() if leading else plan.planner.stand_by()


@pytest.mark.parametrize("leading", [True, False], ids=["as leader", "as standby"])
def test_the_planner_does_not_grow_with_the_pods_that_it_has_seen(plan, leading):
    plan.add_node("n", 1000)
    come_and_go(plan, range(50), leading=True)
    before = entries_under(plan.handlers)
    come_and_go(plan, range(50, 350), leading=leading)
    assert entries_under(plan.handlers) - before < 100
