"""Serves /metrics, /healthz and /readyz."""

import asyncio
import contextlib
import dataclasses
import gzip
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable

import prometheus_client
from aiohttp import web

from vgpu_api.errors import SetupError

Check = Callable[[], str | None]
"""Returns what is wrong, if anything."""
MoreMetrics = Callable[[], Awaitable[list[bytes]]]
"""Returns whole families, in Prometheus's text format."""
Handler = Callable[[web.Request], Awaitable[web.Response]]


@dataclasses.dataclass(frozen=True)
class Endpoint:
    """Where a server listens. Without a host, that is on every address."""

    host: str | None = None
    port: int | None = None


def serve(
    endpoint: Endpoint,
    registry: prometheus_client.CollectorRegistry,
    *,
    ready: Check,
    alive: Check = lambda: None,
    more: MoreMetrics | None = None,
) -> contextlib.AbstractAsyncContextManager[None]:
    app = web.Application()
    app.router.add_get("/metrics", _metrics(registry, more))
    app.router.add_get("/healthz", _probe(alive))
    app.router.add_get("/readyz", _probe(ready))
    return listening(app, endpoint)


@contextlib.asynccontextmanager
async def listening(
    app: web.Application, endpoint: Endpoint, tls: ssl.SSLContext | None = None
) -> AsyncIterator[None]:
    """Serves nothing where the endpoint has no port."""
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        if endpoint.port is not None:
            await web.TCPSite(runner, endpoint.host, endpoint.port, ssl_context=tls).start()
    except OSError as error:
        raise SetupError(
            f"cannot listen on port {endpoint.port}; choose another: {error}"
        ) from None
    try:
        yield
    finally:
        await runner.cleanup()


def _metrics(registry: prometheus_client.CollectorRegistry, more: MoreMetrics | None) -> Handler:
    async def answer(request: web.Request) -> web.Response:
        parts = [prometheus_client.generate_latest(registry), *(await more() if more else ())]
        headers = {"Content-Type": prometheus_client.CONTENT_TYPE_PLAIN_0_0_4}
        # There can be tens of megabytes. In a thread, neither call holds up the event loop.
        body = await asyncio.to_thread(b"".join, parts)
        if "gzip" in request.headers.get("Accept-Encoding", ""):
            body = await asyncio.to_thread(gzip.compress, body, 1)
            headers["Content-Encoding"] = "gzip"
        return web.Response(body=body, headers=headers)

    return answer


def _probe(check: Check) -> Handler:
    async def answer(_: web.Request) -> web.Response:
        problem = check()
        return web.Response(status=503 if problem else 200, text=f"{problem or 'ok'}\n")

    return answer
