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
_CACHE_IS_BEHIND = 504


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
    if not_older_than != NEWEST:
        cached = {"resourceVersion": not_older_than, "resourceVersionMatch": "NotOlderThan"}
        try:
            async for page in kube.pages(path, kind, params | cached):
                yield page
            return
        except KubeError as error:
            # With an old etcd, a cache learns of newer versions only when its own objects change.
            if error.status != _CACHE_IS_BEHIND or "Too large resource version" not in str(error):
                raise
    async for page in kube.pages(path, kind, params):
        yield page
