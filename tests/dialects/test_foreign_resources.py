"""A translated pod keeps its foreign resources, and the planner sees past them."""

import copy
import json

import pytest

from tests.dialects.builders import admitted, hami, kai, volcano
from tests.support.builders import pod
from vgpu_api.errors import InvalidError
from vgpu_operator.parsing.dialects import options
from vgpu_operator.webhook import defaulting

GPU = "nvidia.com/gpu"


def translated(manifest, name="p", settings=""):
    admitted(manifest, options.parse(settings))
    manifest["metadata"]["name"] = name
    return manifest


def limits_of(manifest):
    return manifest["spec"]["containers"][0]["resources"]["limits"]


def test_a_pod_waits_until_its_node_lists_none_of_its_foreign_resources(plan):
    plan.add_node("n", 10_000, allocatable={GPU: "0"})
    plan.submit(translated(hami(gpu=1, gpumem=1000)), translated(volcano(memory=1000), "other"))
    assert set(plan.run()) == {"other"}
    assert f"1 node still listing {GPU} (our agent removes it" in plan.diagnoses["p"].message
    plan.add_node("n", 10_000)
    assert set(plan.run()) == {"p"}


def test_an_alias_is_ignored_too_and_the_gpu_operators_mark_rules_out_no_node(plan):
    plan.add_node("marked", 10_000, allocatable={"nvidia.com/gpu.sliced": "1"})
    plan.add_node("listing", 10_000, allocatable={"nvidia.com/vgpu": "0"})
    manifest = hami(vgpu=1)
    for _ in range(2):
        translated(manifest, settings="resourceAliases: {nvidia.com/vgpu: nvidia.com/gpu}")
        defaulting.admit(manifest, gpu_operator=True)
    assert "nvidia.com/gpu.sliced" in limits_of(manifest)
    assert plan.feasible(manifest) == {"marked"}


def test_a_pod_without_gpus_runs_on_any_node_that_it_can(plan):
    plan.add_node("cpus")
    plan.add_node("old-stack", allocatable={GPU: "8"})
    assert plan.feasible(translated(kai({"gpu": 0}))) == {"cpus", "old-stack"}
    with_memory = translated(hami(gpu=0, gpumem=1000))  # kube-scheduler would never place it.
    assert with_memory["spec"]["schedulerName"] == "vgpu"
    assert plan.feasible(with_memory) == {"cpus", "old-stack"}


def test_a_translated_pod_preempts_and_is_preempted(plan):
    plan.add_node("n", 10_000)
    assert plan.place(translated(hami(gpu=1), "low"))
    high = translated(hami(gpu=1), "high")
    high["spec"]["priority"] = 9
    plan.submit(high)
    assert (set(plan.settle()), plan.evicted) == ({"high"}, ["low"])


def test_a_pod_that_lost_its_foreign_resources_runs_wherever_it_did(plan):
    plan.add_node("n", 10_000, allocatable={GPU: "0"})
    manifest = translated(hami(gpu=1), settings="removeForeignResources: true")
    assert GPU not in limits_of(manifest)
    assert GPU in manifest["metadata"]["annotations"]["vgpu.io/asked"]
    assert plan.feasible(translated(manifest)) == {"n"}


def test_removal_is_idempotent_and_keeps_the_dialects_meaning():
    types = {"nvidia.com/use-gputype": "A10", "nvidia.com/nouse-gputype": "T4"}
    once = translated(volcano(types, number=1), settings="removeForeignResources: true")
    assert translated(copy.deepcopy(once), settings="removeForeignResources: true") == once


def test_a_record_that_a_tenant_wrote_hides_no_cpu(plan):
    plan.add_node("n", 10_000, allocatable={"cpu": "1"})
    record = {"v": 1, "dialects": [], "schedulerName": "", "annotations": {}}
    forged = json.dumps(record | {"containers": {"main": {"cpu": "2"}}})
    assert not plan.place(pod("p", memory=1000, cpu=2, annotations={"vgpu.io/asked": forged}))
    assert "short of cpu" in plan.diagnoses["p"].message


def test_our_limits_follow_the_request_of_an_edited_copy():
    manifest = translated(hami(gpu=1))
    limits_of(manifest)["nvidia.com/gpumem"] = "3000"
    assert admitted(manifest) == {"main": (1, 3000, 0)}
    manifest = translated(kai(gpu_fraction="0.5"))
    manifest["metadata"]["annotations"]["gpu-fraction"] = "0.25"
    assert admitted(manifest) == {"main": (1, "25%", 0)}


def test_a_copy_without_annotations_is_admitted_only_while_both_requests_agree():
    manifest = translated(hami(gpu=1, gpumem=3000))
    manifest["metadata"]["annotations"] = {}  # As kubectl debug copies a pod.
    assert admitted(manifest) == {"main": (1, 3000, 0)}
    for side in manifest["spec"]["containers"][0]["resources"].values():
        side["vgpu.io/gpu"] = "2"
    with pytest.raises(InvalidError, match="are of different projects; keep one"):
        admitted(manifest)
