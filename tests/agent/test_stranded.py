"""Which pods are reported as having lost their GPU, and what becomes of them."""

import msgspec
import pytest

from tests.support.builders import pod
from tests.support.planning import as_pod
from vgpu_agent.gpus.absence import Absence
from vgpu_agent.gpus.cards import Card, Reading
from vgpu_agent.gpus.faults import Fault
from vgpu_agent.gpus.sensor import Survey
from vgpu_agent.slices.stranded import EVICT_AFTER_S, StrandedPods

CARD = Card(uuid="GPU-a", index=0, model="T4", memory_mib=1000)
LOST, UNKNOWN = "NVML_ERROR_GPU_IS_LOST", "NVML_ERROR_UNKNOWN"
MISSING = Survey()


def listed(trouble="", *, mig=False):
    card = msgspec.structs.replace(CARD, mig=mig)
    return Survey(cards=(card,), readings={CARD.uuid: Reading(trouble=trouble)})


def owned(name, **limits):
    body = pod(name, **limits)
    owner = {"apiVersion": "v1", "kind": "Thing", "name": "o", "uid": "o", "controller": True}
    body["metadata"]["ownerReferences"] = [owner]
    return body


def first_report_s(surveys, *, fault="", body=None):
    """There is a poll every 5 s, and None is one that failed. Also returns the events."""
    events = []
    stranded, pods = StrandedPods(events.append), [(as_pod(body or owned("p")), [CARD.uuid])]
    faults = {CARD.uuid: Fault(id="f", card=CARD, reason=fault, needs_reset=True, boot_id="")}
    for poll, survey in enumerate(surveys):
        if survey is None:
            stranded.interrupt()
        else:
            stranded.observe(pods, survey, faults if fault else {}, 5 * poll)
        if stranded.reports:
            return 5 * poll, events
    return None, events


@pytest.mark.parametrize(
    ("survey", "fault", "after_s"),
    [
        pytest.param(MISSING, "", 30, id="missing from the inventory"),
        pytest.param(listed(mig=True), "", 30, id="switched to MIG mode"),
        pytest.param(Survey(unreadable={0: LOST}), "", 300, id="lost"),
        pytest.param(listed(f"it answers {LOST}"), "any", 300, id="listed, but lost"),
        pytest.param(
            Survey(unreadable={0: UNKNOWN}), "XID 79 (fallen off the bus)", 300, id="off the bus"
        ),
        pytest.param(Survey(unreadable={0: UNKNOWN}), "any", None, id="unreadable"),
        pytest.param(Survey(unreadable={0: UNKNOWN, 1: LOST}), "any", None, id="another is lost"),
        pytest.param(Survey(unreadable={0: UNKNOWN, 1: LOST}), "", None, id="one of two is lost"),
        pytest.param(listed("the driver asks for a reset"), "XID 48", None, id="another fault"),
    ],
)
def test_only_a_missing_or_long_lost_gpu_strands_its_pods(survey, fault, after_s):
    seconds, events = first_report_s([survey] * 200, fault=fault)
    assert seconds == after_s
    assert [event.reason for event in events] == ["GPUGone"] * bool(after_s)


@pytest.mark.parametrize("between", [listed(), None])
def test_a_poll_that_disagrees_or_fails_starts_the_time_again(between):
    assert first_report_s([*[MISSING] * 6, between] * 20)[0] is None


def test_a_pod_without_a_controller_is_only_warned():
    seconds, [event] = first_report_s([MISSING] * 200, body=pod("p"))
    assert seconds is None
    assert "left alone" in event.message


async def test_a_changed_uuid_evicts_the_pods_that_have_a_controller_and_a_budget_to_spare(
    cluster, node, monkeypatch
):
    monkeypatch.setitem(EVICT_AFTER_S, Absence.MISSING, 1)
    await node.start_as_if_real("T4", "T4")
    protected = owned("protected", memory=1000, labels={"budget": "none"})
    for body in owned("replaced", memory=1000), protected, pod("bare", memory=1000):
        await node.run(body, main=[(0, 1000)])
    await node.run(owned("on-a-faulty-gpu", memory=1000), main=[(1, 1000)])
    budget = {"selector": {"matchLabels": {"budget": "none"}}, "minAvailable": 1}
    await cluster.create(
        "/apis/policy/v1/namespaces/default/poddisruptionbudgets",
        {"metadata": {"name": "none"}, "spec": budget},
    )
    operator = await cluster.start_operator()
    node.simulate("L4", {"model": "T4", "xids": [48]})

    for name in "replaced", "protected", "bare":
        assert f"{node.uuids[0]} is no longer on this node" in await cluster.event(name, "GPUGone")
    await cluster.event("replaced", "Evicted")
    assert "disruption budget" in await cluster.event("protected", "EvictionBlocked")
    status = await node.status_when(lambda status: len(status["strandedPods"]) == 1)
    assert status["strandedPods"][0]["uid"] == (await cluster.pod("protected"))["metadata"]["uid"]
    assert await operator.metric("vgpu_evictions_total", rule="gpu-gone") == 1
