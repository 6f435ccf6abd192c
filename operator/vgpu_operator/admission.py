"""The Kopf handlers of the mutating webhook."""

import asyncio
import copy
from collections.abc import AsyncIterator, Callable
from typing import Any, NamedTuple

import kopf
import msgspec
from aiohttp import web

from vgpu_api import pods, probes, text
from vgpu_api.errors import InvalidError
from vgpu_api.objects import Body
from vgpu_operator.cluster import metrics
from vgpu_operator.cluster.intake import Intake
from vgpu_operator.cluster.webhook_trust import WebhookTrust
from vgpu_operator.core.sharing import access
from vgpu_operator.parsing import admission, declarations, visibility
from vgpu_operator.parsing.dialects import translation

_LARGEST_REVIEW = 8 * 2**20  # An old and a new pod, each as large as the API server takes.


class _Step(NamedTuple):
    """Each changes what it is given in place, and returns warnings."""

    new_pod: Callable[[Body], list[str]]
    new_debug_container: Callable[[Body], list[str]] = lambda container: []


class Webhook:
    """Kopf's own server closes its port to load a new certificate, and calls fail meanwhile."""

    def __init__(self, trust: WebhookTrust, intake: Intake) -> None:
        self.trust = trust
        self._intake = intake
        self._listening = False
        self._steps = {
            "adopt": _Step(self._adopt),
            "pods": _Step(self._admit, lambda container: visibility.confine(container, None)),
            "no-gpu": _Step(admission.hide_gpus, admission.hide_unless_privileged),
        }

    @property
    def problem(self) -> str | None:
        return self.trust.problem if self._listening else "the webhook is not listening yet"

    def register(self, registry: kopf.OperatorRegistry, settings: kopf.OperatorSettings) -> None:
        settings.admission.server = self._serve
        for path, step in self._steps.items():
            handle = kopf.on.mutate(
                "", "v1", "pods", id=path, subresource="*", registry=registry, param=step
            )
            handle(_mutate)

    def _adopt(self, body: Body) -> list[str]:
        """The API server calls this first, and only where adoption is switched on."""
        return translation.translate(body, self._intake.dialects, self._intake.schedulers)

    def _admit(self, body: Body) -> list[str]:
        schedulers, tenancy = self._intake.schedulers, self._intake.planner.books.tenancy
        options = self.trust.options
        warnings = admission.admit(
            body,
            runtime_class=options.runtime_class,
            tolerated=options.tolerated,
            gpu_operator=options.gpu_operator,
            schedulers=schedulers,
        )
        pod = msgspec.convert(body, pods.Pod)
        if pod.spec.scheduler_name in schedulers:
            queue = tenancy.queue_of(declarations.tenure_of(pod), pod.metadata.namespace)
            if refusal := access.refusal_of(tenancy.tree, queue, pod.metadata.namespace):
                raise InvalidError(refusal)
        metrics.ADMISSIONS.labels("admitted").inc()
        return warnings

    async def _serve(self, fn: kopf.WebhookFn) -> AsyncIterator[kopf.WebhookClientConfig]:
        async def review(request: web.Request) -> web.Response:
            step: Any = request.match_info["step"]
            return web.json_response(await fn(await request.json(), webhook=step))

        app = web.Application(client_max_size=_LARGEST_REVIEW)
        app.router.add_post(f"/{{step:{'|'.join(self._steps)}}}", review)
        async with probes.listening(app, self.trust.options.endpoint, self.trust.context):
            self._listening = True
            try:
                yield {}
                await asyncio.Event().wait()
            finally:
                self._listening = False


async def _mutate(**given: Any) -> None:
    pod: Any = copy.deepcopy(dict(given["body"]))
    step: _Step = given["param"]
    try:
        if given["old"] is None:
            warnings = step.new_pod(pod)
        else:
            added = _new_debug_containers(pod, given["old"])
            warnings = [warning for each in added for warning in step.new_debug_container(each)]
    except (InvalidError, msgspec.ValidationError) as error:
        metrics.ADMISSIONS.labels("refused").inc()
        raise kopf.AdmissionError(str(error), code=422) from None
    given["warnings"].extend(map(text.printable, warnings))
    given["patch"].fns.append(lambda draft: draft.update(pod))


def _new_debug_containers(pod: Body, old: Any) -> list[Body]:
    """Those that the pod already had cannot change."""
    known = {container["name"] for container in old["spec"].get("ephemeralContainers", ())}
    return [
        each for each in pod["spec"].get("ephemeralContainers", ()) if each["name"] not in known
    ]
