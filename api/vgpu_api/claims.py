"""ResourceClaims for our GPUs: what their authors ask, and what the operator records.

The claim holds the slices, by request, for as long as it is allocated. All containers that use a
request share its slices. A pod's `vgpu.io/slices` repeats them under those containers' names, so
that whatever reads a pod finds its GPUs, but only the entries that `by_limits` keeps take room.

An allocation cannot be changed, so a resize is recorded on the pod, as for limits. Once the pod's
`vgpu.io/resize-record` has a revision, its `vgpu.io/slices` counts in place of the allocation's
sizes. That is sound only while no other pod, and no other lasting container, uses the request.
So a shared claim is not resized, and a resized one takes no more pods.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from vgpu_api import asks, names
from vgpu_api.asks import MAX_GPUS, Ask
from vgpu_api.errors import InvalidError
from vgpu_api.k8s.objects import Model, Quantities, Quantity
from vgpu_api.k8s.pods import Container, Pod
from vgpu_api.k8s.resource_claims import Config, DeviceId, Exactly, Opaque, ResourceClaim, Result
from vgpu_api.slices import Slice, Slices

DRIVER = "gpu.vgpu.io"
DEVICE_CLASS = DRIVER

# Only an administrator writes classes. What a claim's author wrote is marked FromClaim.
_TRUSTED_SOURCE = "FromClass"
_RESOURCES = {"memory": names.MEMORY, "memoryPercent": names.MEMORY_PERCENT, "cores": names.CORES}


class SliceParameters(Model, frozen=True, forbid_unknown_fields=True):
    """What a claim or a class asks of each GPU. The amounts mean what the limits mean."""

    api_version: Literal["vgpu.io/v1alpha1"]
    kind: Literal["Slice"]
    memory: Quantity | None = None
    memory_percent: Quantity | None = None
    cores: Quantity | None = None


class Assignment(Model, frozen=True, kw_only=True):
    """The operator's record in an allocation: the claim's slices, and the queue that is charged."""

    uid: str  # The claim's.
    requests: Mapping[str, Annotated[tuple[Slice, ...], msgspec.Meta(max_length=MAX_GPUS)]]
    whole: frozenset[str] = frozenset()  # The requests that have their GPUs to themselves.
    queue: str = ""
    charge: Annotated[int, msgspec.Meta(ge=0, le=10**9)] | None = None  # In thousandths of a GPU.

    def as_config(self) -> Config:
        header = {"apiVersion": names.API_VERSION, "kind": "Assignment"}
        return Config(Opaque(DRIVER, header | msgspec.to_builtins(self)), source=_TRUSTED_SOURCE)

    def results(self, node: str) -> list[Result]:
        return [
            Result(request, *device_of(node, each.gpu))
            for request, held in self.requests.items()
            for each in held
        ]


class Use(NamedTuple):
    """A request for our GPUs that a container uses. `claim` is the pod's name for the claim."""

    claim: str
    request: str


def device_of(node: str, gpu: str) -> DeviceId:
    """The API server refuses upper case in a device's name."""
    return DeviceId(DRIVER, node, gpu.lower())


def ask_of(request: str, exactly: Exactly, config: Iterable[Config]) -> Ask:
    """What a request asks, under the request's name, or InvalidError.

    `config` has the class's entries and then the claim's. The last one for the request counts,
    unless the request has amounts in its `capacity`.
    """
    try:
        configured = [
            _amounts_of(each.opaque.parameters)
            for each in config
            if each.opaque and each.opaque.driver == DRIVER
            if not each.requests or request in each.requests
        ]
        amounts = configured[-1] if configured else {}
        if exactly.capacity and exactly.capacity.requests:
            amounts = _amounts_of(parameters_for(exactly.capacity.requests))
        ask = asks.of_limits(request, {names.GPU: exactly.count, **amounts})
    except InvalidError as error:
        raise InvalidError(f"request {request}: {_in_words_of_claims(str(error))}") from None
    if ask is None:
        raise InvalidError(f"request {request}: it asks for no GPU; give it a count of 1 or more")
    return ask


def parameters_for(capacity: Quantities) -> dict[str, Any]:
    """The opaque parameters that say the same as a request's `capacity.requests`."""
    amounts = {name.removeprefix(f"{DRIVER}/"): amount for name, amount in capacity.items()}
    return amounts | {"apiVersion": names.API_VERSION, "kind": "Slice"}


