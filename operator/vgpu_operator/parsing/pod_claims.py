"""What its ResourceClaims add to a pod, waiting or bound."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping

import msgspec

from vgpu_api import asks, claims, resizes, slices
from vgpu_api.asks import Ask
from vgpu_api.claims import Assignment, Use
from vgpu_api.errors import InvalidError, UnsupportedError
from vgpu_api.k8s.pods import Pod
from vgpu_api.k8s.resource_claims import (
    MOST_CONSUMERS,
    ResourceClaim,
    ResourceClaimStatus,
    Result,
    claim_names,
)
from vgpu_api.slices import Phases, Slices
from vgpu_operator.core.model.allocations import Allocation
from vgpu_operator.core.model.pods import Shape
from vgpu_operator.core.model.resizes import Wish
from vgpu_operator.core.model.resource_claims import (
    AllocatedClaim,
    ClaimHold,
    ClaimNeed,
    GpuRequest,
)
from vgpu_operator.parsing import claim_specs, keys
from vgpu_operator.parsing.claim_specs import Classes, MissingClassError

Claims = Mapping[str, ResourceClaim]
"""By namespace and name."""

_Wholeness = Mapping[str, Mapping[str, bool]]
"""By a pod's name for a claim, its requests for our GPUs, and whether each is for whole ones."""


def keys_of(pod: Pod) -> dict[str, str]:
    """By the pod's own name for each claim that has been named."""
    namespace = pod.metadata.namespace
    return {own: f"{namespace}/{name}" for own, name in claim_names(pod).items() if name}


def shape_of(
    shape: Shape,
    pod: Pod,
    known: Claims,
    classes: Classes,
    follows: Callable[[str], bool] = lambda key: False,
) -> Shape:
    """Adds the claims to a waiting pod's shape, or raises InvalidError.

    `follows` says whether another pod of its gang asks for the GPUs of a claim that they share.
    """
    named = keys_of(pod)
    if len(set(named.values())) < len(named):
        raise InvalidError("spec.resourceClaims names one claim twice; keep one entry")
    found: list[tuple[ClaimNeed, tuple[Ask, ...]]] = []
    for own in claim_names(pod):
        claim = known.get(key := named.get(own, ""))
        try:
            found.append(_need_of(pod, own, key, claim, classes))
        except InvalidError as error:
            raise type(error)(f"claim {key}: {error}") from None
    whole = {need.name: {ask.container: ask.whole for ask in its} for need, its in found}
    for container in pod.spec.all_containers:
        claims.check_uses(container, whole)
    needs, added = [], list[Ask]()
    for need, its in found:
        need = need._replace(gpus=_gpu_requests(pod, need.name, whole))
        if need.key and need.asks_for_gpus and follows(need.key):
            need = need._replace(follows=True)
        its = tuple(msgspec.structs.replace(ask, mig=keys.instances(pod)) for ask in its)
        if need.asks_for_gpus:
            pairs = zip(its, need.gpus, strict=True)
            added += (msgspec.structs.replace(ask, container=each.ask) for ask, each in pairs)
        else:
            need = need._replace(joins=its)
        needs.append(need)
    if len(shape.asks) + len(added) > asks.MAX_CONTAINERS:
        raise InvalidError(f"it has over {asks.MAX_CONTAINERS} requests for GPUs; split the pod")
    return msgspec.structs.replace(
        shape,
        asks=(*shape.asks, *added),
        phases=_with_claims(shape.phases, [ask.container for ask in added]),
        resource_claims=tuple(needs),
    )


