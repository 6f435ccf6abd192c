"""Keeps the running pods that ask for a resize, or have had one."""

import contextlib
from typing import NamedTuple

from vgpu_api import names, resizes, slices
from vgpu_api.errors import InvalidError
from vgpu_api.k8s.pods import Pod
from vgpu_api.resizes import Record
from vgpu_api.slices import Assignment
from vgpu_operator.core.model.resizes import Wish
from vgpu_operator.parsing import resizes as parse_resizes


class ResizedPod(NamedTuple):
    """A pod as last seen, with the slices of its latest revision."""

    source: Pod
    assignment: Assignment
    wish: Wish


class ResizedPods:
    """Follows each pod's slices from revision to revision. Any other edit of them is ignored."""

    def __init__(self) -> None:
        self.by_uid: dict[str, ResizedPod] = {}

    def seen(self, source: Pod, first: Assignment) -> ResizedPod | None:
        """`first` is what the pod had when we first saw it."""
        annotations, known = source.metadata.annotations, self.by_uid.get(source.metadata.uid)
        if not (known or names.RESIZE in annotations or names.RESIZE_RECORD in annotations):
            return None
        assignment, record = (known.assignment, known.wish.record) if known else (first, Record())
        if (latest := resizes.record_of(source)).revision > record.revision:
            with contextlib.suppress(InvalidError):
                if _is_resize(assignment, written := slices.assignment_of(source)):
                    assignment, record = written, latest
        wish = parse_resizes.wish(source, assignment.containers, record)
        pod = self.by_uid[source.metadata.uid] = ResizedPod(source, assignment, wish)
        return pod

    def gone(self, uid: str) -> None:
        self.by_uid.pop(uid, None)

    def growing(self) -> list[Pod]:
        """The pods that wish for more than they have."""
        return [
            source
            for source, assignment, wish in self.by_uid.values()
            if wish.grown(assignment.containers) != assignment.containers
        ]


def _is_resize(before: Assignment, after: Assignment) -> bool:
    return before.containers.keys() == after.containers.keys() and all(
        resizes.differ_only_in_memory(held, after.containers[name])
        for name, held in before.containers.items()
    )
