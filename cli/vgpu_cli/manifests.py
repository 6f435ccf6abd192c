"""Admits a pod from a manifest as the webhook would."""

from collections.abc import Collection

import msgspec

from vgpu_api.errors import InvalidError
from vgpu_api.k8s import pods
from vgpu_api.k8s.objects import Body
from vgpu_cli.check.claims import ClaimSpecs
from vgpu_operator.parsing.dialects import translation
from vgpu_operator.parsing.dialects.options import DialectOptions
from vgpu_operator.webhook import defaulting

_NO_CLAIMS = ClaimSpecs((), "")


def admit(
    body: Body,
    dialects: DialectOptions,
    schedulers: Collection[str],
    claims: ClaimSpecs = _NO_CLAIMS,
) -> list[str]:
    """Runs the webhook's steps on the pod, in place.

    Returns the warnings, or raises InvalidError.
    """
    try:
        msgspec.convert(body, pods.Pod)
        warnings = translation.translate(body, dialects, schedulers)
        pod = msgspec.convert(body, pods.Pod)
        warnings += defaulting.admit(body, schedulers=schedulers, claimed=claims.claimed_by(pod))
        warnings += claims.warnings(pod)
        return list(dict.fromkeys(warnings))  # The API server shows each only once, too.
    except msgspec.ValidationError as error:
        raise invalid(error) from None


def invalid(error: msgspec.ValidationError) -> InvalidError:
    cure = "; put the value in quotes" if "Expected `str`" in str(error) else ""
    return InvalidError(f"it is not a valid pod: {error}{cure}")
