"""A metric that shows a leak of tasks long before the memory does."""

import asyncio

from prometheus_client import CollectorRegistry, Gauge


def register(registry: CollectorRegistry, *other_loops: asyncio.AbstractEventLoop) -> None:
    """Counts the tasks of the running loop, and of the others."""
    loops = asyncio.get_running_loop(), *other_loops
    gauge = Gauge("vgpu_asyncio_tasks", "Tasks that have not finished.", registry=registry)
    gauge.set_function(lambda: sum(len(asyncio.all_tasks(loop)) for loop in loops))
