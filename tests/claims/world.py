"""A leader on virtual time, whose stand-in API server also has ResourceClaims."""

import asyncio
import collections
import copy
import itertools
import json

import msgspec

from tests.support import builders, dra
from tests.support.fake_api import Write
from tests.support.planning import Plan
from vgpu_api import claims
from vgpu_api.client.failures import KubeError
from vgpu_api.k8s.resource_claims import FINALIZER, DeviceClass, ResourceClaim, ResourceSlice
from vgpu_operator.actions.claim_release import ClaimReleaser
from vgpu_operator.writing.writer import Writer

GPU_MIB = 1000

_worlds = []


def stop_all():
    while _worlds:
        for task in asyncio.all_tasks(loop := _worlds[-1]._loop):
            task.cancel()
        loop.run_ready()
        _worlds.pop()


async def _permit():
    pass


class World(Plan):
    """The test plays the controller manager, with `own` and `collect`."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        _worlds.append(self)
        self.claims, self.published = {}, {}
        self.lags = False
        """While it is set, the watch of claims reports nothing until `catch_up`."""
        self._unreported = collections.deque()
        self._versions = itertools.count(1)
        self._patch_pod, self.api.patch, self.api.get = self.api.patch, self._patch, self._get
        self.start(ClaimReleaser(Writer(self.api, _permit), self.handlers).run())
        self.publish(dra.device_class())

    def node(self, name, gpus=1, *nics, roots=None, takes_claims=True, **node):
        cards = builders.gpus(name, *[GPU_MIB] * gpus)
        for card, root in zip(cards, roots or (), strict=False):
            card["pcieRoot"] = root
        if nics:
            self.publish(dra.resource_slice(name, *nics))
        return self.add_node(name, cards=cards, status={"claims": takes_claims}, **node)

    def publish(self, manifest):
        self.published[manifest["kind"], manifest["metadata"]["name"]] = manifest
        if manifest["kind"] == "DeviceClass":
            self.handlers.claims.class_seen(msgspec.convert(manifest, DeviceClass))
        else:
            self.handlers.claims.offers.slice_seen(msgspec.convert(manifest, ResourceSlice))

    def claim(self, name, spec, **status):
        manifest = dra.claim(name, spec) | {"status": status}
        manifest["metadata"] |= {"uid": f"uid-{name}", "finalizers": [FINALIZER] * bool(status)}
        self.store(manifest)

    def own(self, pod, spec, name="own"):
        """Gives the pod a claim, as if from a template."""
        owner = pod["metadata"].get("uid") or pod["metadata"]["name"]
        manifest = dra.claim(made := f"{owner}-{name}", spec)
        manifest["metadata"] |= {
            "uid": made,
            "ownerReferences": [{"uid": owner, "controller": True}],
        }
        self.store(manifest)
        statuses = pod.setdefault("status", {}).setdefault("resourceClaimStatuses", [])
        statuses.append({"name": name, "resourceClaimName": made})
        return dra.naming(pod, name, source="resourceClaimTemplateName")

    def store(self, manifest):
        manifest["metadata"]["resourceVersion"] = str(next(self._versions))
        self.claims[manifest["metadata"]["name"]] = manifest
        self._unreported.append(msgspec.convert(manifest, ResourceClaim))
        if not self.lags:
            self.catch_up()

    def catch_up(self):
        while self._unreported:
            self.handlers.claims.claim_seen(self._unreported.popleft())

    def collect(self):
        """Takes the pods that have gone out of each claim, and frees it after the last."""
        for manifest in list(self.claims.values()):
            consumers = manifest.get("status", {}).get("reservedFor", [])
            if (
                left := [each for each in consumers if each["name"] in self.manifests]
            ) != consumers:
                status = manifest["status"] | {"reservedFor": left} if left else {}
                self.store(manifest | {"status": status})

    def settle(self):
        """Victims go, and their claims are freed."""
        placed = self.run()
        while True:
            for name in self.terminating:
                self.remove(name)
            self.collect()
            placed |= self.run()
            if not self.terminating:
                return placed

    def wait(self, seconds):
        for _ in range(seconds):
            self.now += 1
            self.run()

    def node_of(self, pod):
        return self.manifests[pod]["spec"].get("nodeName")

    def why(self, pod):
        return self.diagnoses[pod].text

    def devices_of(self, claim):
        return dra.devices_in(self.claims[claim])

    def consumers_of(self, claim):
        return [
            each["name"] for each in self.claims[claim].get("status", {}).get("reservedFor", ())
        ]

    def record_of(self, claim):
        return claims.assignment_of(msgspec.convert(self.claims[claim], ResourceClaim))

    def booked_mib(self, node="n"):
        return sum(load.memory_mib for load in self.view.node(node).settled.loads.values())

    def _hand_over(self, successor):
        for manifest in self.published.values():
            successor.publish(manifest)
        for manifest in self.claims.values():
            successor.store(copy.deepcopy(manifest))

    async def _get(self, path, kind):
        return msgspec.convert(self.claims[path.rpartition("/")[2]], kind)

    async def _patch(self, path, body, style="merge"):
        if "/resourceclaims/" not in path:
            return await self._patch_pod(path, body, style)
        name, body = path.removesuffix("/status").rpartition("/")[2], json.loads(json.dumps(body))
        await self.api.let_through(write := Write("claim", name))
        manifest = copy.deepcopy(self.claims[name])
        if body["metadata"]["resourceVersion"] != manifest["metadata"]["resourceVersion"]:
            raise KubeError(409, "the object has been modified")
        self.api.writes.append(write)
        manifest["metadata"] |= body["metadata"]
        status = manifest.get("status", {}) | body.get("status", {})
        manifest["status"] = {key: value for key, value in status.items() if value}
        self.store(manifest)
        return json.dumps(manifest).encode()
