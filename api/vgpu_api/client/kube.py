"""A thin client for the API server: every call has a timeout, and every failure raises."""

import asyncio
import contextlib
import json
import os
import urllib.parse
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any, Generic, Self, TypeVar

import aiohttp
import msgspec

from vgpu_api.client.access import Access
from vgpu_api.client.failures import Failure, KubeError
from vgpu_api.client.kubeconfig import Target
from vgpu_api.client.server_clock import ServerClock
from vgpu_api.client.signing import Signer

T = TypeVar("T")
Params = dict[str, Any]

TIMEOUT_S = 15.0
_LIST_TIMEOUT_S = 65.0  # The server itself gives up after a minute.
_PAGE_SIZE = 500
_POOL_SIZE = 256
_BUFFER_BYTES = 2**21
_NEARBY = ("localhost", "127.0.0.1", "::1", os.environ.get("KUBERNETES_SERVICE_HOST"))


class _Cause(msgspec.Struct):
    """One of the causes that the API server gives for an error."""

    reason: str = ""


class _Details(msgspec.Struct, frozen=True):
    """The `details` of an error's Status."""

    causes: tuple[_Cause, ...] = ()


class _Status(msgspec.Struct):
    """The Status object that is the body of an error from the API server."""

    message: str
    details: _Details = _Details()


class _ListMetadata(msgspec.Struct, rename="camel"):
    """A page's `metadata`: the version of the list, and what there is after this page."""

    resource_version: str = ""
    next_page: str = msgspec.field(default="", name="continue")
    remaining_item_count: int = 0


class Page(msgspec.Struct, Generic[T]):
    """One page of a list of objects."""

    metadata: _ListMetadata
    items: list[T] | None = None


