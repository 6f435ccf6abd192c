"""Claims for our GPUs, in the ledger, the queues and the quotas that limits are in."""

import json

import msgspec
import pytest

from tests.sharing.builders import annotated, gang_of, member
from tests.sharing.calendars import EPOCH, Calendar
from tests.support import builders, dra
from tests.support.cluster import slices_of
from tests.support.dra import devices, gpus, naming, nic, nics
from vgpu_api import names
from vgpu_api.k8s.resource_claims import PCIE_ROOT
from vgpu_api.slices import Slice
from vgpu_api.vgpunodes import VGPUNode
from vgpu_cli.views import gpus as status
from vgpu_operator.core.model.policies import Cap, Measure
from vgpu_operator.core.model.reasons import Code

PART = devices(gpus(), memory="600Mi", cores=30)


def shared(world, *pods, spec=PART):
    world.claim("c", spec)
    world.submit(*(naming(pod, "c") for pod in pods))
    return world.run()


def test_a_claim_and_a_limit_share_one_gpu_and_never_overbook_it(world):
    [uuid] = world.node("n")
    world.place(world.own(member("claimer", queue=None), PART))
    record = world.record_of("claimer-own")
    assert (record.requests, record.whole) == ({"gpu": (Slice(uuid, 600, 30),)}, frozenset())
    assert (record.queue, record.charge, world.view.used_by("default")) == ("default", 600, 600)
    assert world.devices_of("claimer-own") == [("n", uuid.lower())]
    assert slices_of(world.manifests["claimer"]) == {
        "main": [{"gpu": uuid, "memoryMiB": 600, "cores": 30}]
    }
    for leader in world.successor(), world:
        assert leader.place(member("too-large", memory=401)) is None
        assert leader.place(member("fits", memory=400))
        assert leader.place(leader.own(member("late"), devices(gpus(), memory="1Mi"))) is None


def test_a_claim_without_an_amount_is_for_whole_gpus_on_a_node_that_takes_claims(world):
    world.node("old", 2, takes_claims=False)
    assert world.place(world.own(member("p"), devices(gpus(count=2)))) is None
    assert "1 node not taking claims for GPUs" in world.why("p")
    uuids = world.node("n", 2)
    world.run()
    assert world.record_of("p-own").requests == {"gpu": tuple(Slice(u, 1000, 100) for u in uuids)}
    assert world.record_of("p-own").whole == {"gpu"}


def test_a_claim_counts_against_its_queues_limit_and_its_namespaces_quota(world):
    world.node("n", 2)
    world.add_queue("q", limit="1")
    world.submit(*(world.own(member(name, queue="q"), PART) for name in "ab"))
    assert (world.run().keys(), world.diagnoses["b"].code) == ({"a"}, Code.OVER_LIMIT)
    world.planner.set_caps({"default": [Cap("quota", "memory", Measure.MEMORY, (), 1000)]})
    world.place(world.own(member("c"), PART))
    assert world.diagnoses["c"].code is Code.OVER_QUOTA


def test_a_shared_claim_is_booked_once_until_it_is_freed(world):
    world.node("n")
    world.node("m")
    placed = shared(world, *map(member, "abc"))
    [node] = {each.node for each in placed.values()}
    assert sorted(world.consumers_of("c")) == ["a", "b", "c"]
    assert slices_of(world.manifests["c"]) == slices_of(world.manifests["a"]) != {}
    for name in "abc":
        world.collect()
        world.terminate(name)
        world.run()
        assert (world.booked_mib(node), world.view.used_by("default")) == (600, 600 * (name != "c"))
        assert world.successor().booked_mib(node) == 600
        world.remove(name)
        world.run()
        assert world.booked_mib(node) == 600
    world.collect()
    assert (world.booked_mib(node), world.view.allocations) == (0, {})


def test_a_claim_that_outlived_its_pods_is_booked_by_a_new_leader(world):
    world.node("n")
    shared(world, member("a"))
    world.remove("a")
    successor = world.successor()
    assert successor.place(member("p", memory=500, priority=9)) is None
    assert (successor.view.used_by("default"), successor.evicted) == (600, [])
    successor.collect()
    assert successor.run().keys() == {"p"}


def test_the_slices_of_a_claim_that_is_deleted_under_its_pod_stay_booked(world):
    world.node("n")
    shared(world, member("a"))
    world.handlers.claims.claim_gone("default/c")
    assert world.booked_mib() == 600


def test_the_binding_is_not_mistaken_for_an_empty_one_while_the_watch_of_claims_lags(world):
    world.node("n")
    world.claim("c", PART)
    world.lags = True
    assert world.place(naming(member("a"), "c"))
    assert (world.node_of("a"), world.booked_mib()) == ("n", 600)
    world.catch_up()
    assert world.booked_mib() == 600


