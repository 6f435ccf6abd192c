"""Other drivers' claims: what is allocated, when it is undone, and who makes way."""

import msgspec
import pytest

from tests.moves.builders import movable, successor_of
from tests.sharing.builders import gang_of, member
from tests.support import dra
from tests.support.dra import OWN, devices, naming, nic, nics
from vgpu_api.client.failures import KubeError
from vgpu_api.k8s.resource_claims import FINALIZER, DeviceTaintRule
from vgpu_operator.core.model.reasons import Code

ONE = devices(nics())
REFUSED = KubeError(403, "no")


def test_a_claim_is_allocated_and_reserved_before_the_binding(world):
    of_class, own = ({"driver": dra.DRIVER, "parameters": {"from": n}} for n in ("class", "claim"))
    world.publish(dra.device_class(config=[{"opaque": of_class}]))
    world.node("bare")
    world.node("n", 1, nic("a"), nic("b"))
    world.claim("c", {"devices": ONE["devices"] | {"config": [{"opaque": own}]}})
    world.place(naming(member("p", memory=100), "c"))
    assert [write.kind for write in world.api.writes] == ["claim", "claim", "bind"]
    assert world.claims["c"]["metadata"]["finalizers"] == [FINALIZER]
    expected = dra.allocation("n", "b")  # kube-scheduler would take the first.
    expected["devices"]["config"] = [
        {"opaque": of_class, "requests": ["nic"], "source": "FromClass"},
        {"opaque": own, "source": "FromClaim"},
    ]
    assert world.claims["c"]["status"] == {
        "allocation": expected,
        "reservedFor": [dra.consumer("p")],
    }


def test_a_request_gives_up_a_device_that_only_another_can_use(world):
    world.node("n", 1, nic("slow", fast=False), nic("fast", fast=True))
    world.place(world.own(member("p"), devices(nics("any"), nics("picky", f"{OWN}.fast"))))
    assert world.devices_of("p-own") == [("n", "slow"), ("n", "fast")]


def test_a_pod_waits_for_its_claim_its_class_and_its_devices_in_turn(world):
    world.node("n")
    world.place(naming(member("p", memory=100), "c"))
    assert world.why("p").startswith("Waiting for a claim: claim default/c does not exist.")
    world.claim("c", devices(nics(of="rdma")))
    world.run()
    assert "DeviceClass rdma of claim c does not exist" in world.why("p")
    world.publish(dra.device_class("rdma"))
    world.run()
    assert "1 node without enough devices for request nic of claim c" in world.why("p")
    world.publish(dra.resource_slice("n", nic("a")))
    assert world.run().keys() == {"p"}


@pytest.mark.parametrize(
    ("spec", "field"),
    [
        (devices({"name": "r", "firstAvailable": [{}]}), "requests[0].firstAvailable"),
        (devices(nics(), nics("b", adminAccess=True)), "requests[1].exactly.adminAccess"),
        (devices(nics(tolerations=[{}])), "exactly.tolerations"),
        (devices(nics(capacity={"requests": {"bandwidth": "1G"}})), "exactly.capacity"),
        ({"devices": {"constraints": [{"distinctAttribute": "a/b"}]}}, "distinctAttribute"),
        (devices(nics("nic", "device.driver.find('a') == 'a'")), "'find'"),
        (devices(dra.gpus(allocationMode="All")), "allocationMode: All"),
        (devices(nics("gpu", "true", of="gpu.vgpu.io")), "selectors for gpu.vgpu.io"),
        (devices(dra.gpus(), nics(), match="a.b/numa"), "matchAttribute: a.b/numa"),
    ],
)
def test_a_field_that_is_not_supported_is_named(world, spec, field):
    world.node("n", 1, nic("a"), nic("b"))
    assert world.place(world.own(member("p"), spec)) is None
    assert field in world.why("p")
    assert world.diagnoses["p"].code is Code.INVALID


