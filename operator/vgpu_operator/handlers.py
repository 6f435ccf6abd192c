"""The Kopf handlers that watch pending pods and VGPUNodes.

Only `on.event` is used: Kopf's other handlers write annotations and finalizers on what they watch.
"""

import itertools
from typing import Any

import kopf

from vgpu_api import names
from vgpu_api.kube import TIMEOUT_S, Kube
from vgpu_operator.cluster.intake import Intake


class _NoDiffBase(kopf.DiffBaseStorage):
    """Spares Kopf a deep copy of each object, for a diff that `on.event` never uses."""

    def build(self, **_: Any) -> Any:
        return None

    def fetch(self, **_: Any) -> None:
        return None

    def store(self, **_: Any) -> None:
        return None


def settings(pending_pods: str) -> kopf.OperatorSettings:
    tuned = kopf.OperatorSettings()
    tuned.watching.field_selectors["v1", "pods"] = pending_pods
    tuned.watching.chunk_size = 500
    tuned.persistence.diffbase_storage = _NoDiffBase()
    tuned.queueing.idle_timeout = 0.05
    tuned.queueing.exit_timeout = 0.1
    tuned.posting.enabled = False
    tuned.scanning.disabled = True
    tuned.networking.error_backoffs = itertools.repeat(1)  # Outlasts any outage.
    tuned.networking.connect_timeout = TIMEOUT_S
    tuned.networking.request_timeout = 4 * TIMEOUT_S
    tuned.process.ultimate_exiting_timeout = None
    return tuned


def register(registry: kopf.OperatorRegistry, kube: Kube, intake: Intake) -> None:
    @kopf.on.login(registry=registry)
    async def log_in(**_: Any) -> kopf.AiohttpSession:
        return kopf.AiohttpSession(server=kube.server, aiohttp_session=kube.session())

    @kopf.on.event("", "v1", "pods", registry=registry)
    async def pending_pod(*, event: Any, **_: Any) -> None:
        if event["type"] == "DELETED":
            intake.pending_pod_gone(event["object"]["metadata"]["uid"])
        else:
            intake.pending_pod_body(event["object"])

    @kopf.on.event(names.GROUP, names.VERSION, "vgpunodes", registry=registry)
    async def vgpunode(*, event: Any, **_: Any) -> None:
        metadata = event["object"]["metadata"]
        if event["type"] == "DELETED":
            intake.vgpunode_gone(metadata["name"], metadata["uid"])
        else:
            intake.vgpunode_body(event["object"])
