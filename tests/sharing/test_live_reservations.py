"""Reservations, with the real operator and API server."""

import re
import time

import pytest
import yaml

from tests.conftest import REPO
from tests.sharing.builders import member
from tests.support.cluster import eventually, slices_of
from vgpu_api.client import paths
from vgpu_api.client.failures import KubeError
from vgpu_api.k8s import timestamp

YEAR_S = 365 * 86400


def from_now(seconds):
    return timestamp.text(time.time() + seconds)


async def reserve(cluster, name, **spec):
    body = {"apiVersion": "vgpu.io/v1alpha1", "kind": "VGPUReservation", "metadata": {"name": name}}
    await cluster.create(paths.VGPURESERVATIONS, body | {"spec": spec})


async def status_when(cluster, name, **wanted):
    async def check():
        status = (await cluster.get(f"{paths.VGPURESERVATIONS}/{name}")).get("status", {})
        return wanted.items() <= status.items() and status

    return await eventually(check)


async def test_the_documented_example_lends_clears_keeps_and_ends(cluster, team):
    """Edits bring Friday forward, so that nothing depends on the speed of this machine."""
    page = (REPO / "docs/reservations.md").read_text()
    queue, example = yaml.safe_load_all(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    path = f"{paths.VGPURESERVATIONS}/friday"
    await cluster.add_node("large", *[1000] * 8)
    await team.add_queue(queue["metadata"]["name"])
    operator = await cluster.start_operator()
    times = {"start": from_now(YEAR_S), "end": from_now(2 * YEAR_S)}
    await reserve(cluster, "friday", **example["spec"] | times)
    await team.submit(member("borrower", memory=500), member("marked", gpu=1, mark="volcano"))
    await cluster.waiting("marked", "does not lend it to a pod that is non-preemptible")
    chosen = (await status_when(cluster, "friday", state="Scheduled", lent="0.5"))["nodes"]
    header, row = cluster.plane.kubectl("get", "vgpureservations").splitlines()
    assert header.split() == re.search(r"^NAME .*", page, re.MULTILINE)[0].split()
    assert row.split()[:6] == ["friday", "serving", "Scheduled", "8/8", "0", "0.5"]
    shown = (await cluster.vgpu("status"))[1]
    assert re.search(r"friday +serving +Scheduled +8/8 +0 +0\.5", shown)
    assert shown.count("reservation friday") == 8
    explained = (await cluster.vgpu("explain", "marked"))[1]
    assert "Reservation friday keeps" in explained
    assert "reservation friday" in explained

    await operator.stop()
    operator = await cluster.start_operator()
    await cluster.kube.patch(path, {"spec": {"start": from_now(37)}})  # A grace period is 30 s.
    assert "by reservation" in await cluster.event("borrower", "Preempted")
    await cluster.kube.patch(path, {"spec": {"start": None}})
    await status_when(cluster, "friday", state="Clearing")
    team.play_kubelet()
    await team.submit(member("own", queue="serving", gpu=8), member("stranger", memory=1))
    assert len(slices_of(await cluster.bound("own"))["main"]) == 8
    await status_when(cluster, "friday", state="Active", used="8", nodes=chosen)
    await operator.reports("vgpu_reservation_used_gpus", 8, reservation="friday")
    assert "8 GPUs on large" in await cluster.event("friday", "Active")
    await cluster.delete_pod("own")
    await cluster.waiting("stranger", "[Reserved")

    await cluster.kube.patch(path, {"spec": {"end": from_now(1)}})
    await cluster.bound("stranger")
    await status_when(cluster, "friday", state="Ended", nodes=[])
    assert set(team.evicted) - {"own"} == {"borrower"}  # The kubelet may have seen us delete it.


async def test_the_api_server_refuses_a_bad_one(cluster):
    good = {"queue": "q", "gpus": 1, "end": "2027-03-05T17:00:00Z"}
    for change, words in (
        ({"start": "2027-03-05T12:00:00-05:00"}, "end must be after start"),
        ({"end": "Friday"}, "must be of type date-time"),
        ({"end": None}, "spec.end: Required"),
        ({"gpus": 0}, "greater than or equal to 1"),
        ({"gpus": "500m"}, "must be of type integer"),
    ):
        with pytest.raises(KubeError, match=words):
            await reserve(cluster, "bad", **good | change)


async def test_an_operator_works_without_the_crd_and_notices_when_it_comes(cluster):
    crd = f"{paths.CRDS}/vgpureservations.vgpu.io"

    async def is_gone():
        return await cluster.get(crd) is None

    await cluster.delete(crd)
    try:
        await eventually(is_gone)
        await cluster.add_node("n", 1000)
        await cluster.start_operator()
        await cluster.submit(member("first", memory=1))
        await cluster.bound("first")
        assert (await cluster.vgpu("status"))[0] == 0
    finally:
        await cluster.plane.apply_crds()
        await eventually(lambda: cluster.get(paths.VGPURESERVATIONS))
    await reserve(cluster, "large", queue="default", gpus=2, end=from_now(YEAR_S))
    await status_when(cluster, "large", state="Short", reason="TooFewGPUs", gpus="0/2")
    assert "have 1 in service" in await cluster.event("large", "Short")
