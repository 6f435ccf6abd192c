"""What a container asks of GPUs, read from its `vgpu.io/*` limits."""

import msgspec

from vgpu_api import mig, names
from vgpu_api.errors import InvalidError
from vgpu_api.k8s import quantity
from vgpu_api.k8s.objects import Quantities
from vgpu_api.k8s.pods import Container, PodSpec

MAX_GPUS = 64
MAX_MEMORY_MIB = 2**24
MAX_CONTAINERS = 64


class Ask(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """What one container asks of GPUs.

    The amounts are for each GPU. Exactly one of the two memory fields is set.
    """

    container: str
    gpus: int = 1
    memory_mib: int = 0
    memory_percent: int = 0
    cores: int = 0
    mig: str = ""  # What its pod's annotation says of MIG instances.

    @property
    def needs_instance(self) -> bool:
        return self.mig not in ("", mig.NONE)

    @property
    def whole(self) -> bool:
        return self.memory_percent == self.cores == 100

    @property
    def asker(self) -> str:
        """A request of a claim that no one container has to itself is named CLAIM/REQUEST."""
        return f"{'request' if '/' in self.container else 'container'} {self.container}"

    def memory_on(self, gpu_mib: int) -> int:
        return self.memory_mib or max(1, gpu_mib * self.memory_percent // 100)

    def __str__(self) -> str:
        if self.whole and self.needs_instance and self.mig != mig.ANY:
            return f"a {self.mig} instance" if self.gpus == 1 else f"{self.gpus} of {self.mig}"
        if self.whole:
            return "a whole GPU" if self.gpus == 1 else f"{self.gpus} whole GPUs"
        text = f"{self.memory_mib} MiB" if self.memory_mib else f"{self.memory_percent}% of memory"
        text += f" and {self.cores}% of compute" if self.cores else ""
        return text if self.gpus == 1 else f"{text} on each of {self.gpus} GPUs"


def of_pod(spec: PodSpec) -> tuple[Ask, ...]:
    """Returns the asks in the order in which the kubelet allocates: init containers first."""
    asks = tuple(filter(None, map(of_container, spec.all_containers)))
    if len(asks) > MAX_CONTAINERS:
        raise InvalidError(
            f"{len(asks)} containers ask for GPUs; split the pod so that at most "
            f"{MAX_CONTAINERS} do"
        )
    return asks


def of_container(container: Container) -> Ask | None:
    try:
        return of_limits(container.name, container.requests)
    except InvalidError as error:
        raise InvalidError(f"container {container.name}: {error}") from None


def has_gpu_limit(container: Container) -> bool:
    return quantity.parse(container.requests.get(names.GPU, 0)) > 0


def of_limits(container: str, limits: Quantities) -> Ask | None:
    given = {name: quantity.parse(limits[name]) for name in names.RESOURCES if name in limits}
    if not any(given.values()):
        return None
    if names.MEMORY in given and names.MEMORY_PERCENT in given:
        # A LimitRange on both requires both to be set, so a zero gives way to the other.
        if not given[names.MEMORY_PERCENT]:
            del given[names.MEMORY_PERCENT]
        elif not given[names.MEMORY]:
            del given[names.MEMORY]
    _check_amounts(given)
    _check_count(given)
    gpus, cores = given[names.GPU], given.get(names.CORES, 0)
    if names.MEMORY in given:
        memory_mib = -(-given[names.MEMORY] // quantity.MIB)
        return Ask(container=container, gpus=gpus, memory_mib=memory_mib, cores=cores)
    if names.MEMORY_PERCENT not in given:
        cores = given.get(names.CORES, 100)
    percent = given.get(names.MEMORY_PERCENT, cores)
    return Ask(container=container, gpus=gpus, memory_percent=percent, cores=cores)


def _check_count(given: dict[str, int]) -> None:
    if names.GPU not in given:
        # The kubelet would start such a container without calling the agent.
        raise InvalidError(f"it asks for {min(given)} without a GPU; add {names.GPU}: 1")
    if not 1 <= given[names.GPU] <= MAX_GPUS:
        raise InvalidError(
            f"{names.GPU}: {given[names.GPU]} is not a number of GPUs; write 1 to {MAX_GPUS}, "
            f"or remove every {names.PREFIX} limit"
        )


def _check_amounts(given: dict[str, int]) -> None:
    memory = given.get(names.MEMORY)
    if memory is not None and names.MEMORY_PERCENT in given:
        raise InvalidError(f"it sets both {names.MEMORY} and {names.MEMORY_PERCENT}; keep one")
    if memory is not None and memory < quantity.MIB:
        cure = f"{memory} means bytes; write {memory}Mi" if memory > 0 else "write at least 1Mi"
        raise InvalidError(f"{names.MEMORY} is under 1 MiB: {cure}")
    if memory is not None and memory > MAX_MEMORY_MIB * quantity.MIB:
        raise InvalidError(
            f"{names.MEMORY} is over 16Ti, more than any GPU has; write the amount on each GPU, "
            "such as 8Gi"
        )
    # Zero cores books no compute, which needs an amount of memory beside it.
    least_cores = 0 if memory or names.MEMORY_PERCENT in given else 1
    for name, least in (names.MEMORY_PERCENT, 1), (names.CORES, least_cores):
        if not least <= given.get(name, least) <= 100:
            raise InvalidError(
                f"{name}: {given[name]} is not a share of one GPU; write a percentage from 1 to "
                f"100, and raise {names.GPU} for more GPUs"
            )
