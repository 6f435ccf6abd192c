"""The kubelet's devices are slots. Their IDs follow NVIDIA's form, which exporters understand."""

from collections.abc import Iterable, Sequence


def slot_id(gpu: str, number: int) -> str:
    return f"{gpu}::{number}"


def gpu_of(slot: str) -> str:
    return slot.rpartition("::")[0]


def prefer(
    gpus: Iterable[str], available: Sequence[str], required: Sequence[str], size: int
) -> list[str]:
    """One slot of each of the GPUs, as far as the kubelet leaves us the choice."""
    chosen = list(required)
    others = sorted(set(available).difference(required))
    for gpu in gpus:
        if gpu not in map(gpu_of, required):
            chosen += [slot for slot in others if gpu_of(slot) == gpu][:1]
    chosen += [slot for slot in others if slot not in chosen][:size]
    return chosen[: max(size, len(required))]
