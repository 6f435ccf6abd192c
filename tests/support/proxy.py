"""Stands between a program and the real API server, to record requests and to break them."""

import asyncio
import contextlib
import json
import ssl

import aiohttp
from aiohttp import web

from vgpu_api.process import probes
from vgpu_cli.local.processes import free_port


class Proxy:
    """`interfere(request, forward)` may answer in the server's place, or call `forward`."""

    def __init__(self, plane, folder):
        self.port = free_port()
        self.kubeconfig = plane.write_kubeconfig(
            folder / f"kubeconfig-{self.port}", server=f"http://127.0.0.1:{self.port}"
        )
        self.writes = []
        self.interfere = None
        self._upstream = f"https://127.0.0.1:{plane.port}"
        self._tls = ssl.create_default_context(cafile=plane.certificate)
        self._watches = set()
        self._watching = asyncio.Event()
        self._watching.set()

    @contextlib.asynccontextmanager
    async def running(self):
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self._handle)
        connector = aiohttp.TCPConnector(ssl=self._tls, limit=0)
        timeout = aiohttp.ClientTimeout()
        async with (
            aiohttp.ClientSession(connector=connector, timeout=timeout) as self._session,
            probes.listening(app, probes.Endpoint("127.0.0.1", self.port)),
        ):
            try:
                yield self
            finally:
                self.cut_watches()

    def cut_watches(self):
        """They stay down until `expire_watches`."""
        self._watching.clear()
        for task in self._watches:
            task.cancel()

    def expire_watches(self):
        """Those that were cut learn that their place in history is gone."""
        self._watching.set()

    async def _handle(self, request):
        if request.method != "GET":
            self.writes.append(request.path)
        if request.query.get("watch") and not self._watching.is_set():
            await self._watching.wait()
            gone = {"type": "ERROR", "object": {"kind": "Status", "code": 410}}
            return web.Response(text=json.dumps(gone) + "\n")
        await request.read()
        if self.interfere:
            return await self.interfere(request, lambda: self._forward(request))
        return await self._forward(request)

    async def _forward(self, request):
        kept = ("Accept", "Authorization", "Content-Type")
        headers = {name: request.headers[name] for name in kept if name in request.headers}
        url, body = self._upstream + request.raw_path, await request.read() or None
        try:
            async with self._session.request(request.method, url, headers=headers, data=body) as up:
                if request.query.get("watch"):
                    return await self._stream(request, up)
                return web.Response(
                    status=up.status, body=await up.read(), content_type=up.content_type
                )
        except (aiohttp.ClientError, ConnectionError):
            return hang_up(request)

    async def _stream(self, request, upstream):
        self._watches.add(task := asyncio.current_task())
        try:
            response = web.StreamResponse(status=upstream.status)
            await response.prepare(request)
            async for chunk in upstream.content.iter_any():
                await response.write(chunk)
            return response
        finally:
            self._watches.discard(task)


def hang_up(request):
    if request.transport:
        request.transport.abort()
    return web.Response()


def is_binding(request):
    return request.path.endswith("/binding")
