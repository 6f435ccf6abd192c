"""The way from a program to the API server, and what can go wrong on it."""

import asyncio
import contextlib
import math
import random
import time

from aiohttp import web

from tests.soak.records import Sent
from tests.support.proxy import Proxy, hang_up, is_binding
from vgpu_api.client import paths

_PLANNED_FROM = paths.PODS, paths.NODES, paths.VGPUNODES


class Link(Proxy):
    """Breaks requests when it is told to, and shows the auditor each Binding as it is sent."""

    def __init__(self, plane, folder, seed, auditor):
        super().__init__(plane, folder)
        self.interfere = self._interfere
        self.turned_away = self.replies_lost = 0
        self.late_answers = []
        self._auditor = auditor
        self._open_since = {}
        self._last_heard = {}
        """By watch, what `_heard_until` was when it last ended."""
        self._random = random.Random(seed)
        self._busy = self._lossy = 0
        self._stall = None

    @contextlib.contextmanager
    def busy(self):
        self._busy += 1
        yield
        self._busy -= 1

    @contextlib.contextmanager
    def losing_replies(self):
        self._lossy += 1
        yield
        self._lossy -= 1

    @contextlib.contextmanager
    def stalling_binds(self):
        """Bindings set the event, and reach the server only when the block has ended."""
        caught, over = asyncio.Event(), asyncio.Event()
        self._stall = caught, over
        yield caught
        self._stall = None
        over.set()

    def _heard_until(self, watch):
        """A change counts as heard once a watch on it has been open for the auditor's lag."""
        until = time.monotonic() - self._auditor.lag_s
        return until if self._open_since.get(watch, math.inf) <= until else self._last_heard[watch]

    async def _stream(self, request, upstream):
        if upstream.status != 200 or request.path not in _PLANNED_FROM:
            return await super()._stream(request, upstream)
        watch = request.path, request.query.get("fieldSelector")
        self._last_heard.setdefault(watch, -math.inf)
        self._open_since[watch] = since = time.monotonic()
        try:
            return await super()._stream(request, upstream)
        finally:
            if self._open_since.get(watch) == since:  # Its successor may be open already.
                self._last_heard[watch] = self._heard_until(watch)
                del self._open_since[watch]

    async def _interfere(self, request, forward):
        is_real = is_binding(request) and "dryRun" not in request.query  # Not the probe of a bar.
        if is_real:
            body, heard_until = await request.json(), min(map(self._heard_until, self._last_heard))
            uid, node = body["metadata"]["uid"], body["target"]["name"]
            self._auditor.see_binding(Sent(uid, node, time.monotonic(), heard_until))
        if self._busy and self._random.random() < 0.5:
            self.turned_away += 1
            status = {"kind": "Status", "code": 429, "message": "too many requests"}
            return web.json_response(status, status=429, headers={"Retry-After": "1"})
        if self._stall and is_real:
            caught, over = self._stall
            caught.set()
            await over.wait()
            self.late_answers.append((response := await forward()).status)
            return response
        response = await forward()
        if self._lossy and is_real and response.status == 201:
            self.replies_lost += 1
            return hang_up(request)
        return response
