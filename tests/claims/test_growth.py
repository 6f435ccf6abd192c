"""Claims cost in proportion to their number, and leave nothing behind."""

import cProfile
import pstats

from tests.planner.test_leaks import entries_under
from tests.sharing.builders import gang_of, member
from tests.sharing.calendars import EPOCH, Calendar
from tests.support import dra
from tests.support.dra import devices, gpus, naming, nic, nics
from vgpu_operator.core.preemption.units import Unit

PART = devices(gpus(), memory="10Mi")


def calls_in(work):
    """A measure of cost that no clock disturbs."""
    with cProfile.Profile() as profile:
        work()
    return pstats.Stats(profile).total_calls


def test_a_pod_costs_no_more_beside_many_whose_claims_are_missing(world):
    def cost_beside(missing):
        world.submit(*(naming(member(f"m{n}"), f"missing{n}") for n in missing))
        world.run()
        return calls_in(lambda: world.place(world.own(member(f"p{len(missing)}"), PART)))

    world.node("n")
    assert cost_beside(range(1)) * 2 > cost_beside(range(1, 40))


def test_a_pool_that_several_nodes_reach_costs_no_more_beside_many_others(world):
    def publish(name):
        world.publish(dra.resource_slice(name, *map(nic, "abcdefgh"), nodeName=""))

    costs = [calls_in(lambda n=n: publish(f"pool{n}")) for n in range(30)]
    assert costs[-1] < 2 * costs[0]


def test_a_reservation_looks_at_each_pod_with_a_claim_only_a_few_times(world, monkeypatch):
    looks, slot = [], Unit.members
    world.set_server_time(EPOCH)
    world.add_queue("owner")
    for number in range(10):
        world.node(f"n{number}")
    world.submit(*(world.own(member(f"p{number}"), PART) for number in range(100)))
    placed = world.run()
    counted = property(lambda unit: looks.append(unit) or slot.__get__(unit), slot.__set__)
    monkeypatch.setattr(Unit, "members", counted)
    calendar = Calendar()
    calendar.plan = world
    calendar.reserve("r", queue="owner", gpus=1, start=1000, end=2000)
    world.run()
    assert 100 == len(placed) < len(looks) < 100 * 50


def test_claims_that_have_come_and_gone_leave_nothing_behind(world):
    def come_and_go(numbers):
        for number in numbers:
            world.claim(shared := f"c{number}", PART)
            pods = [naming(pod, shared) for pod in gang_of(f"g{number}-", 2)]
            pods.append(world.own(member(f"lone{number}"), devices(gpus(), nics(), memory="1Mi")))
            world.submit(*pods)
            assert len(world.run()) == len(pods)
            for pod in pods:
                world.remove(pod["metadata"]["name"])
            while world.claims:
                world.handlers.claims.claim_gone(f"default/{world.claims.popitem()[0]}")
        world.wait(11)  # The event loop keeps a cancelled timeout until its time.

    world.node("n", 1, nic("a"))
    come_and_go(range(5))
    before = entries_under(world.handlers)
    come_and_go(range(5, 35))
    assert entries_under(world.handlers) - before < 20
