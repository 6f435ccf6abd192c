"""A client that makes do with the rights of someone who has them in one namespace."""

import asyncio
import urllib.parse
from collections.abc import AsyncIterator, Awaitable
from typing import TypeVar

from vgpu_api.client import paths
from vgpu_api.client.failures import KubeError
from vgpu_api.client.kube import Kube, Page, Params

T = TypeVar("T")

_FORBIDDEN = 403
_OUT_OF_REACH = (_FORBIDDEN, 404)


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
        group, _, plural = path.rpartition("/")
        is_confined = self.confined_to and "/namespaces/" not in path
        # A kind is either in the namespace or in none, and only the API server knows which.
        for each in [path_of(group, self.confined_to, plural), path] if is_confined else [path]:
            try:
                async for page in super().pages(each, kind, params):
                    yield page
                return
            except KubeError as error:
                if not is_confined or error.status not in _OUT_OF_REACH:
                    raise
        self.unread |= {path}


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
