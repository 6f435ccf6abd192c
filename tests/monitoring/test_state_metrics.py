"""The leader's gauges, offline."""

import datetime
import itertools

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.dialects.test_quotas import set_quota
from tests.support import builders
from tests.support.builders import MIB, pod
from tests.support.planning import as_pod
from vgpu_operator.core.model.reasons import Code, Diagnosis
from vgpu_operator.status import state_metrics


def scrape(plan, diagnoses=None, between_turns=lambda: None):
    """Returns the samples by name, and then by the values of the labels."""
    scraping = state_metrics.StateMetrics(plan.handlers, diagnoses or {}).text()
    try:
        while True:
            scraping.send(None)
            between_turns()
    except StopIteration as end:
        text = b"".join(end.value).decode()
    return {
        family.name: {tuple(each.labels.values()): each.value for each in family.samples}
        for family in text_string_to_metric_families(text)
    }


def test_a_uuid_is_opaque_and_cannot_break_the_format(plan):
    uuid = 'a"} 1\n\\{}'
    plan.add_node("n", cards=[builders.gpus("n", 100)[0] | {"uuid": uuid}])
    assert scrape(plan)["vgpu_gpu_bookable_memory_bytes"] == {("n", uuid): 100 * MIB}


def test_only_nodes_with_a_vgpunode_are_ready_or_not(plan):
    plan.add_node("well", 100)
    plan.add_node("ill", cards=builders.gpus("ill", 100, healthy=False))
    plan.add_node("no-gpus")
    assert scrape(plan)["vgpu_node_ready"] == {("well",): 1, ("ill",): 0}


def test_the_longest_wait_is_the_oldest_pods_also_where_it_is_invalid(plan):
    now = datetime.datetime.now(datetime.UTC)
    codes = {7200: Code.INVALID, 60: Code.INVALID, -600: Code.NO_CAPACITY}
    for age_s, code in codes.items():
        manifest = pod(str(age_s), cores=130 if code is Code.INVALID else 30)
        created = now - datetime.timedelta(seconds=age_s)
        manifest["metadata"]["creationTimestamp"] = f"{created:%FT%TZ}"
        plan.handlers.pending_pod(as_pod(manifest))
    found = scrape(plan, {str(age_s): Diagnosis(code, "") for age_s, code in codes.items()})
    waited = {key: age_s for key, age_s in found["vgpu_longest_wait_seconds"].items() if age_s}
    assert waited == {("Invalid",): pytest.approx(7200, abs=50)}


def test_a_quota_key_that_caps_two_things_has_two_series(plan):
    plan.add_node("n", 1000)
    key = "requests.koordinator.sh/gpu"
    set_quota(plan, {key: "80"})
    plan.place(pod("p", memory=500, cores=30))
    assert scrape(plan)["vgpu_quota_used"] == {
        ("default", "q", key, "memory-percent"): 50,
        ("default", "q", key, "cores"): 30,
    }


def test_the_smallest_namespaces_are_summed(plan, monkeypatch):
    monkeypatch.setattr(state_metrics, "_MOST_NAMESPACES", 1)
    plan.add_node("n", 1000)
    for name, mib in ("a", 100), ("b", 300), ("c", 150):
        manifest = pod(name, memory=mib)
        manifest["metadata"]["namespace"] = name
        plan.place(manifest)
    booked = scrape(plan)["vgpu_namespace_booked_memory_bytes"]
    assert booked == {("b",): 300 * MIB, ("_other",): 250 * MIB}


def test_planning_goes_on_during_a_scrape_which_shows_one_moment(plan, monkeypatch):
    monkeypatch.setattr(state_metrics, "_QUANTUM_S", -1)
    for number in range(5):
        plan.add_node(f"n{number}", 1000)
        plan.place(pod(f"p{number}", gpu=1))
    turns = itertools.count()

    def plan_on():
        name = f"later-{next(turns)}"
        plan.add_node(name, 1000)
        plan.place(pod(name, gpu=1))

    found = scrape(plan, between_turns=plan_on)
    assert next(turns) > 3 * 5
    assert list(found["vgpu_gpu_booked_cores"].values()) == [100] * 5
    assert found["vgpu_namespace_booked_cores"] == {("default",): 500}
