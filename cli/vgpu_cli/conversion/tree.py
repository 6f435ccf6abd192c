"""Converts all the queues among the inputs, and makes their guarantees add up."""

import re
from typing import NamedTuple

import msgspec

from vgpu_api import names
from vgpu_api.errors import InvalidError
from vgpu_api.k8s import duration
from vgpu_api.k8s.objects import Body
from vgpu_api.k8s.policies import ForeignObject
from vgpu_cli.check.files import Manifest
from vgpu_cli.conversion import elastic_quotas, kai, volcano
from vgpu_cli.conversion.reading import Conversion
from vgpu_operator.core.model.queue_tree import Queue, QueueTree, Share, gpus
from vgpu_operator.parsing.dialects.options import DialectOptions

_CONVERTERS = {
    ("scheduling.volcano.sh", "Queue"): volcano.convert,
    ("scheduling.run.ai", "Queue"): kai.convert,
    ("scheduling.sigs.k8s.io", "ElasticQuota"): elastic_quotas.convert_koordinators,
    ("scheduling.x-k8s.io", "ElasticQuota"): elastic_quotas.convert_scheduler_plugins,
}
_OTHER_KINDS = ("Queue", "NamespaceQueue", "ClusterQueue", "ElasticQuota", "ElasticQuotaProfile")
_NAME = re.compile(r"(?=.{1,253}$)[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")
_GREATEST_WEIGHT = 1_000_000


class Converted(NamedTuple):
    """The VGPUQueues, what to know about them, and why some queues have none."""

    queues: list[Body]
    notes: list[str]
    errors: list[str]


def is_convertible(manifest: Manifest) -> bool:
    return (manifest.group, manifest.kind) in _CONVERTERS


def convert(manifests: list[Manifest], options: DialectOptions) -> Converted:
    done: list[tuple[str, Conversion]] = []
    queues: dict[str, Conversion] = {}
    errors = []
    for manifest in manifests:
        where = f"{manifest.file}: {manifest.kind}/{manifest.name}"
        if is_convertible(manifest):
            try:
                queue = _convert(manifest, options, queues)
            except (InvalidError, msgspec.ValidationError) as error:
                errors.append(f"{where}: {error}")
                continue
            done.append((where, queue))
            queues |= {queue.name: queue} if queue.name else {}
        elif manifest.kind in _OTHER_KINDS:
            done.append((where, Conversion("", notes=["it is of a kind that is not converted"])))
    _fit_guarantees(queues)
    tree = QueueTree(map(_as_queue, queues.values()))
    for name, problem in tree.problems.items():
        queues[name].notes.append(f"among these queues alone it is invalid: {problem}")
    notes = [f"{where}: {note}" for where, queue in done for note in queue.notes]
    return Converted([_manifest(each) for each in queues.values()], notes, errors)


def _convert(
    manifest: Manifest, options: DialectOptions, earlier: dict[str, Conversion]
) -> Conversion:
    source = msgspec.convert(manifest.body, ForeignObject)
    if not _NAME.fullmatch(source.metadata.name):
        raise InvalidError("metadata.name is no valid name; write lower-case letters, digits and -")
    queue = _CONVERTERS[manifest.group, manifest.kind](source, options)
    if queue.name in earlier:
        raise InvalidError(f"another queue is also named {queue.name}; rename one")
    if queue.parent and (queue.parent == queue.name or not _NAME.fullmatch(queue.parent)):
        raise InvalidError(f"{queue.parent[:63]!r} cannot be its parent; name another queue")
    if queue.weight > _GREATEST_WEIGHT:
        queue.notes.append(f"its weight is lowered to {_GREATEST_WEIGHT}, the most there is")
        queue.weight = _GREATEST_WEIGHT
    return queue


def _fit_guarantees(queues: dict[str, Conversion]) -> None:
    """The other projects let guarantees exceed a limit or a parent's, and a VGPUQueue does not."""
    children: dict[str, list[Conversion]] = {}
    for queue in queues.values():
        draws_on_parent = queue.parent in queues and queues[queue.parent].pool == queue.pool
        children.setdefault(queue.parent if draws_on_parent else "", []).append(queue)
    downwards = list(children.get("", ()))
    for queue in downwards:
        downwards += children.get(queue.name, ())
    for queue in reversed(downwards):
        if not queue.guaranteed:
            below = sum(child.guaranteed for child in children.get(queue.name, ()))
            _set_guarantee(queue, below, "to cover its children")
    for queue in queues.values():
        if queue.limit is not None:
            _set_guarantee(queue, min(queue.guaranteed, queue.limit), "which is its limit")
    for queue in downwards:
        promised = sum(child.guaranteed for child in children.get(queue.name, ()))
        for child in children[queue.name] if promised > queue.guaranteed else ():
            share = child.guaranteed * queue.guaranteed // promised
            _set_guarantee(child, share, f"which is its part of what {queue.name} is guaranteed")


def _set_guarantee(queue: Conversion, amount: int, why: str) -> None:
    if amount != queue.guaranteed:
        queue.notes.append(
            f"its guarantee of {gpus(queue.guaranteed)} became {gpus(amount)}, {why}"
        )
        queue.guaranteed = amount


def _as_queue(queue: Conversion) -> Queue:
    return Queue(
        name=queue.name,
        parent=queue.parent,
        guaranteed=0 if queue.pool else queue.guaranteed,
        pools={queue.pool: Share(queue.guaranteed)} if queue.pool else {},
        limit=queue.limit,
    )


def _manifest(queue: Conversion) -> Body:
    share = {"guaranteed": gpus(queue.guaranteed)}
    spec = {
        "parent": queue.parent or None,
        **({"pools": {queue.pool: share}} if queue.pool else share),
        "limit": None if queue.limit is None else gpus(queue.limit),
        "weight": int(queue.weight) if queue.weight % 1 == 0 else queue.weight,
        "minRuntime": None if queue.min_runtime_s is None else duration.text(queue.min_runtime_s),
        "namespaces": list(queue.namespaces) or None,
    }
    return {
        "apiVersion": names.API_VERSION,
        "kind": "VGPUQueue",
        "metadata": {"name": queue.name},
        "spec": {key: value for key, value in spec.items() if value is not None},
    }
