"""Who gets which MIG instance, and what it costs."""

import pytest

from tests.mig.builders import MIB, MIXED, SEVEN, asking, cards, profile_of
from tests.moves.builders import movable
from tests.sharing.calendars import Calendar
from tests.support import builders
from tests.support.planning import Plan
from vgpu_api import names
from vgpu_api.errors import InvalidError
from vgpu_operator.core.model.policies import Cap, Measure
from vgpu_operator.core.placement.packing.room import RoomPolicy

NO_CAP_YET = {"conditions": [{"type": "NotEnforcing", "status": "True", "reason": "Missing"}]}


class Fleet:
    def __init__(self, *layouts, plan=None, **options):
        self.plan, self.profiles = plan or Plan(RoomPolicy()), {}
        self.add("n", *layouts, **options)

    def add(self, name, *layouts, status=None, **profile):
        listed = cards(name, *layouts, **profile)
        self.profiles |= {card["uuid"]: profile_of(card) for card in listed}
        return self.plan.add_node(name, cards=listed, status=status)

    def gets(self, name="p", **fields):
        """The profiles that a new pod is bound to, with "" for an ordinary GPU."""
        self.plan.submit(asking(name, **fields))
        placed = self.plan.settle().get(name)
        return placed and ",".join(self.profiles[uuid] for uuid in placed.loads)

    def why(self, name="p"):
        return self.plan.diagnoses[name].text


@pytest.mark.parametrize(
    ("fields", "profile"),
    [
        ({"memory": 1}, "1g.10gb"),
        ({"memory": 9856}, "1g.10gb"),
        ({"memory": "10Gi"}, "2g.20gb"),
        ({"memory": 1000, "cores": 14}, "1g.10gb"),
        ({"memory": 1000, "cores": 30}, "3g.40gb"),
        ({"memory": 1000, "cores": 43}, None),
        ({"memory_percent": 13}, "2g.20gb"),
        ({"memory": 40193}, None),
        ({"memory": 1000, "gpu": 2}, None),
        ({"memory": 1000, "mig": "none"}, None),
        ({"memory": 1000, "mig": "3g.40gb"}, "3g.40gb"),
        ({"memory": 20000, "mig": "2g.20gb"}, None),
        ({"gpu": 1, "mig": " 2G.20GB"}, "2g.20gb"),
        ({"gpu": 1, "mig": "any"}, None),
        ({"gpu": 1}, None),
    ],
    ids=str,
)
def test_a_request_gets_all_of_the_smallest_instance_that_covers_it(fields, profile):
    fleet = Fleet(MIXED)
    assert fleet.gets(**fields) == profile
    if profile:
        [held] = fleet.plan.view.allocations["p"].slices["main"]
        assert (held.gpu[:4], held.memory_mib, held.cores) == ("MIG-", MIB[profile], 100)
    else:
        assert "[NeverFits" in fleet.why()


def test_each_instance_goes_to_one_container_and_the_smallest_of_any_node_first():
    fleet = Fleet("3g.40gb 1g.10gb")
    fleet.add("m", "4g.40gb 2g.20gb")
    got = [fleet.gets(f"p{n}", memory=1000) for n in range(5)]
    assert got == ["1g.10gb", "2g.20gb", "3g.40gb", "4g.40gb", None]
    assert "every MIG instance that suits it is taken" in fleet.why("p4")
    assert "[NoCapacity" in fleet.why("p4")
    fleet.plan.remove("p1")
    assert list(fleet.plan.run()) == ["p4"]


@pytest.mark.parametrize("one_node", [True, False])
def test_an_instance_comes_before_an_ordinary_gpu_only_if_half_of_it_is_asked_for(one_node):
    fleet = Fleet(MIXED, *[""] * one_node)
    if not one_node:
        fleet.add("m", "")
    assert fleet.gets("small", memory=1000) == ""
    assert fleet.gets("snug", memory=8000) == "1g.10gb"
    assert fleet.gets("loose", memory=8000) == ""
    assert fleet.gets("by-word", memory=8000, mig="any") == "2g.20gb"
    assert fleet.gets("rest", memory=72_000) == ""
    assert fleet.gets("overflow", memory=1000) == "3g.40gb"


def test_a_whole_gpu_is_an_instance_only_with_the_single_strategy_and_as_a_last_resort():
    mixed = Fleet(SEVEN)
    assert mixed.gets(gpu=1) is None
    assert "1g.10gb of 9856 MiB; a whole GPU is an instance only with migStrategy" in mixed.why()
    single = Fleet(SEVEN, "", migStrategy="single")
    assert [single.gets(name, gpu=1) for name in "ab"] == ["", "1g.10gb"]
    assert single.gets("pair", gpu=2) is None
    assert single.gets("named", gpu=2, mig="1g.10gb") == "1g.10gb,1g.10gb"


def test_a_pod_that_names_a_profile_never_gets_an_ordinary_gpu_and_follows_a_new_layout():
    fleet = Fleet("")
    assert fleet.gets(gpu=1, mig="1g.10gb") is None
    assert "vgpu.io/mig asks for (wants a 1g.10gb instance; found no instance" in fleet.why()
    fleet.add("n", MIXED)
    assert list(fleet.plan.run()) == ["p"]
    with pytest.raises(InvalidError, match=r"write one profile such as 1g\.10gb"):
        fleet.gets("bad", gpu=1, mig="1g.10gb,2g.20gb")


