"""Answers an AdmissionReview with a patch, or with a refusal."""

import logging
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jsonpatch
import msgspec

from vgpu_api import text
from vgpu_api.errors import InvalidError
from vgpu_api.k8s import pods
from vgpu_api.k8s.objects import Body, Model
from vgpu_operator import metrics
from vgpu_operator.core.model.pods import Membership
from vgpu_operator.parsing import container_env, declarations
from vgpu_operator.parsing.claim_specs import Claimed
from vgpu_operator.parsing.dialects import translation
from vgpu_operator.parsing.dialects.options import DialectOptions
from vgpu_operator.webhook import defaulting, reapplying
from vgpu_operator.webhook.quota_order import ForbiddenError
from vgpu_operator.webhook.trust import WebhookOptions

log = logging.getLogger(__name__)

QueueRefusal = Callable[[Membership, str], str]
"""Says why a pod of this namespace may not use its queue, or nothing. Any thread may call it."""


class _Request(Model, frozen=True):
    """What the API server asks about. There is an old object only in an update."""

    uid: str
    object: msgspec.Raw
    old_object: Body | None = None


class _Review(Model, frozen=True):
    """An AdmissionReview as it arrives."""

    request: _Request


class Step(NamedTuple):
    """What one of the webhook's paths does. Each function edits in place, and returns warnings."""

    new_pod: Callable[[Body], list[str]] = lambda pod: []
    new_debug_container: Callable[[Body], list[str]] = lambda container: []
    update: Callable[[Body, Body], None] = lambda pod, old: None
    is_pod: bool = True  # Otherwise `new_pod` gets every version of another kind of object.


class Reviewer:
    """Applies the webhook's steps to pods. It changes no state, so any thread may call it."""

    def __init__(
        self,
        options: WebhookOptions,
        dialects: DialectOptions,
        schedulers: frozenset[str],
        queue_refusal: QueueRefusal,
        check_quota_order: Callable[[Body], None],
    ) -> None:
        self._options = options
        self._dialects = dialects
        self._schedulers = schedulers
        self._queue_refusal = queue_refusal
        self._check_quota_order = check_quota_order
        self.steps = {
            "adopt": Step(self._adopt),
            "pods": Step(self.admit, lambda container: container_env.confine(container, None)),
            "no-gpu": Step(self._hide_or_admit, defaulting.hide_unless_privileged),
            "adopted-no-gpu": Step(
                lambda body: self._translate(body) + self._hide_or_admit(body),
                defaulting.hide_unless_privileged,
            ),
            "reapply": Step(update=partial(reapplying.restore, tolerated=options.tolerated)),
        }

    def answer(self, step: str, review: bytes) -> bytes:
        """Raises ValueError where `review` is no AdmissionReview."""
        return answer(self.steps[step], review)

    def _adopt(self, body: Body) -> list[str]:
        """The API server calls this first, and only where adoption is switched on."""
        warnings = self._translate(body)
        # It may have had no GPUs in the first round, and then `pods` is not called in the second.
        was_hidden = any(map(container_env.is_hidden, defaulting.containers_of(body["spec"])))
        if was_hidden and defaulting.names_our_resources(body):
            warnings += self.admit(body)
        self._check_quota_order(body)  # A pod without GPUs does not come to the next step.
        return warnings

    def _translate(self, body: Body) -> list[str]:
        return translation.translate(body, self._dialects, self._schedulers)

    def _hide_or_admit(self, body: Body) -> list[str]:
        """A webhook after ours can give such a pod a container with GPUs.

        The API server then calls again only those that it called before, so this one does it all.
        """
        has_gpus_now = defaulting.names_our_resources(body)
        return self.admit(body) if has_gpus_now else defaulting.hide_gpus(body)

    def admit(self, body: Body, claimed: Claimed | None = None) -> list[str]:
        warnings = defaulting.admit(
            body,
            runtime_class=self._options.runtime_class,
            tolerated=self._options.tolerated,
            gpu_operator=self._options.gpu_operator,
            schedulers=self._schedulers,
            claimed=claimed,
        )
        pod = msgspec.convert(body, pods.Pod)
        if pod.spec.scheduler_name in self._schedulers:
            membership = declarations.membership_of(pod)
            if why := self._queue_refusal(membership, pod.metadata.namespace):
                raise InvalidError(why)
        self._check_quota_order(body)
        metrics.ADMISSIONS.labels("admitted").inc()
        return warnings


def answer(step: Step, review: bytes) -> bytes:
    request = msgspec.json.decode(review, type=_Review).request
    try:
        response = _allowance(step, request)
    except (InvalidError, msgspec.ValidationError) as error:
        metrics.ADMISSIONS.labels("refused").inc()
        response = refusal(422, str(error))
    except ForbiddenError as error:
        metrics.ADMISSIONS.labels("refused").inc()
        response = refusal(403, str(error))
    except Exception as error:
        # An HTTP error would let the pod in unchanged, where the failurePolicy is Ignore.
        log.exception("the webhook failed on a pod")
        response = refusal(500, f"the webhook failed on this pod: {error!r}")
    return encoded(request.uid, response)


def _allowance(step: Step, request: _Request) -> Body:
    pod, sent = (msgspec.json.decode(request.object, type=Body) for _ in range(2))
    if not step.is_pod:
        warnings = step.new_pod(pod)
    elif request.old_object is None:
        warnings = step.new_pod(pod)
        reapplying.disown(pod, sent)
    else:
        step.update(pod, request.old_object)
        added = _new_debug_containers(pod, request.old_object)
        warnings = [warning for each in added for warning in step.new_debug_container(each)]
    response: Body = {"allowed": True, "warnings": [text.printable(each) for each in warnings]}
    if patch := jsonpatch.make_patch(sent, pod).patch:
        # msgspec writes bytes as base64, as the API server expects.
        response |= {"patchType": "JSONPatch", "patch": msgspec.json.encode(patch)}
    return response


def encoded(uid: str, response: Body) -> bytes:
    kind = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"}
    return msgspec.json.encode(kind | {"response": response | {"uid": uid}})


def refusal(code: int, message: str) -> Body:
    return {"allowed": False, "status": {"code": code, "message": message}}


def _new_debug_containers(pod: Body, old: Body) -> list[Body]:
    """Returns the ephemeral containers that an update adds. The others cannot change."""
    known = {container["name"] for container in old["spec"].get("ephemeralContainers", ())}
    return [
        each for each in pod["spec"].get("ephemeralContainers", ()) if each["name"] not in known
    ]
