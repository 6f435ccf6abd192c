"""In a large cluster, a new leader reads from the API server's cache and still misses no bind."""

import asyncio
import contextlib

import pytest
from aiohttp import web

from tests.support.builders import pod
from vgpu_api.client import listing, paths
from vgpu_api.client.kube import Kube
from vgpu_api.client.kubeconfig import Target
from vgpu_api.k8s.objects import Object
from vgpu_operator.actions import catching_up
from vgpu_operator.core.planner import Planner
from vgpu_operator.watch.event_handlers import EventHandlers
from vgpu_operator.watch.informers import Informers
from vgpu_operator.writing.writer import Writer


@pytest.fixture(autouse=True)
def two_pods_are_many(monkeypatch):
    monkeypatch.setattr(listing, "_QUICK_FROM_ETCD", 1)


@contextlib.asynccontextmanager
async def standby(proxy):
    """Yields a function that catches up, and returns the names of the pods with room."""
    async with Kube.connect(Target(str(proxy.kubeconfig))) as kube:
        informers = Informers(kube, handlers := EventHandlers(Planner()))
        await informers.list_pending_pods()
        watching = asyncio.create_task(informers.bound_pods.run())
        await informers.bound_pods.synced.wait()

        async def catch_up():
            writer = Writer(kube, lambda: asyncio.sleep(0))
            await catching_up.catch_up(writer, handlers, informers.bound_pods)
            return {each.name for each in handlers.planner.view.allocations.values()}

        yield catch_up
        watching.cancel()


def on_a_node(name):
    return pod(name, spec={"nodeName": "n"})


async def submit_to_cache(cluster, manifest):
    [made] = await cluster.submit(manifest)
    version = made["metadata"]["resourceVersion"]
    await cluster.kube.get(paths.PODS, dict, {"resourceVersion": version})


def is_listing(request):
    return "fieldSelector" in request.query and "watch" not in request.query


def record_listings(proxy):
    async def record(request, forward):
        if is_listing(request):
            listings.append("cache" if "resourceVersion" in request.query else "etcd")
        return await forward()

    listings, proxy.interfere = [], record
    return listings


async def test_a_watch_that_keeps_up_saves_the_listing(cluster, proxy, monkeypatch):
    monkeypatch.setattr(catching_up, "_LONGEST_LAG_S", 60)
    await submit_to_cache(cluster, on_a_node("old"))
    async with standby(proxy) as catch_up:
        listings = record_listings(proxy)
        await cluster.submit(on_a_node("new"))
        assert await catch_up() == {"old", "new"}
    assert not listings


@pytest.mark.parametrize("first", [on_a_node("old"), pod("old")], ids=["bound", "pending"])
async def test_a_watch_that_lags_is_made_up_for_from_the_cache(cluster, proxy, monkeypatch, first):
    monkeypatch.setattr(catching_up, "_LONGEST_LAG_S", 0.1)
    await submit_to_cache(cluster, first)
    listings = record_listings(proxy)
    proxy.cut_watches()
    async with standby(proxy) as catch_up:
        await cluster.submit(on_a_node("new"))
        assert "new" in await catch_up()
    assert listings == ["cache"] * 3


async def test_a_cache_that_is_behind_is_passed_over(cluster, proxy):
    async def behind(request, forward):
        if is_listing(request) and "resourceVersion" in request.query:
            message = "Timeout: Too large resource version: 9, current: 8"
            return web.json_response({"message": message}, status=504)
        return await forward()

    proxy.cut_watches()
    async with standby(proxy) as catch_up:
        proxy.interfere = behind
        await cluster.submit(on_a_node("a"), on_a_node("b"))
        assert await catch_up() == {"a", "b"}


async def test_a_cache_that_is_too_old_to_be_paged_is_read_in_one_piece(
    cluster, proxy, monkeypatch
):
    async def compacted(request, forward):
        return web.Response(status=410) if "continue" in request.query else await forward()

    monkeypatch.setattr("vgpu_api.client.kube._PAGE_SIZE", 1)
    for name in "abc":
        await submit_to_cache(cluster, pod(name))
    proxy.interfere = compacted
    async with Kube.connect(Target(str(proxy.kubeconfig))) as kube:
        pages = listing.pages(kube, paths.PODS, Object, {}, listing.ANY_VERSION)
        assert [each.metadata.name async for page in pages for each in page.items] == list("abc")
