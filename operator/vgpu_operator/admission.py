"""The Kopf handlers of the mutating webhook."""

import asyncio
import copy
from collections.abc import AsyncIterator
from typing import Any

import kopf
import msgspec
from aiohttp import web

from vgpu_api import pods, probes
from vgpu_api.errors import InvalidError
from vgpu_operator.cluster import metrics
from vgpu_operator.cluster.intake import Intake
from vgpu_operator.cluster.webhook_trust import WebhookTrust
from vgpu_operator.core.sharing import access
from vgpu_operator.parsing import admission, declarations, visibility

_LARGEST_REVIEW = 8 * 2**20  # An old and a new pod, each as large as the API server takes.


class Webhook:
    """Kopf's own server closes its port to load a new certificate, and calls fail meanwhile."""

    def __init__(self, trust: WebhookTrust, intake: Intake) -> None:
        self.trust = trust
        self._intake = intake
        self._listening = False

    @property
    def problem(self) -> str | None:
        return self.trust.problem if self._listening else "the webhook is not listening yet"

    def register(self, registry: kopf.OperatorRegistry, settings: kopf.OperatorSettings) -> None:
        settings.admission.server = self._serve
        kopf.on.mutate("", "v1", "pods", subresource="*", registry=registry, param=self)(_mutate)

    def admit(self, body: admission.Body) -> list[str]:
        schedulers, tenancy = self._intake.schedulers, self._intake.planner.books.tenancy
        warnings = admission.admit(
            body, runtime_class=self.trust.options.runtime_class, schedulers=schedulers
        )
        pod = msgspec.convert(body, pods.Pod)
        if pod.spec.scheduler_name in schedulers:
            queue = tenancy.queue_of(declarations.tenure_of(pod), pod.metadata.namespace)
            if refusal := access.refusal_of(tenancy.tree, queue, pod.metadata.namespace):
                raise InvalidError(refusal)
        return warnings

    async def _serve(self, fn: kopf.WebhookFn) -> AsyncIterator[kopf.WebhookClientConfig]:
        async def review(request: web.Request) -> web.Response:
            return web.json_response(await fn(await request.json()))

        app = web.Application(client_max_size=_LARGEST_REVIEW)
        app.router.add_post("/pods", review)
        async with probes.listening(app, self.trust.options.endpoint, self.trust.context):
            self._listening = True
            try:
                yield {}
                await asyncio.Event().wait()
            finally:
                self._listening = False


async def _mutate(**given: Any) -> None:
    pod: Any = copy.deepcopy(dict(given["body"]))
    try:
        if given["old"] is None:
            given["warnings"].extend(given["param"].admit(pod))
        else:
            _confine_debug_containers(pod, given["old"])
    except (InvalidError, msgspec.ValidationError) as error:
        metrics.ADMISSIONS.labels("refused").inc()
        raise kopf.AdmissionError(str(error), code=422) from None
    metrics.ADMISSIONS.labels("admitted").inc()
    given["patch"].fns.append(lambda draft: draft.update(pod))


def _confine_debug_containers(pod: admission.Body, old: Any) -> None:
    """Those that the pod already had cannot change."""
    known = {container["name"] for container in old["spec"].get("ephemeralContainers", ())}
    for container in pod["spec"].get("ephemeralContainers", ()):
        if container["name"] not in known:
            visibility.confine(container, None)
