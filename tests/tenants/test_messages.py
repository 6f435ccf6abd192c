"""Random histories of three tenants. Nothing that one of them can read names another's objects."""

import itertools
import random
import re
from unittest import mock

import pytest

from tests.sharing.builders import apart, member
from tests.support.planning import Plan
from tests.support.seeds import seeds
from vgpu_api.client.failures import KubeError
from vgpu_operator.core import cycle
from vgpu_operator.core.decisions import Nominate
from vgpu_operator.core.model.policies import Pdb
from vgpu_operator.core.model.reservations import Reservation
from vgpu_operator.status import queue_status, reservation_status
from vgpu_operator.status.pod_status import PodStatus

SEEDS = seeds(25)
NAMESPACES = ("alice", "bruno", "chloe")  # Each is in the name of all that it has.
NOW = 1_800_000_000


class Tenants:
    def __init__(self, seed, told):
        self.rng, self.told, self.serials = random.Random(seed), told, itertools.count()
        self.plan = Plan()
        self.plan.set_server_time(NOW)
        for name in "n0", "n1":
            self.plan.add_node(name, *[4] * self.rng.randint(1, 2))
        self.plan.add_queue("a", guaranteed=1, minRuntime=self.rng.choice(["0s", "5m"]))
        self.plan.add_queue("b", guaranteed=1, limit=3)
        self.plan.add_queue("c")

    def play(self, moves):
        odds = {self.submit: 10, self.end: 2, self.reap: 3, self.wait: 3, self.protect: 2}
        odds |= {self.refuse: 1, self.reserve: 1, self.crash: 1}
        for _ in range(moves):
            self.rng.choices(list(odds), list(odds.values()))[0]()
            self.plan.run()
            self.plan.recover()
            self.read_the_objects()

    def submit(self):
        rng, namespace = self.rng, self.rng.choice(NAMESPACES)
        fields = {"queue": rng.choice("abc"), "priority": rng.randint(0, 2)}
        fields["memory"] = rng.choice([1, 2, 4, 4])
        if (count := rng.choice([1, 1, 2])) > 1:
            fields |= {"gang": f"{namespace}-gang{next(self.serials)}", "size": 2}
        elif rng.random() < 0.2:
            fields["spec"] = apart("vgpu.io/queue", "a")
            [[term]] = fields["spec"]["affinity"]["podAntiAffinity"].values()
            term["namespaceSelector"] = {}
        for serial in itertools.islice(self.serials, count):
            pod = member(f"{namespace}-pod{serial}", **fields)
            pod["metadata"] |= {"namespace": namespace, "uid": f"uid-{serial}"}
            self.plan.submit(pod)

    def end(self):
        if running := [n for n, pod in self.plan.manifests.items() if "nodeName" in pod["spec"]]:
            self.plan.remove(self.rng.choice(running))

    def reap(self):
        for name in self.plan.terminating:
            self.plan.remove(name)

    def wait(self):
        self.plan.now += self.rng.choice([10, 310, 310])

    def protect(self):
        budgets = (
            Pdb(key=f"{each}/{each}-budget", namespace=each, selector=(), allowed=0)
            for each in self.rng.sample(NAMESPACES, self.rng.randint(0, 3))
        )
        self.plan.planner.set_pdbs({each.key: each for each in budgets})

    def refuse(self):
        self.plan.fail("dry-run", KubeError(403, "a policy keeps it"))
        self.submit()

    def reserve(self):
        start = self.plan.server_time + self.rng.choice([0, 300])
        own = {"name": "friday", "uid": str(next(self.serials)), "queue": "a", "gpus": 1}
        self.plan.planner.set_reservations([Reservation(**own, start=start, end=start + 600)])

    def crash(self):
        self.plan.hang("evict")
        self.submit()
        self.plan.run()
        self.plan = self.plan.successor()

    def read_the_objects(self):
        for metadata in (pod["metadata"] for pod in self.plan.manifests.values()):
            self.told(metadata["namespace"], str(metadata["annotations"]))
        self.told(None, str(queue_status.summaries(self.plan.view)))
        for occupancy in self.plan.view.reservations():
            self.told(None, str(reservation_status.summary(occupancy)))


def play(seeds):
    """Returns every text that anybody could read."""
    texts = set()

    def told(reader, text):
        texts.add(text)
        assert {each for each in NAMESPACES if each in text} <= {reader}, f"{reader} reads: {text}"

    def waiting(status, uid, diagnosis, write=PodStatus.waiting):
        if pending := status._handlers.pending.get(uid):
            told(pending.subject.namespace, diagnosis.text)
        write(status, uid, diagnosis)

    events = []
    with (
        mock.patch.object(PodStatus, "waiting", waiting),
        mock.patch.object(PodStatus, "post", lambda _, event: events.append(event)),
    ):
        for seed in seeds:
            Tenants(seed, told).play(30)
            while events:
                told(events[-1].subject.namespace, events.pop().message)
    return texts


def test_no_tenant_can_read_the_name_of_anothers_pod_gang_or_budget():
    texts = "\n".join(play(SEEDS))
    wanted = [
        r"It evicts \d+ pods? outside its namespace",
        r"It evicts \w+/\w+-pod",
        r"Evicted for \d+ pods? of queue . in another namespace, by reclaim",
        r"Evicted for \d+ pods? of queue . in another namespace, by preemption",
        r"Evicted for \w+/\w+-pod",
        "by resumption",
        "a disruption budget of another namespace forbids it",
        r"disruption budget \w+/\w+-budget forbids it",
        "the API server, for a pod of another namespace, forbids it",
        "kept for a pod of queue",
        "kept for the replacement of a pod of queue",
        "Reservation friday keeps",
        "work that it may not evict",
    ]
    assert [each for each in wanted if not re.search(each, texts)] == []


def test_the_trials_find_an_event_that_names_the_request(monkeypatch):
    in_full = Nominate.requester_for
    monkeypatch.setattr(Nominate, "requester_for", lambda self, _: in_full(self, None))
    with pytest.raises(AssertionError, match="reads: Evicted for"):
        play(SEEDS)


def test_the_words_of_a_bug_stay_off_the_pod(plan, monkeypatch):
    def attempt_of(*_):
        raise KeyError("bruno/secret")

    monkeypatch.setattr(cycle, "attempt_of", attempt_of)
    plan.submit(member("p", gpu=1))
    refusal = plan.planner.step()
    assert re.search(r"KeyError in .*attempt_of, line \d+", refusal.diagnosis.text)
    assert "secret" not in refusal.diagnosis.text
    assert "secret" in repr(refusal.error)
