"""Where a pod's claims can be used, and which volumes its unbound claims get."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from vgpu_api.k8s import quantity, selectors, storage
from vgpu_api.k8s.selectors import Requirement
from vgpu_api.k8s.storage import Claim, StorageClass, Volume
from vgpu_operator.core.cache.ledger import Ledger
from vgpu_operator.core.cache.node_table import NodeTable
from vgpu_operator.core.model.allocations import Allocation, VolumeChoice
from vgpu_operator.core.model.columns import Mask
from vgpu_operator.core.model.pods import ClaimUse, Shape
from vgpu_operator.core.model.reasons import ClusterEvent, Reason
from vgpu_operator.core.placement.filters.protocol import NodeCheck, Query, Verdict

TOO_FEW_VOLUMES = Reason("without a volume for each of its claims", ClusterEvent.STORAGE)

# Each zone label, with the one that stands in for it on a node that lacks it.
_ZONE_LABELS = {
    f"{prefix}/{kind}": f"topology.kubernetes.io/{kind}"
    for prefix in ("topology.kubernetes.io", "failure-domain.beta.kubernetes.io")
    for kind in ("zone", "region")
}


class Option(NamedTuple):
    """A volume that an unbound claim could get, and the nodes that could use it."""

    volume: str  # Empty where one would be provisioned.
    nodes: Mask


def check(ledger: Ledger, query: Query) -> Iterator[Verdict | NodeCheck]:
    if not (uses := query.shape.footprint.claims):
        return
    nodes = ledger.nodes
    if unusable := problem(ledger, query.shape):
        yield Verdict(
            Reason(f"of no use while {unusable}", ClusterEvent.STORAGE), ~nodes.everywhere()
        )
        return
    options: dict[str, list[Option]] = {}
    for claim in sorted((ledger.storage.claims[use.key] for use in uses), key=_size_of):
        if claim.bound:
            volume = ledger.storage.volumes[claim.spec.volume_name]
            text = f"out of reach of the volume of claim {claim.metadata.name}"
            passing = _reach_of(nodes, volume) & _zones_of(nodes, volume)
        else:
            options[claim.key] = _options_for(ledger, claim)
            text = f"where claim {claim.metadata.name} can get no volume"
            passing = np.logical_or.reduce([option.nodes for option in options[claim.key]])
        yield Verdict(Reason(text, ClusterEvent.STORAGE), passing)
    yield functools.partial(_choose, options)


def problem(ledger: Ledger, shape: Shape) -> str:
    """Why no node at all can mount the pod's claims. It is empty where some node might."""
    return next(filter(None, (_problem_with(ledger, use) for use in shape.footprint.claims)), "")


def _choose(options: dict[str, list[Option]], row: int) -> Reason | tuple[VolumeChoice, ...]:
    """Smaller claims choose first. Each takes the smallest volume left, or else a new one."""
    choices: list[VolumeChoice] = []
    for claim, of_claim in options.items():
        taken = {choice.volume for choice in choices if choice.volume}
        usable = (each for each in of_claim if each.nodes[row] and each.volume not in taken)
        if (option := next(usable, None)) is None:
            return TOO_FEW_VOLUMES
        choices.append(VolumeChoice(claim, option.volume))
    return tuple(choices)


def in_reach(ledger: Ledger, allocation: Allocation) -> bool:
    """Whether the volumes that its claims got in the end can be used on its node."""
    known, row = ledger.storage, ledger.nodes.row_of.get(allocation.node)
    claims = (known.claims[choice.claim] for choice in allocation.volume_choices)
    return row is not None and all(
        _reach_of(ledger.nodes, known.volumes[claim.spec.volume_name])[row] for claim in claims
    )


def _problem_with(ledger: Ledger, use: ClaimUse) -> str:
    claim = ledger.storage.claims.get(use.key)
    if claim is None:
        return f"claim {use.key} does not exist"
    owners = {owner.uid for owner in claim.metadata.owner_references if owner.controller}
    kind = ledger.storage.classes.get(storage.class_of(claim))
    diagnoses = kind and kind.volume_binding_mode == "WaitForFirstConsumer"
    if claim.metadata.deletion_timestamp:
        return f"claim {use.key} is being deleted"
    if use.owner_uid and use.owner_uid not in owners:
        return f"claim {use.key} was not made for this pod; delete it or rename the volume"
    if claim.status.phase == "Lost" or (
        claim.bound and claim.spec.volume_name not in ledger.storage.volumes
    ):
        return f"the volume {claim.spec.volume_name} of claim {use.key} does not exist"
    if not claim.bound and (claim.spec.volume_name or not diagnoses):
        return f"claim {use.key} is not bound to a volume yet"
    if "ReadWriteOncePod" in claim.spec.access_modes and use.key in ledger.by_claim:
        holder = min(allocation.key for allocation in ledger.by_claim[use.key].values())
        return f"claim {use.key} is ReadWriteOncePod, and pod {holder} uses it"
    return ""


