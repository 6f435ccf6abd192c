"""Whatever a pod, a queue or a node says, it is understood or refused in words."""

import contextlib
import copy
import json
from fractions import Fraction

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.dialects import builders as dialects
from tests.parsers import strategies
from tests.support.builders import pod
from tests.support.planning import Plan, as_pod
from vgpu_api import asked, asks, holds, names, slices
from vgpu_api.errors import InvalidError
from vgpu_api.k8s import quantity
from vgpu_api.k8s.policies import ResourceQuota
from vgpu_cli import manifests
from vgpu_operator.core.model.policies import Measure
from vgpu_operator.parsing import keys
from vgpu_operator.parsing.dialects import options, quota_keys
from vgpu_operator.parsing.dialects.options import DEFAULT

SUFFIXES = {"m": Fraction(1, 1000), "": 1, "k": 1000, "G": 10**9, "Mi": 2**20, "e2": 100}


@given(st.integers(0, 10**8), st.integers(0, 999), st.sampled_from(list(SUFFIXES)))
def test_a_quantity_is_the_least_whole_number_that_holds_it(whole, thousandths, suffix):
    exact = (whole + Fraction(thousandths, 1000)) * SUFFIXES[suffix]
    assert exact <= quantity.parse(f"{whole}.{thousandths:03}{suffix}") < exact + 1


@settings(max_examples=400)
@given(strategies.pods())
def test_an_admitted_pod_needs_no_foreign_resource_and_is_admitted_again_unchanged(manifest):
    try:
        manifests.admit(manifest, DEFAULT, ["vgpu"])
    except InvalidError:
        return
    once = copy.deepcopy(manifest)
    manifests.admit(manifest, DEFAULT, ["vgpu"])
    assert manifest == once
    spec = as_pod(manifest).spec
    if manifest["metadata"]["labels"].get(names.ADOPT) != "false":
        resources = {name for each in spec.all_containers for name in each.requests}
        assert resources - {*asked.foreign_resources(as_pod(manifest))} <= {
            *names.RESOURCES,
            "cpu",
            "memory",
        }
    for ask in asks.of_pod(spec):
        assert spec.scheduler_name == "vgpu"
        assert bool(ask.memory_mib) != bool(ask.memory_percent)
        assert 1 <= ask.gpus <= 64
        assert max(ask.cores, ask.memory_percent) <= 100


@given(st.integers(1, 64), st.integers(1, 200_000), st.integers(1, 100))
def test_one_request_means_the_same_in_every_dialect(gpus, mib, cores):
    written = [
        pod("p", gpu=gpus, memory=mib, cores=cores),
        dialects.hami(gpu=gpus, gpumem=mib, gpucores=cores),
        dialects.volcano(number=gpus, memory=mib, cores=cores),
        dialects.shared(gpus, gpu_memory=f"{gpus * mib}Mi", gpu_core=gpus * cores),
    ]
    assert [dialects.admitted(each) for each in written] == [{"main": (gpus, mib, cores)}] * 4
    kai = dialects.kai(gpu_memory=str(mib), gpu_fraction_num_devices=str(gpus))
    assert dialects.admitted(kai) == {"main": (gpus, mib, 0)}


@settings(max_examples=150)
@given(
    st.tuples(*map(strategies.pods, ["p1", "p2", "p3"])),
    strategies.queues,
    strategies.cards,
    st.booleans(),
)
def test_no_pod_queue_or_node_keeps_another_tenant_from_its_gpu(pods, queues, cards, webhook):
    plan = Plan()
    for name, spec in (queues | {"ours": {}}).items():
        plan.add_queue(name, **spec)
    plan.add_node("odd", cards=cards)
    plan.add_node("plain", 81_400, 81_400)
    plan.add_node("ours", 1000, spec={"taints": [{"key": "ours", "effect": "NoSchedule"}]})
    for manifest in pods:
        with contextlib.suppress(InvalidError):
            if webhook:
                manifests.admit(manifest, DEFAULT, ["vgpu"])
            plan.submit(manifest)
        plan.settle()
    ours = {"tolerations": [{"key": "ours"}], "nodeSelector": {"kubernetes.io/hostname": "ours"}}
    assert plan.place(pod("ours", gpu=1, labels={names.QUEUE: "ours"}, spec=ours))
    waiting = {name for name, it in plan.manifests.items() if "nodeName" not in it["spec"]}
    assert {n for n in waiting if plan.manifests[n]["spec"]["schedulerName"] == "vgpu"} == set(
        plan.diagnoses
    )


@given(strategies.pods())
def test_any_bound_pod_is_counted_and_then_forgotten(manifest):
    plan = Plan()
    plan.add_node("n", 1000)
    plan.add_running(manifest, "n")
    assert plan.view.node("n").used["pods"] == 1
    plan.remove("p")
    assert (plan.view.node("n").used, plan.view.allocations) == ({}, {})


@given(strategies.documents | strategies.texts, st.sampled_from(["v", "containers", "charge"]))
def test_a_damaged_record_gives_no_slices_and_no_hold(damage, field):
    record = {"v": 1, "uid": "p", "containers": {}, field: damage}
    text = json.dumps(record)
    damaged = as_pod(pod("p", annotations={names.SLICES: text, names.HOLD: text}))
    assert holds.of_pod(damaged) is None
    with contextlib.suppress(InvalidError):
        assert not slices.of_pod(damaged)


@given(st.lists(st.text("aZ9-*", min_size=1), max_size=9), st.sampled_from([",", " , ", ";\n"]))
def test_a_list_is_read_whatever_stands_between_its_entries(entries, separator):
    written = as_pod(pod("p", annotations={names.MODELS: separator.join(entries) + separator}))
    assert keys.gpu_rules(written).models == tuple(entry.lower() for entry in entries)


@given(st.integers(0, 10**7), st.sampled_from(["", "requests.", "limits."]))
def test_a_quota_of_memory_is_the_same_in_every_dialect(mib, prefix):
    hard = {"vgpu.io/memory": f"{mib}Mi", "koordinator.sh/gpu-memory": mib * 2**20}
    hard |= {"nvidia.com/gpumem": str(mib), "volcano.sh/vgpu-memory": mib, "cpu": 1}
    quota = {"spec": {"hard": {prefix + key: amount for key, amount in hard.items()}}}
    caps = quota_keys.caps_of(msgspec.convert(quota, ResourceQuota), DEFAULT)
    assert [(cap.measure, cap.hard) for cap in caps] == [(Measure.MEMORY, mib)] * 4


@given(st.text(min_size=1).map(lambda text: f"volcanoMemoryFactor: x{text}"))
def test_bad_dialect_options_are_refused_with_an_example(text):
    with pytest.raises(InvalidError, match="Write it like"):
        options.parse(text)