def bound(
    allocation: Allocation, wish: Wish | None, pod: Pod, known: Claims
) -> tuple[Allocation, Wish | None]:
    """Adds the claims that are reserved for a bound pod, as if it bore them all.

    Where a claim has vanished under its pod, the slices stay booked as the pod repeats them.
    """
    reserved = dict(_reserved_for(pod, known))
    records = {own: record for own, each in reserved.items() if (record := _record_of(each))}
    whole = {own: _wholeness(record) for own, record in records.items()}
    repeated = _by_container(pod, records)
    limits = {name: held for name, held in allocation.slices.items() if name not in repeated}
    is_resized = bool(wish and wish.record.revision)
    holds, claimed = [], {}
    for own, claim in reserved.items():
        gpus = _gpu_requests(pod, own, whole)
        for request, name in gpus:
            first, now = records[own].requests[request], allocation.slices.get(name, ())
            claimed[name] = (
                now if is_resized and resizes.differ_only_in_memory(first, now) else first
            )
        has_changed = any(claimed[name] != records[own].requests[each] for each, name in gpus)
        holds.append(ClaimHold(own, claim.key, devices_of(claim), gpus, has_changed))
    allocation = msgspec.structs.replace(allocation, resource_claims=tuple(holds))
    if not claimed:
        return allocation, wish
    held, phases = limits | claimed, _with_claims(pod.spec.phases(limits), claimed)
    allocation = msgspec.structs.replace(
        allocation, slices=held, loads=slices.peak_loads(held, phases), charge_recorded=False
    )
    if wish:
        able = (e.ask for h in holds for e in h.gpus if not whole[h.name][e.name])
        if fixed := wish.sizes.keys() - limits.keys() - set(able):
            why = f"container {min(fixed)} has whole GPUs, or a request that it shares"
            wish = msgspec.structs.replace(wish, sizes={}, problem=f"{why}; change its claim")
        wish = msgspec.structs.replace(wish, phases=phases)
    return allocation, wish


def successor_of(shape: Shape, pod: Pod, known: Claims, classes: Classes) -> Shape | None:
    """The shape with new claims. None unless all come from templates, so that it can move."""
    fresh = {
        claim.key: msgspec.structs.replace(claim, status=ResourceClaimStatus())
        for _, claim in _reserved_for(pod, known)
    }
    with contextlib.suppress(InvalidError):
        shape = shape_of(shape, pod, fresh, classes)
        if not any(need.key or need.problem for need in shape.resource_claims):
            return shape
    return None


def repeated_slices(pod: Pod, known: Claims) -> Slices:
    """The entries of `vgpu.io/slices` for the containers that have their GPUs from claims."""
    records = ((own, _record_of(claim)) for own, claim in _reserved_for(pod, known))
    return _by_container(pod, {own: record for own, record in records if record})


def allocated(claim: ResourceClaim) -> AllocatedClaim | None:
    """None unless it is allocated on one node."""
    allocation = claim.status.allocation
    terms = allocation and allocation.node_selector and allocation.node_selector.node_selector_terms
    fields = terms[0].match_fields if terms and len(terms) == 1 else ()
    if not (node := next((e.values[0] for e in fields if e.operator == "In" and e.values), "")):
        return None
    record, consumers = _record_of(claim), claim.status.reserved_for
    return AllocatedClaim(
        node=node,
        devices=devices_of(claim),
        slices=record.requests if record else {},
        queue=record.queue if record else "",
        is_only_for_pods=all((e.api_group, e.resource) == ("", "pods") for e in consumers),
    )


def devices_of(claim: ResourceClaim) -> tuple[Result, ...]:
    """The other drivers' devices that it takes. Access for an administrator takes none."""
    results = claim.status.allocation.devices.results if claim.status.allocation else ()
    return tuple(each for each in results if each.driver != claims.DRIVER and not each.admin_access)


