"""Lists quickly, however large the cluster is.

A plain listing may go to etcd, which reads every object to find the few that a selector matches.
With 120,000 pods that takes most of a minute, where the API server's cache takes a blink.
"""

from collections.abc import AsyncIterator
from typing import TypeVar

from vgpu_api.client import paths
from vgpu_api.client.failures import KubeError
from vgpu_api.client.kube import Kube, Page, Params
from vgpu_api.k8s.objects import Object

T = TypeVar("T")

ANY_VERSION = "1"  # With "0", the server would send everything in one page.
NEWEST = ""

_QUICK_FROM_ETCD = 1000
_EXPIRED = 410
_TOO_NEW = "Too large resource version"


async def version_if_large(kube: Kube) -> str:
    """Returns the cluster's version of this moment, or `NEWEST` where it has few pods."""
    first = (await kube.get(paths.PODS, Page[Object], {"limit": 1})).metadata
    return first.resource_version if first.remaining_item_count >= _QUICK_FROM_ETCD else NEWEST


async def pages(
    kube: Kube, path: str, kind: type[T], params: Params, not_older_than: str
) -> AsyncIterator[Page[T]]:
    """Yields a listing from the cache, unless that is older than the given version."""
    if not_older_than == NEWEST and path == paths.PODS:
        not_older_than = await version_if_large(kube)
    query = params
    if not_older_than != NEWEST:
        query = params | {"resourceVersion": not_older_than, "resourceVersionMatch": "NotOlderThan"}
    rest = kube.pages(path, kind, query)
    try:
        first_two = [await anext(rest), await anext(rest, None)]
    except KubeError as error:
        # With an old etcd, a cache learns of newer versions only when its own objects change. So
        # it may lack the version that we name, or be at one that is too old to be paged.
        if query is params or not (error.status == _EXPIRED or _TOO_NEW in str(error)):
            raise
        query = query | {"limit": 0} if error.status == _EXPIRED else params
        first_two, rest = [], kube.pages(path, kind, query)
    while first_two:
        if page := first_two.pop(0):
            yield page
    async for page in rest:
        yield page