@pytest.mark.parametrize(
    ("device", "fields", "words"),
    [
        ({"taints": [{"effect": "NoSchedule"}]}, {}, "has taints"),
        ({"consumesCounters": [{}]}, {}, "has consumesCounters"),
        ({"bindingConditions": ["ready"]}, {}, "has bindingConditions"),
        ({"allowMultipleAllocations": True}, {}, "has allowMultipleAllocations"),
        ({}, {"slices": 2}, "lacks some of its ResourceSlices"),
        ({}, {"nodeName": "", "allNodes": True}, "without a nodeName"),
    ],
)
def test_a_device_that_is_skipped_is_explained(world, device, fields, words):
    world.node("n")
    world.publish(dra.resource_slice("n", nic("a") | device, **fields))
    assert world.place(world.own(member("p"), ONE)) is None
    assert words in world.why("p")


def test_a_taint_rule_keeps_its_devices_until_it_is_lifted(world):
    world.node("n", 1, nic("a"))
    spec = {"deviceSelector": {"driver": dra.DRIVER}, "taint": {"effect": "NoSchedule"}}
    world.handlers.claims.offers.set_rule(
        "v1", "r", msgspec.convert({"spec": spec}, DeviceTaintRule)
    )
    assert world.place(world.own(member("p"), ONE)) is None
    assert "a DeviceTaintRule selects" in world.why("p")
    world.handlers.claims.offers.set_rule("v1", "r", None)
    assert world.run().keys() == {"p"}


def test_a_selector_that_fails_rules_out_only_that_node(world):
    world.node("n", 1, nic("a"))
    assert world.place(world.own(member("p"), devices(nics("nic", f"{OWN}.speed > 1")))) is None
    assert 'fails (Key not found in map : "speed")' in world.why("p")
    world.node("m", 1, nic("a", speed=2))
    assert world.run()["p"].node == "m"


@pytest.mark.parametrize("names_its_node", [True, False])
def test_a_device_that_another_claim_has_is_not_given_out(world, names_its_node):
    world.node("n", 1, nic("a"))
    taken = dra.allocation("n", "a") | ({} if names_its_node else {"nodeSelector": None})
    world.claim("theirs", ONE, allocation=taken, reservedFor=[dra.consumer("not-yet-bound")])
    assert world.place(world.own(member("p", priority=9), ONE)) is None
    world.collect()
    assert world.run().keys() == {"p"}


def test_we_give_way_when_kube_scheduler_turns_out_to_have_been_first(world):
    world.node("n", 1, nic("a"), nic("b"))
    pod = world.own(member("p"), ONE)
    world.lags = True
    world.claim("theirs", ONE, allocation=dra.allocation("n", "b"), reservedFor=[dra.consumer("x")])
    world.place(pod)
    assert (world.devices_of("p-own"), world.node_of("p")) == ([("n", "b")], None)
    world.lags = False
    world.catch_up()
    world.wait(4)
    assert (world.devices_of("p-own"), world.node_of("p")) == ([("n", "a")], "n")


def test_a_refused_binding_is_undone_and_tried_again_only_after_its_backoff(world):
    world.node("n", 1, nic("a"))
    world.fail("bind", REFUSED)
    world.place(world.own(member("p"), ONE))
    world.wait(5)
    assert (world.claims["p-own"]["status"], world.claims["p-own"]["metadata"]["finalizers"]) == (
        {},
        [],
    )
    assert len(world.api.writes) == 4
    world.recover()
    world.wait(6)
    assert (world.node_of("p"), world.consumers_of("p-own")) == ("n", ["p"])


def test_an_undo_leaves_a_claim_to_its_other_pods(world):
    world.node("n", 1, nic("a"))
    world.claim("c", ONE)
    world.place(naming(member("first"), "c"))
    world.fail("bind", REFUSED)
    world.place(naming(member("second"), "c"))
    world.wait(1)
    assert (world.consumers_of("c"), world.devices_of("c")) == (["first"], [("n", "a")])


