"""A resize of a running pod: what its author asks, what the operator records, and the answer."""

import contextlib
import enum
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, NamedTuple

import msgspec

from vgpu_api import asks, names, slices
from vgpu_api.errors import InvalidError
from vgpu_api.k8s.pods import Container, Pod, Resources
from vgpu_api.slices import Slice

Sizes = Mapping[str, int]
"""By container, the MiB on each of its GPUs."""

CONDITION = "vgpu.io/Resized"
NO_COMPUTE = (
    f"compute cannot be changed in a running container; recreate the pod with another {names.CORES}"
)

_LONGEST = 8192


class Record(msgspec.Struct, frozen=True, kw_only=True):
    """The content of `vgpu.io/resize-record`. It is written together with `vgpu.io/slices`."""

    v: Literal[1] = 1
    uid: str = ""
    revision: Annotated[int, msgspec.Meta(ge=0, le=2**31)] = 0  # It counts those writes.
    shrinking: Mapping[str, Annotated[int, msgspec.Meta(ge=1)]] = {}
    """The sizes that the agent is to reach. Until it has, the larger slices stay booked."""


class Stage(enum.StrEnum):
    """The reasons of the condition, besides the codes of a request that waits or is invalid."""

    RESIZED = "Resized"
    IN_PROGRESS = "InProgress"
    BLOCKED = "Blocked"
    OLD_AGENT = "OldAgent"


class Answer(NamedTuple):
    """What the pod's condition says. The message begins with the sizes that it is about."""

    reason: str
    message: str

    @classmethod
    def to(cls, sizes: Sizes, reason: str, words: str) -> "Answer":
        return cls(reason, f"{encode(sizes)}: {words}" if sizes else words)

    @property
    def about(self) -> str:
        return self.message.partition(": ")[0]

    def is_to(self, sizes: Sizes) -> bool:
        return self.about == encode(sizes)


def record_of(pod: Pod) -> Record:
    """A pod without a valid record has never been resized."""
    if text := pod.metadata.annotations.get(names.RESIZE_RECORD):
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            if (record := msgspec.json.decode(text, type=Record)).uid == pod.metadata.uid:
                return record
    return Record()


def answer_of(pod: Pod) -> Answer | None:
    condition = pod.status.condition(CONDITION)
    return Answer(condition.reason, condition.message) if condition else None


def encode(sizes: Sizes) -> str:
    return ",".join(f"{name}={_quantity(sizes[name])}" for name in sorted(sizes))


def wanted_by(pod: Pod) -> Sizes:
    """Reads `vgpu.io/resize`, or raises InvalidError."""
    text, sizes = pod.metadata.annotations.get(names.RESIZE, ""), {}
    if len(text) > _LONGEST:
        raise InvalidError(f"annotation {names.RESIZE} is too long; keep to {_LONGEST} characters")
    containers = resizable(pod)
    for entry in filter(None, map(str.strip, text.split(","))):
        name, _, size = map(str.strip, entry.partition("="))
        if "cores" in (size if name in containers else entry).casefold():
            raise InvalidError(NO_COMPUTE)
        if not size or name in sizes:
            raise InvalidError(
                f"annotation {names.RESIZE} has {entry[:80]!r}; give each container one size, "
                "as in main=16Gi"
            )
        sizes[name] = size_for(pod, name, size)
    return sizes


def resizable(pod: Pod) -> list[str]:
    """The containers that last, and that have part of a GPU or else GPUs from a claim."""
    claimed = slices.of_pod(pod) if pod.spec.resource_claims else {}
    return [
        each.name
        for each in pod.spec.lasting_containers
        if (not ask.whole if (ask := asks.of_container(each)) else each.name in claimed)
    ]


def size_for(pod: Pod, container: str, size: str) -> int:
    """Returns the MiB, or raises InvalidError."""
    if slices.are_instances(slices.of_pod(pod).get(container, ())):
        raise InvalidError(
            f"container {container} has a MIG instance, whose size is fixed; recreate the pod with "
            f"the size that it needs, or with the annotation {names.MIG}: none to resize it later"
        )
    if container not in (able := resizable(pod)):
        cure = f"name {' or '.join(able)}" if able else f"recreate the pod with {names.MEMORY}"
        raise InvalidError(
            f"{container[:63]!r} is no app container or sidecar with part of a GPU, so it cannot "
            f"be resized; {cure}"
        )
    limits = Resources(limits={names.GPU: 1, names.MEMORY: size})
    ask = asks.of_container(Container(container, limits))
    assert ask is not None
    return ask.memory_mib


def at_least(held: Sequence[Slice], mib: int) -> tuple[Slice, ...]:
    return tuple(Slice(each.gpu, max(each.memory_mib, mib), each.cores) for each in held)


def at_most(held: Sequence[Slice], mib: int | None) -> tuple[Slice, ...]:
    return tuple(
        Slice(each.gpu, min(each.memory_mib, mib or each.memory_mib), each.cores) for each in held
    )


def differ_only_in_memory(one: Sequence[Slice], other: Sequence[Slice]) -> bool:
    """No resize moves a container, or changes its compute."""
    return at_most(one, 1) == at_most(other, 1)


def _quantity(mib: int) -> str:
    return f"{mib}Mi" if mib % 1024 else f"{mib // 1024}Gi"