def _need_of(
    pod: Pod, own: str, key: str, claim: ResourceClaim | None, classes: Classes
) -> tuple[ClaimNeed, tuple[Ask, ...]]:
    """Returns the need with `gpus` unset, and an ask for each of its requests for GPUs."""
    is_private = any(e.name == own and not e.resource_claim_name for e in pod.spec.resource_claims)
    if claim is None:
        unmade = f"claim {own} is yet to be made from its template, which must exist"
        return ClaimNeed(own, problem=unmade if is_private else f"claim {key} does not exist"), ()
    if problem := _problem_with(claim, pod, is_private=is_private):
        return ClaimNeed(own, problem=f"claim {key} {problem}"), ()
    if allocation := claim.status.allocation:
        if any(each.binding_conditions for each in allocation.devices.results):
            raise UnsupportedError(
                "bindingConditions are not supported; leave this pod to another scheduler"
            )
        record, selector = claims.assignment_of(claim), allocation.node_selector
        shares = {name: 100 * is_whole for name, is_whole in _wholeness(record).items()}
        given = tuple(
            Ask(container=name, gpus=len(held), memory_percent=shares[name], cores=shares[name])
            for name, held in (record.requests.items() if record else ())
        )
        return ClaimNeed(own, key, allocated=devices_of(claim), node_selector=selector), given
    try:
        wanted, requests, matches = claim_specs.parse(claim.spec.devices, classes)
    except MissingClassError as error:
        return ClaimNeed(own, problem=f"DeviceClass {error} of claim {own} does not exist"), ()
    return ClaimNeed(own, "" if is_private else key, requests=requests, matches=matches), wanted


def _problem_with(claim: ResourceClaim, pod: Pod, *, is_private: bool) -> str:
    owners = {owner.uid for owner in claim.metadata.owner_references if owner.controller}
    if claim.metadata.deletion_timestamp:
        return "is being deleted"
    if is_private and pod.metadata.uid not in owners:
        return "was not made for this pod; recreate the pod"
    if claim.is_reserved_for(pod.metadata.uid):
        return "is being released after a Binding that did not land"
    if len(claim.status.reserved_for) >= MOST_CONSUMERS:
        return f"has {MOST_CONSUMERS} pods, which is the most that Kubernetes allows"
    return ""


def _gpu_requests(pod: Pod, own: str, whole: _Wholeness) -> tuple[GpuRequest, ...]:
    """Names each ask after its container if that is its only user, so that it can be resized."""
    users: dict[Use, list[str]] = {}
    for container in pod.spec.lasting_containers:
        uses = claims.uses_of(container, whole)
        is_all_it_has = len(uses) == 1 and claims.is_claiming(container)
        for use in uses:
            users.setdefault(use, []).append(container.name if is_all_it_has else "")
    sole = {use: names[0] for use, names in users.items() if len(names) == 1}
    return tuple(
        GpuRequest(name, sole.get(Use(own, name)) or f"{own}/{name}") for name in whole.get(own, ())
    )


def _with_claims(phases: Phases, names: Collection[str]) -> Phases:
    """A claim has its slices for as long as the pod lives, whichever containers run."""
    return tuple((*phase, *names) for phase in phases)


def _reserved_for(pod: Pod, known: Claims) -> Iterator[tuple[str, ResourceClaim]]:
    for key, own in {key: own for own, key in keys_of(pod).items()}.items():
        if (claim := known.get(key)) and claim.is_reserved_for(pod.metadata.uid):
            yield own, claim


def _record_of(claim: ResourceClaim) -> Assignment | None:
    """Takes a wrong record for none. No agent prepares such a claim, so it takes no room."""
    try:
        return claims.assignment_of(claim)
    except InvalidError:
        return None


def _wholeness(record: Assignment | None) -> dict[str, bool]:
    return {name: name in record.whole for name in record.requests} if record else {}


def _by_container(pod: Pod, records: Mapping[str, Assignment]) -> Slices:
    requests = {own: record.requests for own, record in records.items()}
    return {
        container.name: claims.slices_of(uses, records[uses[0].claim])
        for container in pod.spec.all_containers
        if claims.is_claiming(container) and (uses := claims.uses_of(container, requests))
        if len({use.claim for use in uses}) == 1
    }