def test_a_gang_gets_all_its_devices_or_none(world):
    world.node("n", 2, nic("a"))
    world.submit(*(world.own(pod, ONE) for pod in gang_of("g", 2, gpu=1)))
    assert (world.run(), world.api.writes) == ({}, [])
    world.fail("claim", REFUSED, "g1-own")
    world.node("m", 1, nic("a"))
    world.wait(2)
    assert not any(world.node_of(pod) or world.devices_of(f"{pod}-own") for pod in ("g0", "g1"))
    world.recover()
    world.wait(3)
    assert {world.node_of("g0"), world.node_of("g1")} == {"n", "m"}


def test_a_new_leader_undoes_what_its_predecessor_did_not_bind(world):
    world.node("n", 1, nic("a"))
    world.hang("bind")
    world.place(world.own(member("p", gpu=1), ONE))
    assert world.consumers_of("p-own") == ["p"]
    successor = world.successor()
    successor.manifests["p"]["spec"]["nodeSelector"] = {"kubernetes.io/hostname": "m"}
    successor.submit(successor.manifests["p"])
    successor.node("m", 1, nic("z"))
    successor.wait(1)
    assert (successor.node_of("p"), successor.devices_of("p-own")) == ("m", [("m", "z")])


@pytest.mark.parametrize("fails_over", [False, True])
def test_a_pod_evicts_just_the_one_that_has_its_device(world, fails_over):
    world.node("n", 1, nic("a"))
    world.place(world.own(member("holder", memory=100), ONE))
    world.place(member("bystander", memory=100))
    world.place(world.own(member("urgent", memory=100, priority=9), ONE))
    assert world.evicted == ["holder"]
    world = world.successor() if fails_over else world
    world.remove("holder")
    world.place(world.own(member("latecomer"), ONE))
    assert world.node_of("urgent") is None  # The controller manager has not freed the claim yet.
    world.collect()
    assert world.run().keys() == {"urgent"}
    assert set(world.evicted) <= {"holder"}


def test_a_shared_device_is_freed_only_by_evicting_all_its_pods(world):
    world.node("n", 1, nic("a"))
    world.claim("c", ONE)
    world.submit(naming(member("low"), "c"), naming(member("high", priority=5), "c"))
    assert len(world.run()) == 2
    world.place(world.own(member("middle", priority=3), ONE))
    assert world.evicted == []
    world.place(world.own(member("top", priority=9), ONE))
    assert sorted(world.evicted) == ["high", "low"]


def test_another_schedulers_pod_is_preempted_for_its_device(world):
    world.node("n", 1, nic("a"))
    world.claim("c", ONE, allocation=dra.allocation("n", "a"), reservedFor=[dra.consumer("theirs")])
    world.add_running(naming(member("theirs", spec={"schedulerName": "other"}), "c"), "n")
    world.submit(world.own(member("p", priority=9), ONE))
    assert (world.settle().keys(), world.evicted) == ({"p"}, ["theirs"])


def test_a_pod_is_moved_only_to_where_its_successor_gets_a_device(world):
    world.node("n", 1, nic("a"))
    world.place(world.own(pod := movable("a", memory=400), ONE))
    world.node("m")
    world.place(member("b", memory=400, spec={"nodeSelector": {"kubernetes.io/hostname": "m"}}))
    world.place(member("big", gpu=1))
    assert world.evicted == []
    world.publish(dra.resource_slice("m", nic("z")))
    world.run()
    assert world.evicted == ["a"]
    world.place(world.own(member("thief"), ONE))
    assert world.devices_of("thief-own") == []
    successor = successor_of(movable("a", memory=400), "next")
    assert world.place(world.own(successor, ONE)).node == "m"
    assert world.settle()["big"].node == pod["spec"]["nodeName"]


def test_replicas_with_claims_from_one_template_share_one_attempt(world):
    world.node("n")
    world.submit(*(world.own(member(f"p{n}"), ONE) for n in range(3)))
    world.run()
    assert len({pod.shape.unlabelled for pod in world.view.waiting_pods()}) == 1
