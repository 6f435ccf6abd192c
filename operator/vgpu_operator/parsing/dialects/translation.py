"""Adds our words to a pod that was written for another project, and leaves its own in place.

A LimitRange, a ResourceQuota, Kueue and `kubectl apply` then still see what the author wrote.
"""

from collections.abc import Collection

import msgspec

from vgpu_api import asked, names
from vgpu_api.asked import Record
from vgpu_api.errors import InvalidError
from vgpu_api.k8s import pods, quantity
from vgpu_api.k8s.objects import Body, Quantities
from vgpu_operator.parsing.authorship import Authorship
from vgpu_operator.parsing.container_env import disables_control
from vgpu_operator.parsing.dialects import (
    hami,
    kai,
    koordinator,
    nvidia_mig,
    strangers,
    verdicts,
    volcano,
)
from vgpu_operator.parsing.dialects.containers import Outcome, Translator
from vgpu_operator.parsing.dialects.options import DialectOptions
from vgpu_operator.parsing.dialects.reading import Annotations, Dialect

DIALECTS = (hami.DIALECT, volcano.DIALECT, koordinator.DIALECT, kai.DIALECT, nvidia_mig.DIALECT)

_NEVER_TRANSLATED = Record(v=1, dialects=[], scheduler_name="", containers={}, annotations={})


def translate(
    body: Body, options: DialectOptions, ours: Collection[str] = (names.SCHEDULER,)
) -> list[str]:
    """Changes the pod in place and returns warnings, or raises InvalidError.

    Translating a pod twice, or a copy of a translated pod, changes nothing more.
    """
    pod = msgspec.convert(body, pods.Pod)
    scheduler = pod.spec.scheduler_name
    if scheduler not in ("", names.DEFAULT_SCHEDULER, *ours, *options.schedulers):
        return []
    if pod.metadata.labels.get(names.ADOPT) == "false" or pods.MIRROR in pod.metadata.annotations:
        return []
    if scheduler in options.schedulers and (device := strangers.other_vendors_device(pod.spec)):
        return [f"the pod is left to {scheduler}, because vgpu cannot assign {device}"]
    warnings: list[str] = []
    annotations = Annotations(dict(pod.metadata.annotations), warnings)
    earlier, authorship = asked.of_pod(pod) or _NEVER_TRANSLATED, Authorship(body)
    drafts = [*body["spec"].get("initContainers", ()), *body["spec"].get("containers", ())]
    first = _first_container(pod.spec, earlier, authorship)
    annotated = kai.take_request(annotations, first, {c.name for c in pod.spec.all_containers})
    translator = Translator(
        DIALECTS, options, authorship, earlier, warnings, annotated, dict(annotations.taken)
    )
    outcomes = {
        container.name: translator.translate(container, draft)
        for container, draft in zip(pod.spec.all_containers, drafts, strict=True)
    }
    if annotated and any(_counts_gpus(each, options) for each in outcomes.values()):
        raise InvalidError(f"a pod with KAI's annotations cannot ask for {hami.COUNT}; keep one")
    spoken = _spoken(outcomes.values(), earlier, options)
    nvidia_mig.translate_profile(drafts, outcomes, annotations)
    if hami.DIALECT in spoken:
        is_ours = hami.DIALECT.name in earlier.dialects and any(map(disables_control, drafts))
        if is_ours and not authorship.wrote_annotation(names.PRELOAD):
            annotations.kept.pop(names.PRELOAD, None)  # A container added since may need the cap.
        hami.translate_opt_out(drafts, annotations)
    if spoken or any(map(_asks_in_our_words, pod.spec.all_containers)):
        # Koordinator's pods can ask for nvidia.com/gpu too. HAMi's annotations come last:
        # Volcano reads some of the same keys in its own way.
        for dialect in dict.fromkeys([*reversed(spoken), koordinator.DIALECT, hami.DIALECT]):
            dialect.translate_placement(annotations)
    # Any other scheduler would look for a node that has the resources that stay.
    stays = any(each.keeps_an_amount for each in outcomes.values())
    moved = scheduler not in ours and (stays or scheduler in options.schedulers)
    if moved or scheduler in ours:  # The next webhook sees none of these that has no GPU.
        warnings += verdicts.check_pod(body, annotations.taken)
    if moved:
        body["spec"]["schedulerName"] = names.SCHEDULER
    foreign = {name: each.foreign for name, each in outcomes.items() if each.foreign}
    if spoken or moved or foreign or annotations.taken:
        is_again = scheduler == names.SCHEDULER and earlier is not _NEVER_TRANSLATED
        record = Record(
            v=1,
            dialects=[dialect.name for dialect in spoken],
            scheduler_name=earlier.scheduler_name if is_again else scheduler,
            containers=foreign,
            annotations=dict(sorted(annotations.taken.items())),
            first_container=first if annotated else "",
            defaults={name: each.defaults for name, each in outcomes.items() if each.defaults},
        )
        added = annotations.kept | {names.ASKED: asked.encode(record)}
        body["metadata"]["annotations"] = annotations.taken | added
    return list(dict.fromkeys(warnings))


def _first_container(spec: pods.PodSpec, earlier: Record, authorship: Authorship) -> str:
    """The author's first container. In a copy of a pod, only the record can tell which."""
    containers = [each.name for each in spec.containers]
    if earlier.first_container in containers:
        return earlier.first_container
    return authorship.first_container(containers)


def _spoken(
    outcomes: Collection[Outcome], earlier: Record, options: DialectOptions
) -> list[Dialect]:
    """The pod's dialects. The record names those whose resources are removed or zero."""
    heard = {each.dialect for each in outcomes}
    resources = {options.usual_name(key) for each in outcomes for key in each.foreign}
    return [
        dialect
        for dialect in DIALECTS
        if dialect.name in heard
        or (dialect.name in earlier.dialects and any(map(dialect.has, resources)))
    ]


def _asks_in_our_words(container: pods.Container) -> bool:
    return not container.requests.keys().isdisjoint(names.RESOURCES)


def _counts_gpus(outcome: Outcome, options: DialectOptions) -> bool:
    written: Quantities = {k: n for k, n in outcome.foreign.items() if k not in outcome.defaults}
    return any(options.usual_name(k) == hami.COUNT and quantity.parse(written[k]) for k in written)