def _amounts_of(parameters: object) -> Quantities:
    try:
        given = msgspec.to_builtins(msgspec.convert(parameters, SliceParameters))
    except msgspec.ValidationError as error:
        raise InvalidError(
            f"its parameters for {DRIVER} are wrong ({str(error)[:200]}); write apiVersion: "
            f"{names.API_VERSION} and kind: Slice, with any of {', '.join(_RESOURCES)}"
        ) from None
    return {resource: given[field] for field, resource in _RESOURCES.items() if field in given}


def _in_words_of_claims(message: str) -> str:
    for field, resource in reversed(({"count": names.GPU} | _RESOURCES).items()):
        message = message.replace(resource, field)
    return message


def assignment_of(claim: ResourceClaim) -> Assignment | None:
    """None where the claim has none of our GPUs. It raises InvalidError for a wrong record."""
    if (allocation := claim.status.allocation) is None:
        return None
    results = [each for each in allocation.devices.results if each.driver == DRIVER]
    if not results:
        return None
    records = [
        each.opaque.parameters
        for each in allocation.devices.config
        if each.source == _TRUSTED_SOURCE and each.opaque and each.opaque.driver == DRIVER
        if isinstance(each.opaque.parameters, dict)
        if each.opaque.parameters.get("kind") == "Assignment"
    ]
    if len(records) != 1:
        raise _invalid(claim, f"has {len(records)} records of its slices")
    try:
        assignment = msgspec.convert(records[0], Assignment)
    except msgspec.ValidationError as error:
        raise _invalid(claim, f"has a malformed record ({error})") from None
    if assignment.uid != claim.metadata.uid:
        raise _invalid(claim, "was copied from another claim")
    if set(assignment.results(results[0].pool)) != set(results):
        raise _invalid(claim, "names other GPUs than its record")
    return assignment


def _invalid(claim: ResourceClaim, problem: str) -> InvalidError:
    return InvalidError(
        f"the allocation of claim {claim.key} {problem}; only the operator allocates {DRIVER}, so "
        f"recreate the claim, and its pod with schedulerName: {names.SCHEDULER}"
    )


def uses_of(container: Container, requests: Mapping[str, Iterable[str]]) -> list[Use]:
    """`requests` has the requests for our GPUs in each claim, by the pod's name for the claim."""
    uses = (
        Use(claim.name, request)
        for claim in container.resources.claims
        for request in requests.get(claim.name, ())
        if claim.request in ("", request)
    )
    return list(dict.fromkeys(uses))


def check_uses(container: Container, whole: Mapping[str, Mapping[str, bool]]) -> None:
    """Raises InvalidError unless all the container's GPUs fit one set of variables and one cap.

    `whole` is as `requests` for `uses_of`, and says which of them are for whole GPUs.
    """
    if not (uses := uses_of(container, whole)):
        return
    if asks.of_container(container):
        problem = f"has both a limit of {names.GPU} and a claim for GPUs; keep one"
    elif len({use.claim for use in uses}) > 1:
        problem = "takes GPUs from several claims; use one claim, with a count"
    elif len(uses) > 1 and not all(whole[uses[0].claim].values()):
        problem = "takes parts of GPUs from several requests; use one request, with a count"
    elif len(uses) > 1 and any(
        each.request for each in container.resources.claims if each.name == uses[0].claim
    ):
        problem = "names several requests for GPUs; name one, or the whole claim"
    else:
        return
    raise InvalidError(f"container {container.name} {problem}")


def slices_of(uses: Sequence[Use], assignment: Assignment) -> tuple[Slice, ...]:
    """A container's entry in `vgpu.io/slices`. Several requests go by the order of their names."""
    return tuple(each for use in sorted(uses) for each in assignment.requests[use.request])


def by_limits(pod: Pod, slices: Slices) -> Slices:
    """Leaves out the slices that the pod's claims hold."""
    if not pod.spec.resource_claims:
        return slices
    claiming = {each.name for each in pod.spec.all_containers if is_claiming(each)}
    return {name: held for name, held in slices.items() if name not in claiming}


def is_claiming(container: Container) -> bool:
    """Whether any GPUs that the container has come from a claim."""
    return bool(container.resources.claims) and not asks.has_gpu_limit(container)
