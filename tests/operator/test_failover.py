import asyncio
import signal

import pytest
from aiohttp import web

from tests.support.builders import pod
from tests.support.cluster import LEASE, eventually
from tests.support.proxy import hang_up, is_binding
from vgpu_api import names
from vgpu_api.client import paths


async def leader_and_standby(cluster, kubeconfig=None):
    await cluster.add_node("n", 1000, 1000)
    leader = await cluster.start_operator(kubeconfig=kubeconfig)
    await cluster.submit(pod("a", gpu=1))
    await cluster.bound("a")
    standby = await cluster.start_operator()
    await standby.logs("standing by")
    return leader, standby


async def one_of_two_is_bound(cluster):
    await cluster.submit(pod("b", gpu=1), pod("c", gpu=1))
    return [each["spec"].get("nodeName") for each in await cluster.settled()].count("n") == 2


async def test_a_clean_stop_hands_the_lease_over(cluster):
    leader, standby = await leader_and_standby(cluster)
    assert [await each.metric("vgpu_leader") for each in (leader, standby)] == [1, 0]
    standby.process.send_signal(signal.SIGSTOP)
    await leader.stop()
    assert (await cluster.get(LEASE))["spec"]["holderIdentity"] == ""
    standby.process.send_signal(signal.SIGCONT)
    assert await one_of_two_is_bound(cluster)


async def test_a_frozen_leader_is_replaced_and_binds_nothing_when_it_wakes(cluster, proxy):
    leader, standby = await leader_and_standby(cluster, proxy.kubeconfig)
    leader.process.send_signal(signal.SIGSTOP)
    proxy.writes.clear()
    assert await one_of_two_is_bound(cluster)
    leader.process.send_signal(signal.SIGCONT)
    await leader.logs("standing by")
    assert not [path for path in proxy.writes if path.endswith("/binding")]

    await standby.stop()
    await cluster.delete_pod("a")
    await cluster.bound("b")
    await cluster.bound("c")


@pytest.mark.parametrize(
    ("backlog", "voided"),
    [
        pytest.param(0, {"older", "younger"}, id="by a write to each of a few waiting pods"),
        pytest.param(500, {"younger"}, id="by a write to that pod alone among many"),
    ],
)
async def test_a_binding_that_outlives_its_leader_is_refused(cluster, proxy, backlog, voided):
    async def hold_up(request, forward):
        if not is_binding(request):
            return await forward()
        late.append(forward)
        return web.Response(status=504)

    late = []
    await cluster.add_node("n", 1000)
    gated = ["older", *(f"other-{number}" for number in range(backlog))]
    gate = {"schedulingGates": [{"name": "later"}]}
    await cluster.submit(*(pod(name, gpu=1, spec=gate) for name in gated))
    leader = await cluster.start_operator(kubeconfig=proxy.kubeconfig)
    proxy.interfere = hold_up
    await cluster.submit(pod("younger", gpu=1))
    await cluster.waiting("younger", "trying again")
    tries = len(late)
    await eventually(lambda: len(late) > tries + 1)  # It names the pod as that now is.
    await leader.stop()
    await cluster.kube.patch(paths.pod("default", "older"), {"spec": {"schedulingGates": None}})

    async def keep_quiet(request, forward):
        """A new reason would void the Binding too, but only by luck."""
        telling = b"PodScheduled" in await request.read()
        return web.Response(status=429) if telling else await forward()

    proxy.interfere = keep_quiet
    await leader.start()
    await cluster.bound("older")
    assert (await late[-1]()).status == 409
    everyone = [each["metadata"] for each in await cluster.pods()]
    assert {it["name"] for it in everyone if names.TAKEOVER in it.get("annotations", ())} == voided
    await cluster.delete_pod("older")
    await cluster.bound("younger")


async def test_a_leader_that_cannot_renew_stops_binding_until_it_can(cluster, proxy):
    async def no_lease(request, forward):
        return hang_up(request) if "/leases" in request.path else await forward()

    await cluster.add_node("n", 1000)
    operator = await cluster.start_operator(kubeconfig=proxy.kubeconfig)
    await operator.logs("leading as")
    proxy.interfere = no_lease
    await eventually(lambda: "cannot use the Lease" in operator.log)
    await asyncio.sleep(8)
    await cluster.submit(pod("a", gpu=1))
    await asyncio.sleep(1)
    assert not [path for path in proxy.writes if path.endswith("/binding")]
    proxy.interfere = None
    await cluster.bound("a")