@pytest.mark.parametrize("size", [3, 2])
def test_a_gang_can_share_a_claim_that_is_not_allocated_yet(world, size):
    world.node("n")
    world.add_queue("q", limit="0.6")
    assert len(shared(world, *reversed(gang_of("g", 3, size=size, queue="q")))) == 3
    assert (world.booked_mib(), world.view.used_by("q")) == (600, 600)


def test_a_pod_of_another_queue_cannot_join_a_claim(world):
    world.node("n")
    world.add_queue("q")
    assert shared(world, member("a"), member("b", queue="q")).keys() == {"a"}
    assert "claim default/c is charged to queue default" in world.why("b")


@pytest.mark.parametrize(
    ("annotations", "words"),
    [
        ({names.MODELS: "B200"}, "its pool, models or UUIDs rule out"),
        ({names.POOL: "other"}, "its pool, models or UUIDs rule out"),
        ({names.MIG: "any"}, "vgpu.io/mig rules out"),
        ({names.ISOLATION: "hard"}, "are not capped"),
        ({names.TOPOLOGY: "nvlink"}, "are not linked"),
    ],
)
def test_a_pod_joins_a_claim_only_if_its_own_annotations_allow_the_gpus(world, annotations, words):
    world.node("n", 2)
    shared(world, member("a"), spec=devices(gpus(count=2), memory="600Mi"))
    assert world.place(naming(*annotated([member("b")], annotations), "c")) is None
    assert world.diagnoses["b"].code is Code.CLAIM_NOT_READY
    assert words in world.why("b")
    agreeing = {names.NOT_MODELS: "B200", names.MIG: "none"}
    assert world.place(naming(*annotated([member("d")], agreeing), "c"))


def test_a_gang_is_not_bound_with_a_claim_whose_gpus_one_member_rules_out(world):
    world.node("n")
    first, second = gang_of("g", 2)
    assert shared(world, first, *annotated([second], {names.MODELS: "B200"})) == {}
    assert "rule out" in world.why("g1")


def test_reclaim_evicts_all_the_pods_of_a_claim_together(world):
    world.node("n")
    world.add_queue("owner", guaranteed="1")
    shared(world, member("a"), *gang_of("g", 2))
    world.place(member("p", queue="owner", gpu=1))
    assert sorted(world.evicted) == ["a", "g0", "g1"]
    world.place(naming(member("joiner"), "c"))
    assert "about to be freed" in world.why("joiner")
    assert world.settle().keys() == {"p"}


def test_nobody_is_evicted_from_a_claim_that_a_higher_priority_also_has(world):
    world.node("n")
    shared(world, member("low"))
    world.place(naming(member("high", priority=9), "c"))
    assert world.place(member("p", gpu=1, priority=5)) is None
    assert world.evicted == []


@pytest.mark.parametrize(("idle", "evicted"), [("a", []), ("ab", ["a", "b"])])
def test_a_shared_claim_is_idle_only_if_all_its_pods_are(world, idle, evicted):
    world.node("n")
    world.add_queue("q", idleAfter="10m")
    shared(world, member("a", queue="q"), member("b", queue="q"))
    world.planner.set_idle("n", dict.fromkeys(idle, 601), 60)
    world.place(member("p", gpu=1))
    assert sorted(world.evicted) == evicted


def test_a_reservation_evicts_all_the_pods_of_a_claim_in_time(world):
    calendar = Calendar()
    calendar.plan = world
    world.set_server_time(EPOCH)
    world.node("n")
    world.add_queue("owner")
    shared(world, member("a"), member("b"))
    calendar.reserve("r", queue="owner", gpus=1, start=100, end=900)
    calendar.wait_until(70)
    assert sorted(world.evicted) == ["a", "b"]
    assert len({world.manifests[name]["metadata"]["deletionTimestamp"] for name in "ab"}) == 1


def test_a_gang_with_claims_keeps_to_the_one_rack_that_has_its_devices(world):
    for name, rack, cards in ("a0", "a", 1), ("a1", "a", 0), ("b0", "b", 1), ("b1", "b", 1):
        world.node(name, 1, *[nic("x")] * cards, labels={"rack": rack})
    gang = annotated(gang_of("g", 2), {names.GANG_TOPOLOGY: "rack"})
    world.submit(*(world.own(pod, devices(gpus(), nics())) for pod in gang))
    assert {each.node for each in world.run().values()} == {"b0", "b1"}


def test_a_gpu_and_a_nic_are_matched_by_their_pcie_root(world):
    uuids = world.node("n", 3, nic("a", "r1"), nic("b", "r9"), nic("c"), roots=["r0", "r1", ""])
    pair = devices(gpus(), nics(), match=PCIE_ROOT, memory="100Mi")
    world.submit(world.own(member("p"), pair), world.own(member("q"), pair))
    assert world.run().keys() == {"p"}
    assert world.devices_of("p-own") == [("n", "a"), ("n", uuids[1].lower())]
    assert "meet the constraints of its claims" in world.why("q")