def _options_for(ledger: Ledger, claim: Claim) -> list[Option]:
    nodes, volumes = ledger.nodes, ledger.storage.volumes
    promised_node = claim.metadata.annotations.get(storage.SELECTED_NODE)
    # Another pod that shares the claim may have chosen for it a moment ago.
    for allocation in ledger.by_claim[claim.key].values():
        chosen = dict(allocation.volume_choices).get(claim.key)
        if chosen in volumes:
            return [Option(chosen, _reach_of(nodes, volumes[chosen]))]
        if chosen == "":
            promised_node = allocation.node
    provisioned = _provisionable(ledger, claim)
    if promised_node:
        return [Option("", provisioned & nodes.only([promised_node]))]
    fitting = [volume for volume in volumes.values() if _could_serve(ledger, volume, claim)]
    reserved = [volume for volume in fitting if volume.spec.claim_ref]
    existing = sorted(reserved or fitting, key=lambda volume: (_capacity_of(volume), volume.key))
    return [*(Option(v.key, _reach_of(nodes, v)) for v in existing), Option("", provisioned)]


def _could_serve(ledger: Ledger, volume: Volume, claim: Claim) -> bool:
    owner, offered, wanted = volume.spec.claim_ref, volume.spec, claim.spec
    if owner and (
        (owner.name, owner.namespace) != (claim.metadata.name, claim.metadata.namespace)
        or owner.uid not in ("", claim.metadata.uid)
    ):
        return False
    if (
        storage.class_of(volume) != storage.class_of(claim)
        or volume.metadata.deletion_timestamp
        or _capacity_of(volume) < _size_of(claim)
        or offered.volume_mode != wanted.volume_mode
        or offered.volume_attributes_class_name != wanted.volume_attributes_class_name
    ):
        return False
    selector = wanted.selector.requirements if wanted.selector else ()
    return owner is not None or (
        volume.status.phase == "Available"
        and volume.key not in ledger.by_chosen_volume
        and selectors.matches(selector, volume.metadata.labels)
        and set(wanted.access_modes) <= set(offered.access_modes)
    )


def _provisionable(ledger: Ledger, claim: Claim) -> Mask:
    nodes = ledger.nodes
    kind = ledger.storage.classes[storage.class_of(claim)]
    if kind.provisioner == "kubernetes.io/no-provisioner":
        return ~nodes.everywhere()
    mask = nodes.memo(("topologies", kind.allowed_topologies), lambda: _allowed_by(nodes, kind))
    driver = ledger.storage.csi_drivers.get(kind.provisioner)
    if not driver or not driver.spec.storage_capacity:
        return mask
    roomy = ~nodes.everywhere()
    for report in ledger.storage.capacities.values():
        largest = report.maximum_volume_size or report.capacity or 0
        if (
            report.storage_class_name == kind.key
            and report.node_topology is not None
            and quantity.parse(largest) >= _size_of(claim)
        ):
            roomy |= nodes.matching(report.node_topology.requirements)
    return mask & roomy


def _allowed_by(nodes: NodeTable, kind: StorageClass) -> Mask:
    mask = nodes.everywhere() & (not kind.allowed_topologies)
    for term in kind.allowed_topologies:
        if labels := term.match_label_expressions:
            mask |= nodes.matching(tuple(Requirement(one.key, "In", one.values) for one in labels))
    return mask


def _reach_of(nodes: NodeTable, volume: Volume) -> Mask:
    return nodes.selected_by(volume.spec.node_affinity.required)


def _zones_of(nodes: NodeTable, volume: Volume) -> Mask:
    """A node without any zone label is taken to be in a cluster of one zone."""
    inside, zoned = nodes.everywhere(), ~nodes.everywhere()
    for key, stand_in in _ZONE_LABELS.items():
        zoned |= nodes.has_label(key)
        if value := volume.metadata.labels.get(key):
            zones = value.split("__")
            by_stand_in = ~nodes.has_label(key) & nodes.label(stand_in).among(zones)
            inside &= nodes.label(key).among(zones) | by_stand_in
    return inside | ~zoned


def _size_of(claim: Claim) -> int:
    return quantity.parse(claim.spec.resources.requests.get("storage", 0))


def _capacity_of(volume: Volume) -> int:
    return quantity.parse(volume.spec.capacity.get("storage", 0))
