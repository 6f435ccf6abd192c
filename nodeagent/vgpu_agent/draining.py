"""The wait between closing the node and exiting. The kubelet fails a pod that comes later."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from vgpu_agent.node.view import NodeView
from vgpu_agent.slices.checkpoint import Checkpoint

log = logging.getLogger(__name__)

_WAIT_FOR_OPERATOR_S = 5
_QUIET_S = 1  # Bindings that the operator had already sent land within this time.
_LONGEST_S = 20  # The kubelet kills the agent after 30 s.


async def wait(node: NodeView, checkpoint: Checkpoint) -> None:
    """Returns once the operator binds no more pods here, and all bound ones are admitted."""

    def awaited() -> list[str]:
        return [pod.key for pod in node.live_pods if checkpoint.awaits_admission(pod)]

    try:
        async with asyncio.timeout(_LONGEST_S):
            with contextlib.suppress(TimeoutError):  # An operator that is down binds nothing.
                async with asyncio.timeout(_WAIT_FOR_OPERATOR_S):
                    await _until(node, lambda: _operator_knows(node))
            while True:
                await _until(node, lambda: not awaited())
                await asyncio.sleep(_QUIET_S)
                if not awaited():
                    return
    except TimeoutError:
        log.warning("stopping before the kubelet has admitted %s", ", ".join(awaited()) or "all")


def _operator_knows(node: NodeView) -> bool:
    if (vgpunode := node.vgpunode) is None:
        return True
    is_closed = vgpunode.status.agent_unavailable is not None
    return is_closed and vgpunode.status.usage.get("ready") != "True"


async def _until(node: NodeView, test: Callable[[], bool]) -> None:
    async for _ in node.changes.follow():
        if test():
            return
