"""What `--simulate` takes: a list like 8xA100-80GB, or a YAML file."""

import re
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from vgpu_agent.gpus import nvml
from vgpu_agent.simulator import models
from vgpu_api import yaml_values
from vgpu_api.asks import MAX_GPUS
from vgpu_api.errors import InvalidError

_LARGEST_FILE = 2**20
Count = Annotated[int, msgspec.Meta(ge=0, le=2**31)]


class _Entry(msgspec.Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    """A part of the spec file. Unknown keys are errors."""


class ProcessSpec(_Entry, frozen=True):
    """A process that a simulated GPU lists."""

    pid: Count
    memory_mib: Count | None = msgspec.field(default=None, name="memoryMiB")
    compute: Count = 0


class InstanceSpec(_Entry, frozen=True):
    """One MIG instance of a simulated GPU."""

    profile: str
    xids: tuple[Count, ...] = ()
    errors: dict[str, str | int] = {}
    processes: tuple[ProcessSpec, ...] = ()


class GpuSpec(_Entry, frozen=True):
    """One simulated GPU, with the faults that it is to show."""

    model: str
    register_events: str | int = "SUCCESS"
    xids: tuple[Count, ...] | None = None
    reset: bool | None = None
    supported_events: Count | None = None
    errors: dict[str, str | int] = {}
    mig: bool | tuple[str | InstanceSpec, ...] = False
    remap: Literal["pending", "failed"] | None = None
    processes: tuple[ProcessSpec, ...] | None = None

    def __post_init__(self) -> None:
        if not models.named(self.model).has_ecc and self.remap:
            raise InvalidError(f"{self.model} has no ECC memory, so it takes no remap")
        code_of(self.register_events)
        for errors in self.errors, *(each.errors for each in self.instances):
            for function, code in errors.items():
                code_of(code)
                if not function.startswith("nvml") or not hasattr(nvml.api, function):
                    raise InvalidError(f"{function} is not a function of pynvml")
        self._check_layout()

    @property
    def instances(self) -> list[InstanceSpec]:
        listed = () if isinstance(self.mig, bool) else self.mig
        return [InstanceSpec(each) if isinstance(each, str) else each for each in listed]

    def _check_layout(self) -> None:
        known, names = models.named(self.model).profiles, [each.profile for each in self.instances]
        if unknown := [name for name in names if name not in known]:
            has = f"only {', '.join(known)}" if known else "no MIG"
            raise InvalidError(f"{self.model} cannot have {unknown[0]!r}, as it has {has}")
        compute, memory = (sum(known[name][part] for name in names) for part in (0, 1))
        if compute > models.MOST_INSTANCES or memory > models.MEMORY_PARTS:
            raise InvalidError(f"{', '.join(names)} do not fit on one {self.model}; leave one out")


class Spec(_Entry, frozen=True):
    """A simulated machine: its GPUs and its driver."""

    gpus: Annotated[tuple[GpuSpec, ...], msgspec.Meta(max_length=MAX_GPUS)]
    driver: str | float = "580.95.05"
    init: str | int = "SUCCESS"
    hang: bool = False

    def __post_init__(self) -> None:
        code_of(self.init)


def code_of(name: str | int) -> int:
    key = (
        re.sub(r"[ -]", "_", str(name).strip().upper()).removeprefix("NVML_").removeprefix("ERROR_")
    )
    if key in nvml.CODES or name in nvml.CODES.values():
        return nvml.CODES.get(key) or (name if isinstance(name, int) else 0)
    raise InvalidError(f"{name!r} is not an NVML return code, such as NOT_SUPPORTED or UNKNOWN")


def is_file(text: str) -> bool:
    return "/" in text or text.casefold().endswith((".yaml", ".yml")) or Path(text).is_file()


def from_list(text: str) -> Spec:
    gpus: list[GpuSpec] = []
    for part in filter(str.strip, re.split(r"[,;+]", text)):
        count, model = "1", part
        if match := re.fullmatch(r"\s*(\d{1,9})\s*[xX*\u00d7](.*)", part):
            count, model = match.groups()
        gpus += [GpuSpec(model.strip())] * min(int(count), MAX_GPUS + 1)
    if not 1 <= len(gpus) <= MAX_GPUS:
        raise InvalidError(f"{text!r} must name 1 to {MAX_GPUS} GPUs, as in 8xA100-80GB")
    return Spec(tuple(gpus))


def from_file(path: Path) -> Spec:
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise InvalidError("it is over 1 MiB")
        return yaml_values.read(path.read_bytes(), Spec, strict=False)
    except (OSError, InvalidError) as error:
        raise InvalidError(f"{path}: {error}. Write it like: gpus: [{{model: T4}}]") from None
