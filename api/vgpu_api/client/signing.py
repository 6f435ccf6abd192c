"""Puts our credentials on each request, and renews them."""

import asyncio
import dataclasses
import logging
import time

import aiohttp
import yarl

from vgpu_api.client.access import Access
from vgpu_api.client.kubeconfig import Target
from vgpu_api.errors import SetupError

log = logging.getLogger(__name__)

# A plugin that fails, or whose clock is behind ours, must not run for every request.
_BETWEEN_RENEWALS_S = 10.0
_AFTER_REFUSAL_S = 1.0


class Signer:
    """An aiohttp middleware that signs each request, and renews stale or refused credentials."""

    def __init__(self, target: Target, access: Access) -> None:
        # `kubectl config use-context` must not change who a running program is.
        self._target = dataclasses.replace(target, context=access.context)
        self._access = access
        self._origin = _origin(yarl.URL(access.server))
        self._renewal: asyncio.Task[None] | None = None

    async def __call__(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        if _origin(request.url) != self._origin:  # A redirect, which must not get our credentials.
            request.headers.popall("Authorization", None)
            return await send(request)
        if self._access.is_stale():
            await self._renew()
        used = self._access
        response = await send(await _signed(request, used))
        if response.status != 401:
            return response
        try:
            if self._access is used:
                await self._renew()
            if self._access is not used:  # A refused request had no effect, so it can go again.
                response.close()
                response = await send(await _signed(request, self._access))
            if response.status == 401:
                await asyncio.sleep(_AFTER_REFUSAL_S)  # Callers retry at once.
        except BaseException:
            response.close()
            raise
        return response

    async def close(self) -> None:
        if self._renewal:
            self._renewal.cancel()
            await asyncio.wait([self._renewal])

    async def _renew(self) -> None:
        """Waits for a renewal that all requests share.

        The renewal outlives their timeouts, because a person may be logging in.
        """
        if self._renewal is None or self._renewal.done():
            self._renewal = asyncio.create_task(self._reload())
        await asyncio.shield(self._renewal)

    async def _reload(self) -> None:
        try:
            fresh = await self._target.load()
            if fresh.server != self._access.server:
                raise SetupError(f"the kubeconfig now names {fresh.server}. Restart to use it.")
        except SetupError as error:
            log.warning("cannot renew the credentials, and will keep the old ones: %s", error)
            self._access.keep_for(_BETWEEN_RENEWALS_S)
        else:
            if fresh.expires_at <= time.time():
                fresh.keep_for(_BETWEEN_RENEWALS_S)
            self._access = fresh


async def _signed(request: aiohttp.ClientRequest, access: Access) -> aiohttp.ClientRequest:
    request.headers["User-Agent"] = "vgpu"
    request.headers.popall("Authorization", None)
    if authorization := await access.authorization():
        request.headers["Authorization"] = authorization
    for name, _ in access.impersonation:
        request.headers.popall(name, None)  # A refused request is signed again.
    request.headers.extend(access.impersonation)
    request.server_hostname = access.server_name
    # aiohttp pools connections by TLS context. So a new certificate gets new connections, while
    # calls in flight keep theirs. `ssl` has no setter.
    request._ssl = access.tls
    return request


def _origin(url: yarl.URL) -> tuple[str, str | None, int | None]:
    return url.scheme, url.raw_host, url.port
