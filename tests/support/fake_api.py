"""The pods of an API server, in memory, with the few writes that the operator makes to them."""

import asyncio
import datetime
import itertools
from typing import NamedTuple

import jsonpatch
import msgspec

from vgpu_api.client.failures import KubeError
from vgpu_api.k8s import pods


class Write(NamedTuple):
    kind: str  # One of bind, dry-run, evict, record, record-move, mark, unmark and event.
    pod: str


def as_pod(manifest):
    """Its name serves as its UID."""
    metadata = {"uid": manifest["metadata"]["name"], **manifest["metadata"]}
    return msgspec.convert(manifest | {"metadata": metadata}, pods.Pod)


class FakeApi:
    """Stands in for `Kube`. It reports each change to `on_change` before it answers."""

    HANG = object()

    def __init__(self, on_change):
        self.manifests = {}
        self.owners = {}
        """By the end of its path, as in jobs/NAME: a manifest, or a KubeError to raise."""
        self.moves = {}
        """By node, the `status.usage.moves` of its VGPUNode."""
        self.writes = []
        self.interfere = lambda write: None
        """It may return a KubeError to raise, or HANG for a write that never gets through."""
        self.on_bind = lambda manifest: None
        self.clock = itertools.count()
        self._on_change = on_change
        self._versions = itertools.count(1)

    def timestamp(self):
        return datetime.datetime.fromtimestamp(next(self.clock), datetime.UTC).isoformat()

    def store(self, manifest):
        metadata = manifest["metadata"]
        metadata.setdefault("creationTimestamp", self.timestamp())
        metadata.setdefault("uid", metadata["name"])
        metadata["resourceVersion"] = str(next(self._versions))
        self.manifests[metadata["name"]] = manifest
        self._on_change(as_pod(manifest))

    def terminate(self, name):
        self.manifests[name]["metadata"].setdefault("deletionTimestamp", self.timestamp())
        self.store(self.manifests[name])

    async def find(self, path, kind):
        if "/pods/" not in path:
            if isinstance(owner := self.owners.get("/".join(path.split("/")[-2:])), KubeError):
                raise owner
            return owner
        manifest = self.manifests.get(_name_in(path))
        return manifest and msgspec.convert(manifest, kind)

    async def post(self, path, body):
        if path.endswith("/events"):
            await self._admit("event", f"/pods/{body['involvedObject']['name']}", {})
            return b""
        if path.endswith("/eviction"):
            dry_run = body["deleteOptions"]["dryRun"]
            await self._admit("dry-run" if dry_run else "evict", path, {})
            if not dry_run:
                self.terminate(_name_in(path))
            return b""
        manifest = await self._admit("bind", path, body["metadata"])
        manifest["metadata"]["annotations"] |= body["metadata"]["annotations"]
        manifest["spec"]["nodeName"] = body["target"]["name"]
        manifest["status"] = _claims_in(manifest) | {"startTime": self.timestamp()}
        self.on_bind(manifest)
        self.store(manifest)
        return b""

    async def patch(self, path, body, style="merge"):
        if "/vgpunodes/" in path:
            await self.let_through(write := Write("record-move", path.split("/")[-2]))
            self.writes.append(write)
            self.moves.setdefault(write.pod, {}).update(body["status"]["usage"]["moves"])
            return b""
        if style == "json":
            manifest = await self._admit("unmark", path, {})
            try:
                jsonpatch.apply_patch(manifest, body, in_place=True)
            except jsonpatch.JsonPatchTestFailed as error:
                raise KubeError(422, str(error)) from None
        else:
            manifest = await self._admit(
                "record" if "status" in body else "mark", path, body["metadata"]
            )
            manifest["metadata"]["annotations"] |= body["metadata"]["annotations"]
            manifest.setdefault("status", {}).update(body.get("status", {}))
        self.store(manifest)
        return b""

    async def let_through(self, write):
        if (interference := self.interfere(write)) is self.HANG:
            await asyncio.Event().wait()
        if interference:
            raise interference

    async def _admit(self, kind, path, preconditions):
        await self.let_through(write := Write(kind, _name_in(path)))
        if (manifest := self.manifests.get(write.pod)) is None:
            raise KubeError(404, "not found")
        version = manifest["metadata"]["resourceVersion"]
        if preconditions.get("resourceVersion", version) != version:
            raise KubeError(409, "the object has been modified")
        self.writes.append(write)
        return manifest


def _name_in(path):
    return path.split("/pods/")[1].split("/")[0]


def _claims_in(manifest):
    made = manifest.get("status", {}).get("resourceClaimStatuses")
    return {"resourceClaimStatuses": made} if made else {}
