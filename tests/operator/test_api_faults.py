"""No booking is lost or leaked when the API server misbehaves."""

import asyncio
import gc
import logging

from aiohttp import web
from kopf._core.reactor.inventory import ResourceMemory

from tests.support.builders import pod
from tests.support.cluster import eventually
from tests.support.proxy import hang_up, is_binding
from vgpu_api.client import paths
from vgpu_api.client.kube import Kube
from vgpu_api.process import tasks
from vgpu_operator.core.planner import Planner
from vgpu_operator.kopf_adapter import KopfWatches
from vgpu_operator.watch.event_handlers import EventHandlers
from vgpu_operator.watch.informers import Informers


async def start(cluster, proxy):
    await cluster.add_node("n", 1000)
    operator = await cluster.start_operator(kubeconfig=proxy.kubeconfig)
    await operator.logs("leading as")
    return operator


async def test_a_bind_that_landed_without_a_reply_stays_booked(cluster, proxy):
    async def lose_reply(request, forward):
        reply = await forward()
        return hang_up(request) if is_binding(request) and reply.status == 201 else reply

    operator = await start(cluster, proxy)
    proxy.interfere = lose_reply
    await cluster.submit(pod("a", gpu=1))
    await operator.logs("bound default/a to n")
    await cluster.submit(pod("b", gpu=1))
    await cluster.waiting("b", "Does not fit now")
    await cluster.delete_pod("a")
    await cluster.bound("b")


async def test_a_bind_that_may_still_land_keeps_its_room_even_when_retries_are_refused(
    cluster, proxy
):
    stuck, tries = [], []

    async def hold_first(request, forward):
        if request.path.endswith("/a/status"):  # That write would void the first Binding.
            return web.Response(status=409)
        if not request.path.endswith("/a/binding"):
            return await forward()
        tries.append(request)
        stuck.append(forward)
        return web.Response(status=504 if len(tries) == 1 else 403)

    await start(cluster, proxy)
    proxy.interfere = hold_first
    await cluster.submit(pod("a", gpu=1))
    await eventually(lambda: len(tries) >= 3)
    await cluster.submit(pod("b", gpu=1))
    await cluster.waiting("b", "Does not fit now")
    assert (await stuck[0]()).status == 201
    await cluster.bound("a")
    await cluster.waiting("b")


async def test_a_bind_that_times_out_is_sent_again(cluster, proxy):
    async def swallow_first(request, forward):
        if is_binding(request):
            proxy.interfere = None
            await eventually(lambda: request.transport is None)
            return web.Response()
        return await forward()

    await start(cluster, proxy)
    proxy.interfere = swallow_first
    await cluster.submit(pod("a", gpu=1))
    await eventually(lambda: proxy.interfere is None)
    await cluster.submit(pod("b", gpu=1))
    await cluster.bound("a")
    await cluster.waiting("b", "Does not fit now")


async def test_a_refused_bind_frees_its_room_and_says_why(cluster, proxy):
    async def forbid(request, forward):
        if request.path.endswith("/a/binding"):
            return web.json_response({"message": "policy says no"}, status=403)
        return await forward()

    await start(cluster, proxy)
    proxy.interfere = forbid
    await cluster.submit(pod("a", gpu=1))
    await cluster.waiting("a", "policy says no")
    await cluster.submit(pod("b", gpu=1))
    await cluster.bound("b")


async def test_a_pod_deleted_during_its_bind_leaks_nothing(cluster, proxy):
    async def delete_first(request, forward):
        if request.path.endswith("/a/binding"):
            await cluster.delete_pod("a")
        return await forward()

    await start(cluster, proxy)
    proxy.interfere = delete_first
    await cluster.submit(pod("a", gpu=1))
    await eventually(lambda: any(path.endswith("/a/binding") for path in proxy.writes))
    await cluster.submit(pod("b", gpu=1))
    await cluster.bound("b")


async def test_a_pod_that_changes_during_its_bind_is_bound_without_a_complaint(cluster, proxy):
    async def change_first(request, forward):
        if is_binding(request):
            proxy.interfere = None
            await cluster.kube.patch(paths.pod("default", "a"), {"metadata": {"labels": {"x": ""}}})
        return await forward()

    operator = await start(cluster, proxy)
    proxy.interfere = change_first
    await cluster.submit(pod("a", gpu=1))
    await operator.logs("bound default/a to n")
    assert "Could not be bound" not in operator.log


async def test_a_429_is_obeyed(cluster, proxy):
    times = []

    async def busy_once(request, forward):
        if is_binding(request):
            times.append(asyncio.get_running_loop().time())
            if len(times) == 1:
                return web.Response(status=429, headers={"Retry-After": "2"})
        return await forward()

    await start(cluster, proxy)
    proxy.interfere = busy_once
    await cluster.submit(pod("a", gpu=1))
    await cluster.bound("a")
    assert times[1] - times[0] >= 1.9


