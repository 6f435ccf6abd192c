import msgspec
import pytest

from vgpu_api import claims, names
from vgpu_api.asks import Ask
from vgpu_api.claims import Assignment, Use
from vgpu_api.errors import InvalidError
from vgpu_api.k8s.pods import Container, ContainerClaim, Pod, PodClaim, PodSpec, Resources
from vgpu_api.k8s.resource_claims import CapacityRequests, Config, Exactly, Opaque, ResourceClaim
from vgpu_api.slices import Slice

RECORD = Assignment(uid="u", requests={"gpu": (Slice("GPU-A", 4096, 30),)}, queue="q", charge=300)


def config(*requests, driver=claims.DRIVER, **amounts):
    return Config(Opaque(driver, claims.parameters_for(amounts)), requests)


def ask(*entries, **exactly):
    return claims.ask_of("gpu", Exactly(**exactly), entries)


def allocated(*entries, uid="u", results=None):
    devices = {"results": results or RECORD.results("n"), "config": entries}
    claim = {"metadata": {"uid": uid}, "status": {"allocation": {"devices": devices}}}
    return msgspec.json.decode(msgspec.json.encode(claim), type=ResourceClaim)


def container(*uses, name="main", **limits):
    used = tuple(ContainerClaim(*use.split("/")) for use in uses)
    limits = {names.PREFIX + key: amount for key, amount in limits.items()}
    return Container(name, Resources(limits=limits, claims=used))


def test_a_request_without_an_amount_is_for_whole_gpus():
    assert str(ask(config("other", memory="1Gi"), config(driver="x", cores=5), count=2)) == (
        "2 whole GPUs"
    )


def test_the_last_parameters_count_and_capacity_comes_before_them():
    entries = config(memory="1Gi", cores=10), config("gpu", memory="8Gi")
    assert ask(*entries) == Ask(container="gpu", memory_mib=8192)
    capacity = CapacityRequests({"gpu.vgpu.io/memory": "2Gi", "cores": "30"})
    assert ask(*entries, capacity=capacity) == Ask(container="gpu", memory_mib=2048, cores=30)


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        (config(memroy="8Gi"), "unknown field `memroy`"),
        (config(memory=8), "memory is under 1 MiB: 8 means bytes"),
        (config(memoryPercent=101), "memoryPercent: 101 is not a share .* raise count"),
        (RECORD.as_config(), "kind: Slice"),
        (Config(Opaque(claims.DRIVER)), "kind: Slice"),
    ],
)
def test_wrong_parameters_are_refused_in_the_words_of_a_claim(entry, words):
    with pytest.raises(InvalidError, match=f"request gpu: .*{words}"):
        ask(entry)


def test_a_record_is_read_back_from_its_allocation():
    assert claims.assignment_of(allocated(config(memory="4Gi"), RECORD.as_config())) == RECORD
    assert RECORD.results("n")[0].id == ("gpu.vgpu.io", "n", "gpu-a")


def test_a_claim_for_other_devices_has_no_record_whatever_it_says():
    nic = {"request": "nic", "driver": "dra.net", "pool": "n", "device": "eth1"}
    assert claims.assignment_of(allocated(RECORD.as_config(), results=[nic])) is None


@pytest.mark.parametrize(
    ("claim", "words"),
    [
        (allocated(msgspec.structs.replace(RECORD.as_config(), source="FromClaim")), "0 records"),
        (allocated(RECORD.as_config(), uid="other"), "copied"),
        (allocated(Assignment(uid="u", requests={}).as_config()), "other GPUs"),
    ],
)
def test_a_record_that_the_operator_did_not_write_for_this_claim_is_refused(claim, words):
    with pytest.raises(InvalidError, match=words):
        claims.assignment_of(claim)


WHOLE = {"a": {"x": True, "y": True}, "b": {"x": False, "y": True}}


@pytest.mark.parametrize("uses", [["a"], ["b/x", "nic"], ["b/nic"], ["b/x", "b/nic"]])
def test_a_container_may_use_one_request_or_a_claim_of_whole_gpus(uses):
    assert claims.check_uses(container(*uses), WHOLE) is None


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        (container("a/x", gpu=1), "both a limit"),
        (container("a/x", "b/x"), "several claims"),
        (container("b"), "parts of GPUs"),
        (container("a/x", "a/y"), "names several"),
    ],
)
def test_a_container_takes_its_gpus_from_one_place(wrong, words):
    with pytest.raises(InvalidError, match=words):
        claims.check_uses(wrong, WHOLE)


def test_only_the_slices_of_limits_are_a_pods_own():
    containers = container("a/x"), container("nic", name="side", gpu=1)
    pod = Pod(spec=PodSpec(containers=containers, resource_claims=(PodClaim("a"), PodClaim("nic"))))
    held = claims.slices_of([Use("a", "gpu")], RECORD)
    assert claims.by_limits(pod, {"main": held, "side": held}) == {"side": held}
