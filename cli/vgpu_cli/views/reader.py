"""A client that makes do with the rights of someone who has them in one namespace."""

import asyncio
import functools
import urllib.parse
from collections.abc import AsyncIterator, Awaitable
from typing import TypeVar

import msgspec

from vgpu_api.client import paths
from vgpu_api.client.failures import KubeError
from vgpu_api.client.kube import Kube, Page, Params

T = TypeVar("T")

_FORBIDDEN = 403
_OUT_OF_REACH = (_FORBIDDEN, 404)
_ITEMS_AT_ONCE = 200
_LISTS_AT_ONCE = 6  # Most are empty, and take less than the handshake of another connection.


class Reader(Kube):
    """Once it is confined, its lists of the whole cluster have only what a tenant may read."""

    confined_to = ""
    unread: frozenset[str] = frozenset()
    """The lists that came out empty because they may not be read."""

    async def sees_the_cluster(self) -> bool:
        """Any other failure is left to the reading that follows, which knows its cure."""
        listed = paths.PODS, paths.NODES, paths.VGPUNODES
        calls = (self.request("GET", path, params={"limit": 1}) for path in listed)
        answers = await asyncio.gather(*calls, return_exceptions=True)
        return not any(isinstance(a, KubeError) and a.status == _FORBIDDEN for a in answers)

    async def pages(
        self, path: str, kind: type[T], params: Params | None = None
    ) -> AsyncIterator[Page[T]]:
        """Gets the list in one piece from the server's cache, since more pages may go to etcd."""
        query = {key: value for key, value in (params or {}).items() if key.endswith("Selector")}
        async with self._turns:
            whole = await self._whole_list(path, kind, query | {"resourceVersion": "0"})
        items = whole.items or []
        for start in range(0, len(items) or 1, _ITEMS_AT_ONCE):
            yield Page(whole.metadata, items[start : start + _ITEMS_AT_ONCE])
            await asyncio.sleep(0)  # Or else the other requests would time out meanwhile.

    async def _whole_list(self, path: str, kind: type[T], query: Params) -> Page[T]:
        if not self.confined_to or "/namespaces/" in path:
            return await self._page(path, kind, query)
        group, _, plural = path.rpartition("/")
        # A kind is either in the namespace or in none, and only the API server knows which.
        for each in path_of(group, self.confined_to, plural), path:
            if page := await if_allowed(self._page(each, kind, query)):
                return page
        self.unread |= {path}
        return msgspec.convert({"metadata": {}}, Page)

    @functools.cached_property
    def _turns(self) -> asyncio.Semaphore:
        return asyncio.Semaphore(_LISTS_AT_ONCE)


def path_of(group: str, namespace: str, *rest: str) -> str:
    """`group` is a path such as /apis/apps/v1. The other parts may be as a person typed them."""
    parts = (urllib.parse.quote(part, safe="") for part in (namespace, *rest))
    return "/".join([group, "namespaces", *parts])


async def if_allowed(reading: Awaitable[T]) -> T | None:
    try:
        return await reading
    except KubeError as error:
        if error.status not in _OUT_OF_REACH:
            raise
        return None
