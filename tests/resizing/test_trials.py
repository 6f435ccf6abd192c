"""Random orders of resizes, binds, allocations, failing writes and crashes."""

import collections
import contextlib
import itertools
import random

import pytest

from tests.sharing.builders import member
from tests.support.builders import container, pod
from tests.support.planning import as_pod
from tests.support.seeds import seeds
from vgpu_api import names, resizes, slices
from vgpu_api.client.failures import KubeError
from vgpu_operator.core.model.policies import Cap, Measure
from vgpu_operator.writing import takeover
from vgpu_operator.writing.writer import Writer

SEEDS = seeds(20)
GPU_MIB, LIMIT, QUOTA_MIB = 8192, 1000, 15_360


class Trial:
    """The leader's watch lags, and its writes fail, lose their answer or land late."""

    def __init__(self, world, seed):
        self.world, self.rng = world, random.Random(seed)
        self.is_calm = False
        self.late, self.lagging = [], collections.deque()
        self._names = itertools.count()
        self.plan.add_queue("limited", limit=f"{LIMIT}m")
        self._set_quota(self.plan.planner)
        self._make_unreliable()

    @property
    def plan(self):
        return self.world.plan

    @property
    def bound(self):
        found = (as_pod(each) for each in self.plan.manifests.values())
        return {each.metadata.name: each for each in found if each.spec.node_name}

    def act(self):
        world = self.world
        weights = {
            self.submit: 4,
            self.ask: 8,
            self.allocate: 6,
            self.remove: 2,
            self.plan.step: 10,
            self.plan.run: 12,
            self.catch_up: 12,
            self.land_late: 4,
            self.pass_time: 4,
            self.fail_over: 1,
            self.restart_container: 1,
            world.restart_agent: 1,
            world.watch: 10,
            world.poll: 14,
            world.publish: 10,
        }
        self.rng.choices(list(weights), weights.values())[0]()

    def submit(self):
        rng, name = self.rng, f"p{next(self._names)}"
        amount = rng.choice([{"memory": 1024 * rng.randint(1, 5)}, {"memory_percent": 25}])
        manifest = member(
            name,
            queue=rng.choice(["limited", None]),
            priority=rng.choice([0, 0, 10]),
            gpu=rng.choice([1, 1, 1, 2]),
            **amount,
        )
        if rng.random() < 0.25:
            manifest["spec"]["containers"].append(container("second", memory=1024))
        self.plan.submit(manifest)

    def ask(self):
        if bound := self.bound:
            name = self.rng.choice(list(bound))
            asked = (each for each in slices.of_pod(bound[name]) if self.rng.random() < 0.9)
            self.plan.resize(name, ",".join(f"{c}={self.rng.randint(1, 6)}Gi" for c in asked))

    def allocate(self):
        """Without the library, a container keeps to the size that it is told."""
        for each in self.world.containers.values():
            mib = self.rng.choice([0, each.used_mib // 2, self.rng.randint(1, 6144)])
            if self.world.library or mib <= max(each.used_mib, min(each.told)):
                each.use(mib)

    def remove(self):
        if names_ := self.plan.terminating or list(self.plan.manifests):
            name = self.rng.choice(names_)
            self.catch_up()
            self.plan.remove(name)
            self.world.containers = {k: c for k, c in self.world.containers.items() if k[0] != name}

    def restart_container(self):
        if self.world.containers:
            self.world.restart(*self.rng.choice(list(self.world.containers)))

    def pass_time(self):
        self.plan.now += self.rng.choice([1, 5, 200])

    def catch_up(self):
        while self.lagging:
            self.plan.handlers.bound_pod(self.lagging.popleft())

    def land_late(self):
        if self.late:
            self.plan.start_at_once(self._land(*self.late.pop(self.rng.randrange(len(self.late)))))

    def fail_over(self):
        """The successor's pods have other versions, so the writes on their way are renumbered."""
        live = [(path, body) for path, body in self.late if self._would_land(path, body)]
        self.lagging.clear()
        self.world.plan = plan = self.plan.successor(prepare=self._set_quota)
        self.late = [
            (path, {"metadata": body["metadata"] | self._version(path)}) for path, body in live
        ]
        self._make_unreliable()
        writer = Writer(plan.api, _permit)
        growing = [pod.key for pod in plan.handlers.resized.growing()]
        plan.start_at_once(takeover.void_pods(writer, growing))
        self.catch_up()

    def check(self):
        world, bound = self.world, self.bound
        booked, charged = collections.Counter(), 0
        for each in bound.values():
            assignment = slices.assignment_of(each)
            for held in itertools.chain(*assignment.containers.values()):
                booked[held.gpu] += held.memory_mib
            if assignment.queue == "limited" and not each.metadata.deletion_timestamp:
                charged += assignment.charge
        assert max(booked.values(), default=0) <= GPU_MIB
        assert booked.total() <= QUOTA_MIB
        assert charged <= LIMIT
        for (name, container_name), running in world.containers.items():
            held = slices.of_pod(bound[name])[container_name]
            caps = running.caps if world.library else [running.used_mib] * len(held)
            assert all(
                running.used_mib <= c <= s.memory_mib for c, s in zip(caps, held, strict=True)
            )
        assert world.events == []

    def check_at_rest(self):
        """Once all is well and nothing is in use, whatever still waits has a true reason."""
        self.is_calm = True
        self.catch_up()
        for each in self.world.containers.values():
            each.use(0)
        for _ in range(4):
            self.plan.now += 10
            self.plan.settle()
            self.world.settle()
        self.check()
        for name, each in self.bound.items():
            wanted, held = resizes.wanted_by(each), slices.of_pod(each)
            assert self.plan.view.allocations[name].slices == held
            for container_name, mib in wanted.items():
                sizes = [s.memory_mib for s in held[container_name]]
                assert self.world.containers[name, container_name].told == sizes
                assert max(sizes) <= mib
            is_met = all(s.memory_mib == wanted[c] for c in wanted for s in held[c])
            assert not wanted or (self.plan.answers[name].reason == "Resized") == is_met
        if not self.plan.view.fence_count:
            self._check_free_room_can_be_had()

    def _check_free_room_can_be_had(self):
        node = self.plan.view.node("n")
        free_mib = max(gpu.free_mib(node.load(gpu)) for gpu in node.gpus)
        newcomer = pod("newcomer", memory=free_mib)
        newcomer["metadata"]["namespace"] = "without-a-quota"
        assert not free_mib or self.plan.place(newcomer)
        self.world.watch()

    def _make_unreliable(self):
        api, plan = self.plan.api, self.plan
        self._patch = api.patch

        def report(changed):
            is_running = (
                changed.spec.node_name and changed.metadata.uid not in plan.handlers.pending
            )
            if is_running and not self.is_calm:
                self.lagging.append(changed)
            else:
                plan._report(changed)

        async def patch(path, body, style="merge"):
            is_resize = style == "merge" and names.RESIZE_RECORD in body["metadata"]["annotations"]
            fate = self.rng.randrange(7) if is_resize and not self.is_calm else None
            if fate in (0, 1):
                self.late.append((path, body))
            elif fate == 2:
                await self._patch(path, body)
            elif fate != 3:
                return await self._patch(path, body, style)
            raise KubeError(403 if fate == 3 else 0, "it failed")

        api._on_change, api.patch = report, patch

    async def _land(self, path, body):
        with contextlib.suppress(KubeError):
            await self._patch(path, body)

    def _version(self, path):
        manifest = self.plan.manifests.get(path.split("/")[-2])
        return {"resourceVersion": manifest and manifest["metadata"]["resourceVersion"]}

    def _would_land(self, path, body):
        return self._version(path).items() <= body["metadata"].items()

    def _set_quota(self, planner):
        planner.set_caps({"default": [Cap("gpus", names.MEMORY, Measure.MEMORY, (), QUOTA_MIB)]})


async def _permit():
    pass


@pytest.mark.parametrize("seed", SEEDS)
def test_no_order_of_events_overbooks_a_gpu_or_sets_a_cap_below_the_use(new_world, seed):
    trial = Trial(new_world(GPU_MIB, GPU_MIB, library="libvgpu.so" if seed % 3 else ""), seed)
    for _ in range(400):
        trial.act()
        trial.check()
    trial.check_at_rest()
