"""The Lease, the webhook and the probes go on while the operator's main loop is stuck."""

import asyncio
import contextlib
import dataclasses
import datetime
import logging
import threading

import aiohttp
import pytest

from tests.support import chart
from tests.support.builders import pod
from tests.support.cluster import LEASE, eventually
from tests.support.webhook import CONFIGURATIONS, PLAIN, dry_run, mutates, until_webhook
from vgpu_api.client import paths
from vgpu_api.client.kube import Kube
from vgpu_api.process import loops, tasks
from vgpu_api.process.probes import Endpoint
from vgpu_cli.local.processes import free_port
from vgpu_operator import main
from vgpu_operator.parsing.dialects.options import DEFAULT
from vgpu_operator.webhook import defaulting
from vgpu_operator.webhook.trust import WebhookOptions
from vgpu_operator.writing import election


@dataclasses.dataclass
class Replica:
    """An operator in this process, whose main loop is in a thread that the test can stop."""

    main_loop: asyncio.AbstractEventLoop
    options: main.Options

    async def get(self, path):
        with contextlib.suppress(aiohttp.ClientError):
            url = f"http://127.0.0.1:{self.options.http.port}/{path}"
            async with aiohttp.request("GET", url) as response:
                return response.status, await response.text()
        return None, ""

    async def answers(self, path, status):
        async def check():
            return (await self.get(path))[0] == status

        await eventually(check)

    @contextlib.asynccontextmanager
    async def stuck(self):
        entered, freed = threading.Event(), threading.Event()
        self.main_loop.call_soon_threadsafe(lambda: (entered.set(), freed.wait()))
        try:
            await eventually(entered.is_set)
            yield
        finally:
            freed.set()


@pytest.fixture
async def start(cluster, start_webhook, monkeypatch):
    """`start_webhook` is here to remove the webhook's configuration afterwards."""
    monkeypatch.setattr(election, "_RENEW_EVERY_S", 0.2)
    monkeypatch.setattr(loops, "_TURN_EVERY_S", 0.05)
    monkeypatch.setattr(tasks, "set_on_signal", lambda stop: stop)
    monkeypatch.setattr(logging.getLogger("asyncio"), "disabled", False)

    async def operate(options):
        async with (
            Kube.connect(cluster.plane.target) as kube,
            loops.in_thread("serving") as loop,
            loops.enter_on(loop, Kube.connect(cluster.plane.target)) as serving_kube,
        ):
            await main.Operator(kube, loop, serving_kube, options).run(until=asyncio.Event())

    async def start(**settings):
        http, webhook = (Endpoint("127.0.0.1", free_port()) for _ in range(2))
        configuration = await chart.webhooks_at(webhook.port)
        for each in configuration["webhooks"]:
            each["timeoutSeconds"] = 30
        await cluster.kube.apply(f"{CONFIGURATIONS}/vgpu-webhook", configuration, "test")
        webhook = WebhookOptions(webhook, datetime.timedelta(days=1))
        options = main.Options(
            qps=99, burst=9, aliases=(), dialects=DEFAULT, http=http, webhook=webhook, **settings
        )
        running.append(asyncio.create_task(loops.run_on(main_loop, operate(options))))
        replica = Replica(main_loop, options)
        await replica.answers("readyz", 200)
        await until_webhook(cluster, mutates)
        return replica

    running = []
    async with loops.in_thread("main") as main_loop:
        yield start
        for task in running:
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task


async def renewals(cluster, count):
    seen = set()

    async def enough():
        seen.add((await cluster.get(LEASE))["spec"]["renewTime"])
        return len(seen) > count

    await eventually(enough)


async def test_a_stuck_main_loop_holds_up_only_the_metrics(cluster, start, caplog):
    queue = {"apiVersion": "vgpu.io/v1alpha1", "kind": "VGPUQueue", "metadata": {"name": "q"}}
    await cluster.create(paths.VGPUQUEUES, queue | {"spec": {"namespaces": ["theirs"]}})
    replica = await start()
    async with replica.stuck():
        scrape = asyncio.create_task(replica.get("metrics"))
        await renewals(cluster, 3)
        assert [await replica.get(each) for each in ("healthz", "readyz")] == [(200, "ok\n")] * 2
        assert mutates(await dry_run(cluster, pod("p", gpu=1, spec=PLAIN)))
        refusal = await dry_run(cluster, pod("p", labels={"vgpu.io/queue": "q"}))
        assert "closed to namespace default" in refusal
        assert not scrape.done()
    assert "vgpu_leader 1.0" in (await scrape)[1]
    assert not [each for each in caplog.records if each.levelno >= logging.ERROR]


async def test_a_hung_leader_fails_its_probes_loses_the_lease_and_then_binds_nothing(
    cluster, start, caplog, monkeypatch
):
    caplog.set_level(logging.INFO, "vgpu_operator")
    monkeypatch.setattr(election, "_TRUST_S", 1)
    await cluster.add_node("n", 1000)
    replica = await start(hung_after_s=1)
    await eventually(lambda: "leading as" in caplog.text)
    async with replica.stuck():
        await cluster.submit(pod("a", gpu=1))
        await replica.answers("healthz", 503)
        assert "stuck" in (await replica.get("readyz"))[1]
        await eventually(lambda: "cannot use the Lease" in caplog.text)
        lease = await cluster.get(LEASE)
        await asyncio.sleep(1)  # A standby waits out the leader's trust.
        lease["spec"]["holderIdentity"] = "standby"
        await cluster.kube.request("PUT", LEASE, lease)  # A renewal meanwhile would conflict.
    await eventually(lambda: "standing by while standby leads" in caplog.text)
    await replica.answers("healthz", 200)
    assert "nodeName" not in (await cluster.pod("a"))["spec"]
    await cluster.kube.patch(LEASE, {"spec": {"holderIdentity": ""}})
    await cluster.bound("a")


async def test_a_huge_pod_holds_up_neither_other_pods_nor_the_lease(cluster, start, monkeypatch):
    def admit(body, **options):
        if body["metadata"]["name"] == "huge":
            entered.set()
            freed.wait(60)
        if body["metadata"]["name"] == "cursed":
            raise KeyError("a bug")
        return really_admit(body, **options)

    entered, freed, really_admit = threading.Event(), threading.Event(), defaulting.admit
    monkeypatch.setattr(defaulting, "admit", admit)
    replica = await start()
    huge = pod("huge", gpu=1, annotations={"filler": "x" * 100_000}, spec=PLAIN)
    review = asyncio.create_task(dry_run(cluster, huge))
    await eventually(entered.is_set)
    await renewals(cluster, 2)
    assert (await replica.get("healthz"))[0] == 200
    assert mutates(await dry_run(cluster, pod("p", gpu=1, spec=PLAIN)))
    assert "denied the request" in await dry_run(cluster, pod("cursed", gpu=1, spec=PLAIN))
    assert not review.done()
    freed.set()
    assert mutates(await review)
