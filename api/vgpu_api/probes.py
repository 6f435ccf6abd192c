"""Serves /metrics, /healthz and /readyz."""

import contextlib
import dataclasses
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable

import prometheus_client
from aiohttp import web
from prometheus_client.aiohttp import make_aiohttp_handler

from vgpu_api.errors import SetupError

Check = Callable[[], str | None]
"""Returns what is wrong, if anything."""


@dataclasses.dataclass(frozen=True)
class Endpoint:
    host: str | None = None
    port: int | None = None


def serve(
    endpoint: Endpoint,
    registry: prometheus_client.CollectorRegistry,
    *,
    ready: Check,
    alive: Check = lambda: None,
) -> contextlib.AbstractAsyncContextManager[None]:
    app = web.Application()
    app.router.add_get("/metrics", make_aiohttp_handler(registry))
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


def _probe(check: Check) -> Callable[[web.Request], Awaitable[web.Response]]:
    async def answer(_: web.Request) -> web.Response:
        problem = check()
        return web.Response(status=503 if problem else 200, text=f"{problem or 'ok'}\n")

    return answer