class Kube:
    """A client for one API server. `Kube.connect` opens and closes it."""

    def __init__(self, target: Target, access: Access) -> None:
        self.target = target
        self.namespace = access.namespace
        self.server = access.server
        self.clock = ServerClock()
        self._proxy = access.proxy
        # Compressing a list doubles the server's work, and gains nothing over a short distance.
        is_local = urllib.parse.urlsplit(self.server).hostname in _NEARBY
        self._encoding = {"Accept-Encoding": "identity"} if is_local else {}
        self._signer = Signer(target, access)
        self._pool = aiohttp.TCPConnector(limit=_POOL_SIZE)
        self._session = self.session()

    @classmethod
    @contextlib.asynccontextmanager
    async def connect(cls, target: Target | None = None) -> AsyncIterator[Self]:
        target = target or Target()
        kube = cls(target, await target.load())
        try:
            yield kube
        finally:
            await kube._signer.close()
            await kube._session.close()
            await kube._pool.close()

    async def get(self, path: str, kind: type[T], params: Params | None = None) -> T:
        return msgspec.json.decode(await self.request("GET", path, params=params), type=kind)

    async def find(self, path: str, kind: type[T]) -> T | None:
        try:
            return await self.get(path, kind)
        except KubeError as error:
            if error.failure is not Failure.NOT_FOUND:
                raise
            return None

    async def pages(
        self, path: str, kind: type[T], params: Params | None = None
    ) -> AsyncIterator[Page[T]]:
        """Yields a list's pages. The server prepares each while the caller reads the last."""

        def fetch(query: Params) -> asyncio.Task[Page[T]]:
            return asyncio.create_task(self._page(path, kind, {"limit": _PAGE_SIZE} | query))

        params = params or {}
        selectors = {name: value for name, value in params.items() if name.endswith("Selector")}
        coming = fetch(params)
        try:
            while token := (page := await coming).metadata.next_page:
                coming = fetch(selectors | {"continue": token})
                await asyncio.sleep(0.001)  # This lets the request leave.
                yield page
            yield page
        finally:
            coming.cancel()

    async def list_cached(self, path: str, kind: type[T], params: Params | None = None) -> list[T]:
        """Lists from the server's cache, in one piece. That is quicker, and may be a moment old."""
        return (
            await self._page(path, kind, {**(params or {}), "resourceVersion": "0"})
        ).items or []

    async def list(self, path: str, kind: type[T], params: Params | None = None) -> list[T]:
        return [item async for page in self.pages(path, kind, params) for item in page.items or ()]

    async def post(self, path: str, body: object) -> bytes:
        return await self.request("POST", path, body)

    async def patch(self, path: str, body: object, style: str = "merge") -> bytes:
        return await self.request("PATCH", path, body, f"application/{style}-patch+json")

    async def apply(self, path: str, body: object, manager: str) -> bytes:
        params = {"fieldManager": manager, "force": "true"}
        return await self.request("PATCH", path, body, "application/apply-patch+yaml", params)

    async def request(
        self,
        method: str,
        path: str,
        body: object = None,
        content_type: str = "application/json",
        params: Params | None = None,
        timeout_s: float = TIMEOUT_S,
        accept: str = "*/*",
    ) -> bytes:
        """A `body` of bytes is sent as it is, and any other as JSON."""
        timeout = aiohttp.ClientTimeout(total=timeout_s)
        headers = {"Content-Type": content_type, "Accept": accept}
        async with self._open(method, path, body, headers, params, timeout) as response:
            return await response.read()

    async def lines(self, path: str, params: Params, *, silence_s: float) -> AsyncGenerator[bytes]:
        timeout = aiohttp.ClientTimeout(connect=TIMEOUT_S, sock_read=silence_s)
        async with self._open("GET", path, None, {}, params, timeout) as response:
            # aiohttp's own line reader has a limit, which a pod full of escapes can pass.
            rest = b""
            async for chunk in response.content.iter_any():
                *lines, rest = (rest + chunk).split(b"\n")
                for line in lines:
                    yield line

    def session(self) -> aiohttp.ClientSession:
        """Returns a session with our credentials and connections, for another library to use."""
        # With `trust_env`, aiohttp would look the proxy up in a thread on every request.
        return aiohttp.ClientSession(
            connector=self._pool,
            connector_owner=False,
            cookie_jar=aiohttp.DummyCookieJar(),
            proxy=self._proxy,
            middlewares=[self._signer],
        )

    async def _page(self, path: str, kind: type[T], query: Params) -> Page[T]:
        timeout = aiohttp.ClientTimeout(connect=TIMEOUT_S, sock_read=_LIST_TIMEOUT_S)
        async with self._open("GET", path, None, self._encoding, query, timeout) as response:
            body = bytearray()  # `response.read` would copy it all twice.
            async for chunk, _ in response.content.iter_chunks():
                body += chunk
        page: Page[T] = msgspec.json.decode(body, type=_page_of(kind))
        return page

    @contextlib.asynccontextmanager
    async def _open(
        self,
        method: str,
        path: str,
        body: object,
        headers: dict[str, str],
        params: Params | None,
        timeout: aiohttp.ClientTimeout,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        query = f"?{urllib.parse.urlencode(params)}" if params else ""
        try:
            async with self._session.request(
                method,
                self.server + path + query,
                headers=headers,
                data=body if body is None or isinstance(body, bytes) else json.dumps(body),
                timeout=timeout,
                read_bufsize=_BUFFER_BYTES,
            ) as response:
                if response.status >= 400:
                    raise await _error_of(response)
                self.clock.saw(response.headers.get("Date", ""))
                yield response
        except (aiohttp.ClientError, OSError) as error:
            raise KubeError(0, f"no answer from {self.server}: {str(error) or 'timeout'}") from None


def _page_of(kind: Any) -> type[Page[Any]]:
    return Page[kind]


async def _error_of(response: aiohttp.ClientResponse) -> KubeError:
    status = _Status(await response.text(errors="replace"))
    with contextlib.suppress(msgspec.DecodeError):  # A proxy may answer with any text.
        status = msgspec.json.decode(status.message, type=_Status)
    retry_after = response.headers.get("Retry-After", "")
    return KubeError(
        response.status,
        status.message.strip(),
        int(retry_after) if retry_after.isdecimal() else 0,
        [cause.reason for cause in status.details.causes],
    )
