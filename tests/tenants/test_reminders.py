"""A waiting pod's event is repeated before the API server drops it. Time is virtual."""

import collections
import itertools
from types import SimpleNamespace

from tests.sharing.builders import member
from tests.support.planning import Plan
from vgpu_api.client.failures import KubeError
from vgpu_operator.status.reminders import Reminders
from vgpu_operator.writing.outbox import Lane, Outbox

TTL_S = 3600
NOW = 1_800_000_000


class Leader:
    """The real outbox and reminders beside a plan. `posted` has each event's time and body."""

    def __init__(self, plan):
        self.plan, self.posted, self.error = plan, [], None
        self.clock = SimpleNamespace(now=lambda: plan.server_time)
        self.outbox = Outbox(self, self.permit)
        plan.start(Reminders(plan.handlers.pending, plan.diagnoses, self.outbox).run())
        plan.run()

    async def post(self, path, body):
        if self.error:
            raise self.error
        self.posted.append((self.plan.server_time, body))

    async def permit(self):
        pass

    def wait(self, seconds, *, step_s=1):
        for _ in range(round(seconds / step_s)):
            self.plan.run()
            self.plan.now += step_s

    def times(self, name):
        return [at for at, body in self.posted if body["involvedObject"]["name"] == name]


def with_waiting(count):
    plan = Plan()
    plan.set_server_time(NOW)
    plan.add_node("n", 1000)
    plan.place(member("holder", gpu=1))
    plan.submit(*(member(f"p{n}", gpu=1) for n in range(count)))
    return plan


def test_a_waiting_pod_is_never_without_an_event_whenever_leaders_change():
    leader, times = Leader(with_waiting(1)), [NOW]
    for term_s in 1700, 1700, 8000, 200, 1750, 4000:
        leader.wait(term_s, step_s=10)
        times += leader.times("p0")
        assert leader.times("holder") == []
        leader = Leader(leader.plan.successor())
    gaps = [b - a for a, b in itertools.pairwise([*times, leader.plan.server_time])]
    assert max(gaps) < 0.6 * TTL_S
    assert len(times) < 16


def test_it_has_the_current_reason_and_stops_once_the_pod_is_bound():
    leader = Leader(with_waiting(1))
    leader.wait(1700, step_s=10)
    assert leader.posted == []
    leader.plan.add_queue("default", parent="missing")
    leader.wait(300, step_s=10)
    [(_, event)] = leader.posted
    assert (event["reason"], event["type"]) == ("FailedScheduling", "Warning")
    assert "[QueueInvalid]" in event["message"]
    leader.plan.remove_queue("default")
    leader.plan.remove("holder")
    leader.wait(TTL_S, step_s=10)
    assert len(leader.posted) == 1


def test_a_new_leader_repeats_a_backlog_at_a_bounded_rate():
    plan = with_waiting(100)
    plan.now += 3000
    leader = Leader(plan.successor())
    leader.wait(59)
    leader.wait(10, step_s=0.01)
    assert len(leader.posted) == 100
    assert max(collections.Counter(int(at) for at, _ in leader.posted).values()) <= 20


def test_every_other_report_goes_first():
    leader = Leader(with_waiting(1))
    leader.outbox.put(Lane.USAGE, "a report that has not been written yet", leader.permit)
    leader.wait(2000, step_s=10)
    assert leader.posted == []
    leader.outbox.cancel(Lane.USAGE, "a report that has not been written yet")
    leader.wait(20, step_s=10)
    assert len(leader.posted) == 1


def test_one_that_failed_is_tried_again_unless_it_was_refused():
    for status, count in (503, 1), (403, 0):
        leader = Leader(with_waiting(1))
        leader.error = KubeError(status, "no")
        leader.wait(2000, step_s=10)
        leader.error = None
        leader.wait(200, step_s=10)
        assert len(leader.posted) == count