def test_four_pairs_find_the_only_four_roots_that_have_a_free_nic(world):
    roots = [f"r{n}" for n in range(8)]
    uuids = world.node("n", 8, *(nic(root, root) for root in roots[4:]), roots=roots)
    spec = devices(*(each for n in range(4) for each in (gpus(f"g{n}"), nics(f"n{n}"))))
    pairs = [{"requests": [f"g{n}", f"n{n}"], "matchAttribute": PCIE_ROOT} for n in range(4)]
    spec["devices"]["constraints"] = pairs
    world.place(world.own(member("p"), spec))
    results = world.claims["p-own"]["status"]["allocation"]["devices"]["results"]
    got = {each["request"]: each["device"] for each in results}
    root_of = dict(zip(map(str.lower, uuids), roots, strict=True))
    assert [root_of[got[f"g{n}"]] for n in range(4)] == [got[f"n{n}"] for n in range(4)]
    assert len(slices_of(world.manifests["p"])["main"]) == 4


def test_the_requests_of_one_claim_get_different_gpus(world):
    world.node("n", 2)
    world.claim("c", devices(gpus("x"), gpus("y"), memory="100Mi"))
    pod = builders.pod("p", builders.container("x"), builders.container("y"))
    pod["spec"]["resourceClaims"] = [{"name": "c", "resourceClaimName": "c"}]
    for container in pod["spec"]["containers"]:
        container["resources"]["claims"] = [{"name": "c", "request": container["name"]}]
    world.place(pod)
    assert len({held[0]["gpu"] for held in slices_of(pod).values()}) == 2


@pytest.mark.parametrize(
    ("limits", "amounts", "words"),
    [
        ({"gpu": 1}, {}, "has both a limit of vgpu.io/gpu and a claim"),
        ({}, {"memory": "8"}, "claim default/p-own: request gpu: memory is under 1 MiB"),
        ({}, {"memroy": "8Gi"}, "memroy"),
    ],
)
def test_a_claim_that_cannot_be_met_as_written_says_why(world, limits, amounts, words):
    world.node("n")
    assert world.place(world.own(member("p", **limits), devices(gpus(), **amounts))) is None
    assert words in world.why("p")


def test_a_resized_claim_keeps_its_new_size_and_takes_no_more_pods(world):
    world.node("n")
    shared(world, member("a"))
    world.resize("a", "main=900Mi")
    world.run()
    assert slices_of(world.manifests["a"])["main"][0]["memoryMiB"] == 900
    assert (
        json.loads(world.manifests["a"]["metadata"]["annotations"][names.SLICES])["charge"] == 900
    )
    for leader in world.successor(), world:
        assert (leader.booked_mib(), leader.view.used_by("default")) == (900, 900)
        assert leader.place(naming(member("b"), "c")) is None
        assert "is resized, and so takes no more pods" in leader.why("b")


def test_a_shared_claim_is_resized_only_once_its_other_pods_have_gone(world):
    world.node("n")
    shared(world, member("a"), member("b"))
    for name in "ab":
        world.resize(name, "main=900Mi")
        world.run()
        assert "other pods share claim default/c" in world.answers[name].message
    assert world.booked_mib() == 600
    world.remove("a")
    world.run()
    assert world.booked_mib() == 900


def test_a_claim_for_a_whole_gpu_is_not_resized(world):
    world.node("n")
    shared(world, member("a"), spec=devices(gpus()))
    world.resize("a", "main=100Mi")
    world.run()
    assert "container main has whole GPUs" in world.answers["a"].message


def test_a_claim_that_only_another_schedulers_pod_has_is_still_charged(world):
    world.node("n")
    shared(world, member("a"))
    world.claims["c"]["status"]["reservedFor"].append(dra.consumer("theirs"))
    world.store(world.claims["c"])
    world.add_running(naming(member("theirs", spec={"schedulerName": "other"}), "c"), "n")
    world.remove("a")
    world.collect()
    assert (world.booked_mib(), world.view.used_by("default")) == (600, 600)


def test_status_names_a_claim_without_a_pod_once(world):
    world.node("n")
    shared(world, member("a"))
    world.remove("a")
    handlers = world.successor().handlers
    handlers.vgpunodes["n"] = msgspec.convert(
        builders.vgpunode("n", builders.gpus("n", 1000)), VGPUNode
    )
    lines = status.draw(status.report(handlers, [], None))
    assert "\n".join(lines).count("claim default/c (600 MiB, 30%)") == 1
