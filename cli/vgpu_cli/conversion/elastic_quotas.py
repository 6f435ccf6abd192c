"""The ElasticQuota of Koordinator, and of scheduler-plugins, from which that one comes."""

from typing import TypeVar

import msgspec

from vgpu_api import names
from vgpu_api.errors import InvalidError
from vgpu_api.k8s.objects import Model, Quantities
from vgpu_api.k8s.policies import ForeignObject
from vgpu_cli.conversion.reading import Conversion
from vgpu_operator.core.model.queue_tree import DEFAULT
from vgpu_operator.parsing.dialects.options import DialectOptions

T = TypeVar("T")

_PREFIX = "quota.scheduling.koordinator.sh/"
_ROOT, _SYSTEM = "koordinator-root-quota", "koordinator-system-quota"
_DEFAULT = "koordinator-default-quota"
_READ = ("parent", "is-parent", "shared-weight", "namespaces")
# Koordinator reports the quota's use in these annotations.
_STATUS = (
    "allocated",
    "child-request",
    "guaranteed",
    "non-preemptible-request",
    "non-preemptible-used",
    "request",
    "runtime",
)


class _Spec(Model, frozen=True):
    """An ElasticQuota's `spec`."""

    min: Quantities = {}
    max: Quantities = {}


def convert_koordinators(source: ForeignObject, options: DialectOptions) -> Conversion:
    name, labels = source.metadata.name, source.metadata.labels
    if name in (_ROOT, _SYSTEM):
        return Conversion("", notes=["it is not converted: it is Koordinator's own"])
    queue = _with_amounts(source, options)
    if name == _DEFAULT:
        queue.name = DEFAULT
    if (parent := labels.get(f"{_PREFIX}parent", _ROOT)) != _ROOT:
        queue.parent = parent
    # The weight is in the units of `max`, and is `max` unless it is given.
    weights = _json(source, "shared-weight", Quantities, "{}")
    weight = Conversion(name).gpus_in("shared-weight", weights, options, is_limit=True)
    queue.weight = (weight or queue.limit or 1000) / 1000
    # These namespaces' pods get the quota unasked. Any other pod may still name it.
    own = [name] if name == source.metadata.namespace else []
    _leave_to_labels(queue, [*own, *_json(source, "namespaces", list[str], "[]")])
    known = {_PREFIX + key for key in (*_READ, *_STATUS)}
    if labels.get(lends := f"{_PREFIX}allow-lent-resource") != "false":
        known.add(lends)
    queue.skip_keys(sorted((labels | source.metadata.annotations).keys() - known), _PREFIX)
    return queue


def convert_scheduler_plugins(source: ForeignObject, options: DialectOptions) -> Conversion:
    """An ElasticQuota of scheduler-plugins is for exactly the pods of its namespace."""
    queue = _with_amounts(source, options)
    queue.namespaces = (source.metadata.namespace or "default",)
    _leave_to_labels(queue, list(queue.namespaces))
    return queue


def _with_amounts(source: ForeignObject, options: DialectOptions) -> Conversion:
    spec, queue = msgspec.convert(source.spec, _Spec), Conversion(source.metadata.name)
    queue.guaranteed = queue.gpus_in("spec.min", spec.min, options) or 0
    queue.limit = queue.gpus_in("spec.max", spec.max, options, is_limit=True)
    queue.skip_others("spec", source.spec, _Spec.__struct_encode_fields__)
    return queue


def _leave_to_labels(queue: Conversion, namespaces: list[str]) -> None:
    if namespaces:
        queue.notes.append(
            "a namespace names its own queue; run: kubectl label namespace "
            f"{' '.join(dict.fromkeys(namespaces))} {names.QUEUE}={queue.name}"
        )


def _json(source: ForeignObject, key: str, kind: type[T], default: str) -> T:
    try:
        text = source.metadata.annotations.get(_PREFIX + key) or default
        return msgspec.json.decode(text, type=kind)
    except (ValueError, RecursionError) as error:
        raise InvalidError(f"annotation {_PREFIX}{key} is malformed ({error})") from None
