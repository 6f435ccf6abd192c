"""Rewrites a pod that was written for another project, so that nothing after it knows a dialect."""

from collections.abc import Collection
from typing import Literal

import msgspec

from vgpu_api import names, pods, quantity
from vgpu_api.errors import InvalidError
from vgpu_api.objects import Body, Quantities
from vgpu_operator.parsing.dialects import hami, kai, koordinator, strangers, volcano
from vgpu_operator.parsing.dialects.options import DialectOptions
from vgpu_operator.parsing.dialects.reading import Annotations, Dialect, Given, Limits

DIALECTS = (hami.DIALECT, volcano.DIALECT, koordinator.DIALECT, kai.DIALECT)
_DIALECT_OF = {resource: dialect for dialect in DIALECTS for resource in dialect.resources}


class Record(msgspec.Struct, kw_only=True):
    """The annotation `vgpu.io/asked`: what the pod said before it was translated."""

    v: Literal[1] = 1
    dialects: list[str]
    scheduler_name: str = msgspec.field(name="schedulerName")
    containers: dict[str, Quantities]
    annotations: dict[str, str]


def translate(
    body: Body, options: DialectOptions, ours: Collection[str] = (names.SCHEDULER,)
) -> list[str]:
    """Changes the pod in place and returns warnings, or raises InvalidError.

    Translating a pod twice changes nothing more.
    """
    pod = msgspec.convert(body, pods.Pod)
    scheduler = pod.spec.scheduler_name
    if scheduler not in ("", names.DEFAULT_SCHEDULER, *ours, *options.schedulers):
        return []
    if pod.metadata.labels.get(names.ADOPT) == "false":
        return []
    if scheduler in options.schedulers and (device := strangers.other_vendors_device(pod.spec)):
        return [f"the pod is left to {scheduler}, because vgpu cannot assign {device}"]
    warnings: list[str] = []
    annotations = Annotations(dict(pod.metadata.annotations), warnings)
    drafts = [*body["spec"].get("initContainers", ()), *body["spec"].get("containers", ())]
    asked, spoken = _translate_requests(drafts, pod.spec, annotations, options, warnings)
    if hami.DIALECT in spoken:
        hami.translate_opt_out(drafts, annotations)
    if spoken or any(map(_asks_in_our_words, pod.spec.all_containers)):
        # Koordinator's pods can ask for nvidia.com/gpu too. HAMi's annotations come last:
        # Volcano reads some of the same keys in its own way.
        for dialect in dict.fromkeys([*reversed(spoken), koordinator.DIALECT, hami.DIALECT]):
            dialect.translate_placement(annotations)
    if moved := scheduler in options.schedulers and scheduler not in ours:
        body["spec"]["schedulerName"] = names.SCHEDULER
    if spoken or moved or annotations.taken:
        record = Record(
            dialects=[dialect.name for dialect in spoken],
            scheduler_name=scheduler,
            containers=asked,
            annotations=annotations.taken,
        )
        annotations.kept[names.ASKED] = msgspec.json.encode(record).decode()
        body["metadata"]["annotations"] = annotations.kept
    return list(dict.fromkeys(warnings))


def _translate_requests(
    drafts: list[Body],
    spec: pods.PodSpec,
    annotations: Annotations,
    options: DialectOptions,
    warnings: list[str],
) -> tuple[dict[str, Quantities], list[Dialect]]:
    """Returns each container's foreign resources, and their dialects."""
    first = spec.containers[0].name if spec.containers else ""
    annotated = kai.take_request(annotations, first, {each.name for each in spec.all_containers})
    asked: dict[str, Quantities] = {}
    spoken: set[Dialect] = set()
    for container, draft in zip(spec.all_containers, drafts, strict=True):
        try:
            foreign = _foreign_resources(container, options)
            if written := foreign | annotated.get(container.name, {}):
                dialect = _dialect_of(container, written, options)
                _replace(draft, foreign, dialect.limits_of(Given(written, options, warnings)))
                spoken.add(dialect)
        except InvalidError as error:
            raise InvalidError(f"container {container.name}: {error}") from None
        asked |= {container.name: foreign} if foreign else {}
    if annotated and any(_counts_gpus(each, options) for each in asked.values()):
        raise InvalidError(f"a pod with KAI's annotations cannot ask for {hami.COUNT}; keep one")
    return asked, [dialect for dialect in DIALECTS if dialect in spoken]


def _foreign_resources(container: pods.Container, options: DialectOptions) -> Quantities:
    foreign = {}
    for name, amount in container.requests.items():
        if "/" in name and options.usual_name(name) in _DIALECT_OF:
            foreign[name] = container.settled(name)
        elif quantity.parse(amount):
            strangers.check(name, _DIALECT_OF)
    return foreign


def _dialect_of(container: pods.Container, written: Quantities, options: DialectOptions) -> Dialect:
    keys = [*written, *(name for name in names.RESOURCES if name in container.requests)]
    found = {_DIALECT_OF.get(options.usual_name(key)): key for key in keys}
    if len(found) > 1:
        raise InvalidError(f"{' and '.join(found.values())} are of different projects; keep one")
    return _DIALECT_OF[options.usual_name(next(iter(written)))]


def _replace(container: Body, foreign: Collection[str], limits: Limits) -> None:
    resources = container.setdefault("resources", {})
    for side in "limits", "requests":
        kept = {name: n for name, n in resources.get(side, {}).items() if name not in foreign}
        resources[side] = kept | limits


def _asks_in_our_words(container: pods.Container) -> bool:
    return not container.requests.keys().isdisjoint(names.RESOURCES)


def _counts_gpus(resources: Quantities, options: DialectOptions) -> bool:
    return any(
        options.usual_name(k) == hami.COUNT and quantity.parse(n) for k, n in resources.items()
    )