@pytest.mark.parametrize(("status", "hard"), [({}, True), (NO_CAP_YET, False)])
def test_a_node_without_a_cap_offers_only_its_instances_to_a_pod_that_needs_one(status, hard):
    fleet = Fleet("", "3g.40gb", status=status)
    assert fleet.gets("other", gpu=1) == ""
    assert fleet.gets("first", memory=1000, hard=hard) == "3g.40gb"
    fleet.plan.remove("other")
    assert fleet.gets("second", memory=1000, hard=hard) is None
    assert fleet.gets("other", gpu=1) == ""
    assert fleet.gets("urgent", memory=1000, hard=hard, priority=1) == "3g.40gb"
    assert fleet.plan.evicted == ["first"]


def test_an_instance_is_charged_its_share_and_all_of_a_gpus_cost_no_more_than_one():
    fleet = Fleet(SEVEN, SEVEN, cost=2)
    fleet.plan.add_queue("q", limit=2)
    assert all(fleet.gets(f"p{n}", memory=1, queue="q") for n in range(7))
    assert fleet.plan.view.used_by("q") == 7 * 284
    assert fleet.gets(memory=1, queue="q") is None
    assert "would add 0.284 or more." in fleet.why()
    assert [card["cost"] for card in cards("n", MIXED)] == [0.493, 0.285, 0.142]
    assert 0.99 < sum(card["cost"] for card in cards("n", "4g.40gb 3g.40gb")) <= 1


@pytest.mark.parametrize(
    ("measure", "most"), [(Measure.MEMORY, 20_000), (Measure.PERCENT, 25), (Measure.CORES, 30)]
)
def test_a_quota_counts_an_instance_as_its_part_of_the_gpu(measure, most):
    fleet = Fleet(SEVEN)
    fleet.plan.planner.set_caps({"default": [Cap("gpus", names.MEMORY, measure, (), most)]})
    assert [bool(fleet.gets(name, gpu=1, mig="1g.10gb")) for name in "abp"] == [True, True, False]
    assert "[OverQuota" in fleet.why()


def test_an_owner_reclaims_just_the_instance_that_suits_it_within_its_pool():
    fleet = Fleet(MIXED, status={"pool": "a100"})
    fleet.plan.add_queue("owner", pools={"a100": {"guaranteed": "300m"}})
    fleet.plan.add_queue("guest")
    for name in "small", "middle", "large":
        fleet.gets(name, memory=1, queue="guest")
    assert fleet.gets("too-much", memory=30_000, queue="owner") is None
    assert fleet.gets(memory=15_000, queue="owner") == "2g.20gb"
    assert fleet.plan.evicted == ["middle"]


def test_containers_that_run_together_get_an_instance_each():
    fleet = Fleet("2g.20gb 1g.10gb")
    lasting = (builders.container(name, memory=1000) for name in "ab")
    placed = fleet.plan.place(builders.pod("p", *lasting, init=[builders.container("i", memory=1)]))
    assert (len(placed.loads), placed.charge) == (2, 285 + 142)


def test_a_movable_pod_gives_up_an_instance_that_is_too_large_for_it():
    fleet = Fleet("3g.40gb 1g.10gb")
    fleet.gets("first", memory=1000)
    fleet.plan.place(movable("squatter", memory=1000))
    assert fleet.gets(memory=30_000) is None
    assert "[NoCapacity" in fleet.why()
    fleet.plan.remove("first")
    fleet.plan.now += 60
    assert "p" in fleet.plan.settle()
    assert fleet.plan.evicted == ["squatter"]


def test_free_instances_that_are_each_too_small_are_not_called_fragmented():
    fleet = Fleet("2g.20gb 1g.10gb 1g.10gb 1g.10gb")
    fleet.gets("first", memory=15_000)
    assert fleet.gets(memory=15_000) is None
    assert "[NoCapacity" in fleet.why()


@pytest.mark.parametrize(("strategy", "secured"), [("mixed", 0), ("single", 2)])
def test_a_reservation_takes_instances_only_where_they_count_as_gpus(strategy, secured):
    calendar = Calendar()
    Fleet("", SEVEN, plan=calendar.plan, migStrategy=strategy)
    calendar.plan.add_queue("q")
    calendar.reserve("r", queue="q", gpus=2, end=3600)
    calendar.run()
    assert calendar.bodies["r"]["status"]["gpus"] == f"{secured}/2"


def test_a_reserved_gpu_beside_one_in_mig_mode_comes_with_half_of_the_cpus():
    calendar = Calendar()
    fleet = Fleet("", SEVEN, plan=calendar.plan)
    calendar.plan.add_queue("q")
    calendar.reserve("r", queue="q", gpus=1, end=3600)
    calendar.run()
    assert fleet.gets("greedy", memory=1, cpu=33) is None
    assert fleet.gets("modest", memory=1, cpu=32) == "1g.10gb"


def test_a_resize_of_an_instance_is_refused_by_name():
    fleet = Fleet(MIXED)
    fleet.gets(memory=8000)
    fleet.plan.resize("p", "main=4Gi")
    fleet.plan.run()
    assert fleet.plan.answers["p"].reason == "Invalid"
    assert "has a MIG instance, whose size is fixed" in fleet.plan.answers["p"].message
    assert fleet.plan.view.allocations["p"].slices["main"][0].memory_mib == 9856