async def test_a_pod_bound_and_deleted_while_the_watches_are_down_is_released(cluster, proxy):
    async def cut_first(request, forward):
        if request.path.endswith("/a/binding"):
            proxy.cut_watches()
        return await forward()

    operator = await start(cluster, proxy)
    proxy.interfere = cut_first
    await cluster.submit(pod("a", gpu=1))
    await operator.logs("bound default/a")
    await cluster.delete_pod("a")
    await cluster.submit(pod("b", gpu=1), pod("c", gpu=1))
    await asyncio.sleep(0.5)
    proxy.expire_watches()
    nodes = [each["spec"].get("nodeName") for each in await cluster.settled()]
    await operator.reports("vgpu_schedule_attempts_total", 2, result="bound")
    assert nodes.count("n") <= 1
    assert [each["spec"].get("nodeName") for each in await cluster.pods()].count("n") == 1


async def test_a_watch_that_kopf_gives_up_on_is_started_again(cluster, proxy):
    async def fail_once(request, forward):
        fields = request.query.get("fieldSelector")
        if request.query.get("watch") and fields == "spec.nodeName=,spec.schedulerName=vgpu":
            proxy.interfere = None
            return web.Response(text='{"type": "ERROR", "object": {"code": 500}}\n')
        return await forward()

    proxy.interfere = fail_once
    operator = await start(cluster, proxy)
    await operator.logs("starts again")
    await cluster.submit(pod("a", gpu=1))
    await cluster.bound("a")
    assert await operator.stop() == 0


async def test_the_operator_outlives_the_api_server(cluster):
    await cluster.add_node("n", 1000, 1000)
    operator = await cluster.start_operator()
    await cluster.submit(pod("a", gpu=1))
    await cluster.bound("a")
    await cluster.plane.processes.stop("kube-apiserver", kill=True)
    await cluster.plane.start_api_server()
    await cluster.submit(pod("b", gpu=1))
    await cluster.bound("b")
    await cluster.submit(pod("c", gpu=1))
    await cluster.waiting("c")
    await cluster.delete_pod("a")
    await cluster.bound("c")
    assert operator.process.poll() is None


async def test_a_new_listing_forgets_what_kopf_never_saw_deleted(cluster):
    await cluster.add_node("gone", 1000)
    await cluster.add_node("kept", 1000)
    await cluster.submit(pod("gone", gpu=2), pod("kept", gpu=2))
    async with Kube.connect(cluster.plane.target) as kube:
        sources = Informers(kube, handlers := EventHandlers(Planner()))
        await sources.load()
        await cluster.delete_pod("gone")
        await cluster.delete(f"{paths.VGPUNODES}/gone")
        await sources.list_pending_pods()
        await sources.list_vgpunodes()
    assert [each.subject.name for each in handlers.pending.values()] == ["kept"]
    assert [name for name, host in handlers.planner.view.nodes.items() if not host.unready] == [
        "kept"
    ]


async def test_kopf_keeps_nothing_of_a_pod_whose_deletion_it_may_never_see(cluster, monkeypatch):
    async def see_a_pod():
        await watches.started.wait()
        await eventually(lambda: handlers.pending.keys() >= {first["metadata"]["uid"]})
        second = await cluster.create(paths.pods("default"), pod("second", gpu=1))
        await eventually(lambda: second["metadata"]["uid"] in handlers.pending)
        await eventually(lambda: not any(type(o) is ResourceMemory for o in gc.get_objects()))

    monkeypatch.setattr(logging.getLogger("asyncio"), "disabled", False)  # Kopf's end changes it.
    first = await cluster.create(paths.pods("default"), pod("listed", gpu=1))
    async with Kube.connect(cluster.plane.target) as kube:
        sources = Informers(kube, handlers := EventHandlers(Planner()))
        watches = KopfWatches(kube, handlers, sources)
        await tasks.race(sources.run(), watches.run(asyncio.Event()), see_a_pod())


async def test_a_pod_deleted_while_its_bind_keeps_failing_is_released(cluster, proxy):
    async def fail(request, forward):
        return web.Response(status=500) if request.path.endswith("/a/binding") else await forward()

    await start(cluster, proxy)
    proxy.interfere = fail
    await cluster.submit(pod("a", gpu=1))
    await cluster.waiting("a", "trying again")
    await cluster.submit(pod("b", gpu=1))
    await cluster.delete_pod("a")
    await cluster.bound("b")


async def test_a_reply_that_comes_after_the_pod_is_gone_and_relisted_leaks_nothing(cluster, proxy):
    lists = []

    async def delay_reply(request, forward):
        if not request.path.endswith("/a/binding"):
            reply = await forward()
            lists.append(request.query.get("fieldSelector", "") * ("limit" in request.query))
            return reply
        proxy.cut_watches()
        reply = await forward()
        await cluster.delete_pod("a")
        await asyncio.sleep(0.5)
        proxy.expire_watches()
        await eventually(lambda: any("nodeName!=" in each for each in lists))
        return reply

    operator = await start(cluster, proxy)
    proxy.interfere = delay_reply
    await cluster.submit(pod("a", gpu=1))
    await operator.logs("bound default/a")
    await cluster.submit(pod("b", gpu=1))
    await cluster.bound("b")
