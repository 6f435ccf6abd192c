"""Turns what a node should say of itself into a patch that touches nothing of anybody else's."""

from collections.abc import Collection, Mapping

import msgspec

from vgpu_api import autoscaling
from vgpu_api.autoscaling import Autoscaler
from vgpu_api.k8s.objects import Body
from vgpu_operator.core.model.scaling import Marks

_OUR_TAINTS = (autoscaling.STARTING, autoscaling.SPARE)

UNMARKED = Marks("")
"""For a node that has lost its template's label."""


def changes(
    marks: Marks,
    autoscaler: Autoscaler,
    *,
    labels: Mapping[str, str],
    annotations: Mapping[str, str],
    taint_keys: Collection[str],
) -> tuple[Body, bool]:
    """Returns the patch of the metadata, and whether the taints must change."""
    new_labels: dict[str, str | None] = {}
    if marks.template:
        new_labels[autoscaling.TEMPLATE] = marks.template
        new_labels[autoscaling.STARTED] = None if marks.is_starting else "true"
    notes: dict[str, str | None] = {}
    key = autoscaler.keeping_annotation
    # Without our own annotation beside it, the autoscaler's is an administrator's.
    if autoscaling.KEPT in annotations or (marks.kept and annotations.get(key) != "true"):
        notes = {autoscaling.KEPT: marks.kept or None, key: "true" if marks.kept else None}
    metadata = {
        "labels": {k: value for k, value in new_labels.items() if labels.get(k) != value},
        "annotations": {k: value for k, value in notes.items() if annotations.get(k) != value},
    }
    wanted = {each["key"] for each in _taints_for(marks)}
    differ = wanted != {each.key for each in _OUR_TAINTS if each.key in taint_keys}
    return {part: values for part, values in metadata.items() if values}, differ


def patch_for(node: Body, marks: Marks, autoscaler: Autoscaler) -> Body | None:
    """Taints can only be replaced all at once, so it names the version that it was made from."""
    metadata, taints = node["metadata"], node.get("spec", {}).get("taints") or []
    patch, taints_differ = changes(
        marks,
        autoscaler,
        labels=metadata.get("labels", {}),
        annotations=metadata.get("annotations", {}),
        taint_keys=[each["key"] for each in taints],
    )
    if not (patch or taints_differ):
        return None
    body = {"metadata": patch | {"resourceVersion": metadata["resourceVersion"]}}
    if taints_differ:
        others = [each for each in taints if all(each["key"] != t.key for t in _OUR_TAINTS)]
        body["spec"] = {"taints": others + _taints_for(marks)}
    return body


def _taints_for(marks: Marks) -> list[Body]:
    wanted = zip(_OUR_TAINTS, (marks.is_starting, marks.is_spare), strict=True)
    return [msgspec.to_builtins(taint) for taint, is_wanted in wanted if is_wanted]
