"""The loop that asks the planner for decisions, and hands each to whoever carries it out."""

import asyncio
import logging
import time

from vgpu_api.process import tasks
from vgpu_operator import metrics
from vgpu_operator.actions.binding import Binder
from vgpu_operator.actions.preempting import Preemptor
from vgpu_operator.actions.resizing import Resizer
from vgpu_operator.core.decisions import (
    Bind,
    ConfirmGang,
    Decision,
    Disband,
    Nominate,
    Resize,
    ResizeAnswered,
    Unschedulable,
    WarnIdle,
)
from vgpu_operator.core.planner import Planner
from vgpu_operator.status.pod_status import PodStatus

log = logging.getLogger(__name__)

# Planning and sending for this long at a time is cheaper than pod by pod: caches stay warm.
_QUANTUM_S = 0.015
_LONG_STEP_S = 0.007
_PAUSE_AFTER_LONG_STEP_S = 0.002
_LONGEST_SLEEP_S = 3600


class Dispatcher:
    """Steps the planner for one term as leader."""

    def __init__(
        self,
        planner: Planner,
        binder: Binder,
        preemptor: Preemptor,
        resizer: Resizer,
        pod_status: PodStatus,
    ) -> None:
        self.woken = asyncio.Event()
        """The planner sets this after each event."""
        self.stepped = asyncio.Event()
        self._planner = planner
        self._binder = binder
        self._preemptor = preemptor
        self._resizer = resizer
        self._pod_status = pod_status

    async def run(self) -> None:
        quantum_ends = 0.0
        while True:
            if self._binder.is_saturated:
                await asyncio.sleep(_QUANTUM_S)
                await self._binder.has_capacity()
                quantum_ends = time.monotonic() + _QUANTUM_S
            self.woken.clear()
            began, decision = time.monotonic(), self._planner.step()
            self.stepped.set()
            if decision is None:
                idle_s = min(_LONGEST_SLEEP_S, self._planner.due - time.monotonic())
                await tasks.wait_for(self.woken, idle_s)
                continue
            self.carry_out(decision)
            if (now := time.monotonic()) - began > _LONG_STEP_S:
                # A new pod takes many turns of the event loop, and must not wait a step for each.
                await asyncio.sleep(_PAUSE_AFTER_LONG_STEP_S)
                quantum_ends = time.monotonic() + _QUANTUM_S
            elif now > quantum_ends or isinstance(decision, Unschedulable):  # Those can all wait.
                await asyncio.sleep(0)
                quantum_ends = time.monotonic() + _QUANTUM_S

    def carry_out(self, decision: Decision) -> None:
        """Starts the writes, and does not wait for them."""
        match decision:
            case Bind():
                self._binder.bind(decision)
            case Nominate():
                self._preemptor.nominate(decision)
            case Disband():
                self._preemptor.disband(decision)
            case ConfirmGang():
                self._preemptor.confirm(decision)
            case WarnIdle():
                self._pod_status.idle_warnings.warn(decision)
            case Resize():
                self._resizer.resize(decision)
            case ResizeAnswered():
                self._resizer.answer(decision)
            case Unschedulable(pods, diagnosis, error):
                if error:
                    log.error("the planner failed on %s", pods[0].name, exc_info=error)
                metrics.UNSCHEDULABLE.inc(len(pods))
                for pod in pods:
                    self._pod_status.waiting(pod.uid, diagnosis)

    async def stop(self) -> None:
        self._preemptor.stop()
        self._resizer.stop()
        self._planner.end_term()
        await self._binder.stop()
