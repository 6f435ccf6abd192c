"""Puts the operator together and runs it.

The main event loop watches, plans and writes. A second one, in a thread, renews the Lease and
serves the webhook and the probes, so that no step of the planner can delay those.
"""

import asyncio
import dataclasses
import functools
import gc
import logging
import time

from vgpu_api.autoscaling import OFF, Autoscaling
from vgpu_api.client import preflight
from vgpu_api.client.failures import retry_forever
from vgpu_api.client.kube import Kube
from vgpu_api.process import loops, probes, task_gauge, tasks
from vgpu_operator import metrics
from vgpu_operator.core.planner import Planner
from vgpu_operator.kopf_adapter import KopfWatches
from vgpu_operator.leader import Leader
from vgpu_operator.parsing.dialects.options import DialectOptions
from vgpu_operator.watch.event_handlers import EventHandlers
from vgpu_operator.watch.informers import Informers
from vgpu_operator.webhook import quota_order
from vgpu_operator.webhook.bindings import BindingReviewer
from vgpu_operator.webhook.claims import ClaimReviewer
from vgpu_operator.webhook.devices import DeviceReviewer
from vgpu_operator.webhook.reviews import Reviewer
from vgpu_operator.webhook.server import WebhookServer
from vgpu_operator.webhook.trust import WebhookOptions, WebhookTrust
from vgpu_operator.writing.election import Election
from vgpu_operator.writing.throttle import Throttle

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The settings of `vgpu operator`."""

    qps: float
    burst: int
    aliases: tuple[str, ...]
    dialects: DialectOptions
    http: probes.Endpoint
    webhook: WebhookOptions | None
    autoscaling: Autoscaling = OFF
    hung_after_s: float = 60
    """After this long without a turn of the main loop, we fail the probes and give up the Lease."""


async def run(options: Options) -> None:
    # Each event allocates many short-lived objects. By default they trigger constant collections.
    # A collection stops every thread, so the middle generation is kept small.
    gc.freeze()
    gc.set_threshold(50_000, 2, 200)
    async with (
        Kube.connect() as kube,
        loops.in_thread("serving") as serving_loop,
        loops.enter_on(serving_loop, Kube.connect()) as serving_kube,
    ):
        task_gauge.register(metrics.REGISTRY, serving_loop)
        operator = Operator(kube, serving_loop, serving_kube, options)
        await operator.run(until=tasks.set_on_signal(asyncio.Event()))
    log.info("stopped")


class Operator:
    """One replica: its watches, probes and webhook, and the leader's work while it leads."""

    def __init__(
        self, kube: Kube, serving_loop: loops.Loop, serving_kube: Kube, options: Options
    ) -> None:
        """`serving_kube` is a connection that belongs to the serving loop."""
        self._kube = kube
        self._serving_loop = serving_loop
        self._options = options
        self._hang = loops.HangDetector(options.hung_after_s)
        planner = Planner(
            clock=time.monotonic,
            server_clock=kube.clock.now,
            cpu_time=time.thread_time,
            autoscaling=options.autoscaling,
        )
        self._handlers = EventHandlers(planner, options.aliases, options.dialects)
        self._informers = Informers(kube, self._handlers)
        self._kopf = KopfWatches(kube, self._handlers, self._informers)
        throttle = Throttle(options.qps, options.burst)
        self._election = Election(serving_loop, serving_kube, self._hang.problem)
        self._leader = Leader(kube, self._handlers, self._informers, throttle, self._election)
        self._webhook = options.webhook and WebhookServer(
            WebhookTrust(serving_kube, options.webhook),
            reviewer := Reviewer(
                options.webhook,
                options.dialects,
                self._handlers.schedulers,
                planner.view.queue_refusal,
                functools.partial(
                    quota_order.check, self._handlers.gang_pods, self._handlers.schedulers
                ),
            ),
            BindingReviewer(self._handlers.pending),
            DeviceReviewer(self._handlers.claims.is_contested),
            ClaimReviewer(serving_kube, reviewer, self._handlers.schedulers),
        )

    async def run(self, *, until: asyncio.Event) -> None:
        main_loop = asyncio.get_running_loop()
        server = probes.serve(
            self._options.http,
            metrics.REGISTRY,
            ready=self._unready,
            alive=self._hang.problem,
            more=lambda: loops.run_on(main_loop, self._leader.state_metrics()),
        )
        async with loops.enter_on(self._serving_loop, server):
            await tasks.race(until.wait(), self._hang.run(), self._work(until))

    def _unready(self) -> str | None:
        """Runs on the serving loop. A standby is ready too, because it serves the webhook."""
        if not (self._kopf.started.is_set() and self._informers.is_synced):
            return "still reading the cluster"
        return self._hang.problem() or (self._webhook.problem if self._webhook else None)

    async def _work(self, stop: asyncio.Event) -> None:
        await retry_forever(functools.partial(preflight.check, self._kube), "reach the API server")
        log.info("connected to %s", self._kube.server)
        webhook = [loops.run_on(self._serving_loop, self._webhook.run())] if self._webhook else []
        await tasks.race(self._leader.run(), self._informers.run(), self._kopf.run(stop), *webhook)
