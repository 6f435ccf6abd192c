"""Has the API server refuse other schedulers' Bindings to the nodes that the planner bars.

The nodes are written into the match condition of a webhook, so no other Binding causes a call.
That webhook fails open: a bar ends with the last replica, and a new leader starts with none.
"""

import asyncio
import json
import logging
import math
import time
import zlib
from collections.abc import Collection

from vgpu_api import names
from vgpu_api.client import paths
from vgpu_api.client.failures import Failure, KubeError
from vgpu_api.k8s.objects import Body
from vgpu_operator import metrics
from vgpu_operator.core.model.rivals import Bars
from vgpu_operator.core.planner import Planner
from vgpu_operator.core.view import View
from vgpu_operator.writing.writer import Writer

log = logging.getLogger(__name__)

_EVERY_S = 0.05
_PAUSE_PER_WORK = 10
_RENEW_EVERY_S = 5
_PAUSES_S = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 1)
_PROBE = "vgpu-bar-probe"
_RULE = {
    "apiGroups": [""],
    "apiVersions": ["v1"],
    "operations": ["CREATE"],
    "resources": ["pods/binding", "bindings"],
}


class Barrier:
    """Keeps the bars in the cluster as the planner wants them, for one term as leader."""

    def __init__(self, writer: Writer, planner: Planner) -> None:
        self._writer = writer
        self._kube = writer.kube
        self._planner = planner
        self._problem = ""
        self._has_written = False

    async def run(self) -> None:
        written, renew_at = None, math.inf
        try:
            while True:
                began = time.thread_time()
                bars = self._planner.wanted_bars()
                pause_s = max(_EVERY_S, _PAUSE_PER_WORK * (time.thread_time() - began))
                if bars != written or time.monotonic() > renew_at:
                    is_final = await self._set(bars)
                    written = bars
                    renew_at = math.inf if is_final else time.monotonic() + _RENEW_EVERY_S
                await asyncio.sleep(pause_s)
        finally:
            self._report(None)  # Another leader may change them before we lead again.

    async def _set(self, bars: Bars) -> bool:
        """Returns whether there is no need to do it again."""
        try:
            await self._write(bars)
        except KubeError as error:
            self._report(None)
            if bars and str(error) != self._problem:
                self._problem = str(error)
                log.warning("other schedulers go first on every contested node: %s", error)
            return not bars and error.failure is Failure.NOT_FOUND
        self._report(bars)
        return not bars

    def _report(self, bars: Bars | None) -> None:
        self._planner.bars_written(bars)
        metrics.BARRED_NODES.set(len(bars or ()))

    async def _write(self, bars: Bars) -> None:
        if not (bars or self._has_written or await self._are_bars_left()):
            return
        self._has_written = True
        nodes = json.dumps(sorted(bars), separators=(",", ":"))
        probe = f"{_PROBE}-{zlib.crc32(nodes.encode()):x}"
        fields = _matching(nodes, probe) if bars else {"rules": None, "matchConditions": None}
        patch = {"webhooks": [{"name": names.BAR_WEBHOOK, **fields}]}
        path = f"{paths.WEBHOOKS}/{names.WEBHOOK}"
        await self._writer.send(lambda: self._kube.patch(path, patch, "strategic-merge"))
        if bars:
            await self._until_refused(probe)

    async def _are_bars_left(self) -> bool:
        """Whether an earlier leader has left any."""
        named = {"fieldSelector": f"metadata.name={names.WEBHOOK}"}
        return any(
            webhook["name"] == names.BAR_WEBHOOK and webhook.get("rules")
            for configuration in await self._kube.list(paths.WEBHOOKS, Body, named)
            for webhook in configuration.get("webhooks", ())
        )

    async def _until_refused(self, probe: str) -> None:
        """A refused dry run proves that the API server has these bars, and can reach us."""
        path = f"{paths.pod(self._kube.namespace, probe)}/binding?dryRun=All"
        binding = {"metadata": {"name": probe}, "target": {"kind": "Node", "name": probe}}
        for pause_s in _PAUSES_S:
            await asyncio.sleep(pause_s)
            try:
                await self._kube.post(path, binding)
            except KubeError as error:
                if names.BAR_WEBHOOK in str(error):
                    return
        raise KubeError(503, f"the API server does not reach {names.WEBHOOK}; run vgpu doctor")


async def until_barred(view: View, nodes: Collection[str]) -> None:
    """Waits for a moment at most, since a node stays open to a rival that fits beside our plans."""
    for pause_s in _PAUSES_S:
        if not view.is_exposed(nodes):
            return
        await asyncio.sleep(pause_s)


def _matching(nodes: str, probe: str) -> Body:
    expression = (
        f"object.metadata.name == '{probe}' || (object.target.name in {nodes} && "
        f"!('{names.SLICES}' in object.metadata.?annotations.orValue({{}})))"
    )
    return {"rules": [_RULE], "matchConditions": [{"name": "barred", "expression": expression}]}
