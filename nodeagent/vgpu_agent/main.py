"""Starts the agent."""

import asyncio
import functools
import logging

from vgpu_agent import metrics, selinux
from vgpu_agent.agent import Agent
from vgpu_agent.gpus import nvml
from vgpu_agent.gpus.sensor import Sensor
from vgpu_agent.options import Options
from vgpu_agent.simulator.library import SimulatedNvml
from vgpu_agent.simulator.machine import Machine
from vgpu_agent.usage_metrics import UsageCollector
from vgpu_api.client import preflight
from vgpu_api.client.failures import retry_forever
from vgpu_api.client.kube import Kube
from vgpu_api.errors import SetupError
from vgpu_api.process import probes, task_gauge, tasks

log = logging.getLogger(__name__)


async def run(options: Options) -> None:
    stop = tasks.set_on_signal(asyncio.Event())
    async with Kube.connect() as kube:
        try:
            options.state_dir.mkdir(parents=True, exist_ok=True)
            selinux.label(options.state_dir, options.host)
            agent = Agent(kube, options, _sensor(options))
        except OSError as error:
            raise SetupError(f"{error}. Choose a --state-dir that the agent can write.") from None
        metrics.REGISTRY.register(UsageCollector(agent))
        task_gauge.register(metrics.REGISTRY)
        async with probes.serve(
            options.http,
            metrics.REGISTRY,
            ready=agent.unready,
            alive=lambda: agent.reconciler.monitor.needs_restart,
        ):
            await tasks.race(_drain_on(stop, agent), _work(kube, agent))
    log.info("stopped")


async def _drain_on(stop: asyncio.Event, agent: Agent) -> None:
    await stop.wait()
    await agent.drain()


async def _work(kube: Kube, agent: Agent) -> None:
    await retry_forever(functools.partial(preflight.check, kube), "reach the API server")
    await agent.run()


def _sensor(options: Options) -> Sensor:
    if options.simulate is None:
        return Sensor(
            lambda: nvml.real(*(each.library for each in options.host.drivers())), options.host
        )
    state_file = options.state_dir / "simulated.json"
    library = SimulatedNvml(
        Machine(options.simulate, node=options.node_name, state_file=state_file), options.host
    )
    log.info("simulating GPUs: %s", options.simulate)
    return Sensor(lambda: library, None)
