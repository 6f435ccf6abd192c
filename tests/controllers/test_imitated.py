"""The real controllers' cases again, from imitations of their pods, on virtual time."""

import copy

import pytest

from tests.controllers import cases, imitations
from tests.controllers.stage import CLAIMANTS, has_gpus, is_bound
from tests.sharing.builders import member
from tests.support import planning
from vgpu_api import names
from vgpu_cli import manifests
from vgpu_operator.core.model.reasons import Code
from vgpu_operator.parsing.dialects import options

SCHEDULERS = frozenset([names.SCHEDULER, cases.PLUGINS])


@pytest.fixture(autouse=True)
def _stop_reading_owners():
    yield
    planning.stop_reading_owners()


class Controller:
    """Keeps a workload's pods in being, wave by wave."""

    def __init__(self, plan, case):
        self._plan, self._made = plan, imitations.of(case)
        plan.handlers.schedulers = SCHEDULERS
        for owner in imitations.with_uid(case.manifest), *self._made.between:
            plan.add_owner(owner)
        if self._made.group:
            kind, spec = self._made.group
            plan.set_groups(kind, **{imitations.ANY: spec})

    def settle(self):
        """Lets ten minutes pass as well, in which nothing that has to wait may time out."""
        for seconds in 0, 600:
            self._plan.now += seconds
            while self._plan.settle() | self._create_missing():
                pass

    def pods(self):
        return {name: pod for name, pod in self._plan.manifests.items() if "claim" not in name}

    def bound_gpus(self):
        return sum(has_gpus(pod) and is_bound(pod) for pod in self.pods().values())

    def _create_missing(self):
        created = {}
        for wave in self._made.waves:
            for pod in copy.deepcopy(wave):
                if (name := pod["metadata"]["name"]) not in self._plan.manifests:
                    manifests.admit(pod, options.DEFAULT, SCHEDULERS)
                    if pod["spec"].get("schedulerName") in SCHEDULERS:
                        self._plan.submit(created.setdefault(name, pod))
            ours = (self._plan.manifests.get(pod["metadata"]["name"]) for pod in wave)
            if not all(map(is_bound, filter(None, ours))):
                break
        return created


@pytest.mark.parametrize("case", cases.OTHERS.values(), ids=cases.OTHERS)
def test_a_workload_keeps_to_its_limit_and_comes_back_from_a_reclaim(plan, case):
    for name in "ab":
        plan.add_node(name, *[80_000] * 4, labels={"rack": name})
    if not case.names_its_queue:
        plan.planner.set_namespace("default", {names.QUEUE: cases.TEAM})
    plan.add_queue("owner", guaranteed=CLAIMANTS, namespaces=["default"])
    plan.add_queue(cases.TEAM, limit=cases.GPUS - 1)
    controller = Controller(plan, case)
    controller.settle()
    assert controller.bound_gpus() == case.bound
    assert {each.code for each in plan.diagnoses.values()} == {Code.OVER_LIMIT}

    plan.add_queue(cases.TEAM, limit=cases.GPUS)
    controller.settle()
    assert (controller.bound_gpus(), plan.evicted) == (cases.GPUS, [])
    before = sorted(controller.pods())

    claims = [f"claim-{n}" for n in range(CLAIMANTS)]
    plan.submit(*(member(name, queue="owner", gpu=1) for name in claims))
    controller.settle()
    assert all(is_bound(plan.manifests[name]) for name in claims)
    assert sorted(plan.evicted) == before if case.is_gang else len(plan.evicted) == 1
    assert controller.bound_gpus() == case.bound

    for name in claims:
        plan.remove(name)
    controller.settle()
    assert controller.bound_gpus() == cases.GPUS
    assert all(map(is_bound, controller.pods().values()))
