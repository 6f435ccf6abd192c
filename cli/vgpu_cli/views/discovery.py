"""The kinds that a cluster serves, by every name that kubectl takes for them."""

import asyncio
import contextlib
from typing import NamedTuple

from vgpu_api.client.failures import KubeError
from vgpu_api.client.kube import Kube
from vgpu_api.k8s.objects import Body
from vgpu_cli.views import reader


class Resource(NamedTuple):
    """A kind whose objects are in namespaces."""

    group: str
    version: str
    kind: str
    plural: str
    short_names: list[str]

    def is_called(self, given: str) -> bool:
        """Takes deploy, Deployment, deployments.apps and deployments.v1.apps."""
        name, _, group = given.lower().partition(".")
        is_own = name in (self.plural, self.kind.lower(), *self.short_names)
        return is_own and group in ("", self.group, f"{self.version}.{self.group}")

    def path(self, namespace: str, *name: str) -> str:
        return reader.path_of(_root(self.group, self.version), namespace, self.plural, *name)


async def resources(kube: Kube) -> list[Resource]:
    """They are in the API server's order, in which the first of two with one name wins."""
    groups = (await kube.get("/apis", Body))["groups"]
    versions = [("", "v1"), *((g["name"], g["preferredVersion"]["version"]) for g in groups)]
    served = await asyncio.gather(*(_served(kube, *each) for each in versions))
    return [resource for some in served for resource in some]


async def _served(kube: Kube, group: str, version: str) -> list[Resource]:
    with contextlib.suppress(KubeError):  # An extension's server may be down.
        return [
            Resource(group, version, each["kind"], each["name"], each.get("shortNames") or [])
            for each in (await kube.get(_root(group, version), Body)).get("resources") or ()
            if each["namespaced"] and "/" not in each["name"]
        ]
    return []


def _root(group: str, version: str) -> str:
    return f"/apis/{group}/{version}" if group else f"/api/{version}"
