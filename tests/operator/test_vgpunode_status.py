"""How soon `kubectl get vgpunodes` shows a change, on virtual time, and at how many writes."""

import asyncio
import itertools
import random

import pytest

from tests.support import builders
from tests.support.builders import pod
from vgpu_operator.status.vgpunode_status import VGPUNodeUsage
from vgpu_operator.writing.outbox import Outbox

NODES = [f"n{number}" for number in range(40)]


class Rows:
    """The real reporter beside a plan, and the VGPUNodes that it writes to."""

    def __init__(self, plan):
        self.plan, self.stored, self.written = plan, {}, []
        self.lull = asyncio.Event()
        self.lull.set()
        self._serial = itertools.count()
        for name in NODES:
            plan.add_node(name, 100_000)
            self.stored[name] = builders.vgpunode(name, builders.gpus(name, 100_000))
            self.change(name)
        outbox, urgent = Outbox(self, self.lull.wait), Outbox(self, lambda: asyncio.sleep(0))
        for job in outbox, urgent, VGPUNodeUsage(plan.handlers, outbox, urgent):
            plan.start(job.run())

    def __getitem__(self, name):
        return self.stored[name]["status"].get("usage", {})

    def change(self, name, **status):
        self.stored[name]["status"] |= status
        self.stored[name]["metadata"]["resourceVersion"] = str(next(self._serial))
        self.plan.handlers.vgpunode_body(self.stored[name])

    def break_gpu(self, name):
        self.change(name, gpus=builders.gpus(name, 100_000, healthy=False, reason="XID 79"))

    async def patch(self, path, body):
        self.written.append(name := path.split("/")[-2])
        usage = body["status"]["usage"]
        self.change(name, usage={key: it for key, it in usage.items() if it is not None})

    def wait(self, seconds, *, busy=()):
        """A pod comes to one of the `busy` nodes every 20 ms."""
        rng = random.Random(1)
        for _ in range(round(seconds / 0.02)):
            if busy:
                name = rng.choice(busy)
                held = {"gpu": builders.gpus(name, 0)[0]["uuid"], "memoryMiB": 1, "cores": 0}
                self.plan.add_running(pod(f"p{next(self._serial)}"), name, {"main": [held]})
            self.plan.now += 0.02
            self.plan.run()


@pytest.fixture
def rows(plan):
    yield Rows(plan)
    plan.stop_jobs()


def test_on_a_quiet_cluster_every_row_is_written_once_within_a_second(rows):
    rows.wait(1)
    assert [rows[name]["ready"] for name in NODES] == ["True"] * len(NODES)
    rows.wait(5)
    assert sorted(rows.written) == sorted(NODES)


def test_on_busy_nodes_usage_is_seconds_old_at_most_and_one_write_has_many_changes(rows):
    rows.wait(2, busy=NODES)
    before = {name: len(rows.plan.view.node(name).allocations) for name in NODES}
    rows.wait(3.5, busy=NODES)
    assert all(rows[name]["pods"] >= before[name] for name in NODES)
    assert max(map(rows.written.count, NODES)) <= 2


@pytest.mark.parametrize("had_rows", [True, False])
def test_health_does_not_wait_for_a_lull_between_binds(rows, had_rows):
    rows.wait(1 if had_rows else 0)
    rows.lull.clear()
    rows.written.clear()
    rows.wait(4, busy=NODES)
    rows.break_gpu("n7")
    rows.wait(0.1, busy=NODES)
    assert (rows["n7"]["ready"], rows["n7"]["gpus"]) == ("False", "0/1")
    assert "XID 79" in rows["n7"]["reason"]
    assert rows.written == ["n7"]

    rows.lull.set()
    rows.wait(3.2)
    assert all(rows[name]["pods"] == len(rows.plan.view.node(name).allocations) for name in NODES)
