"""The rack or zone that a gang requires or prefers, in our words or in another project's."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from vgpu_api import names
from vgpu_api.errors import InvalidError, UnsupportedError
from vgpu_api.k8s.objects import Model
from vgpu_operator.core.model.pods import GangTopology

KUEUE = ("kueue.x-k8s.io/podset-required-topology", "kueue.x-k8s.io/podset-preferred-topology")
_OURS = (names.GANG_TOPOLOGY, names.GANG_TOPOLOGY_PREFERRED)
_KAI = ("kai.scheduler/topology-required-placement", "kai.scheduler/topology-preferred-placement")
_KOORDINATOR = "gang.scheduling.koordinator.sh/network-topology-spec"
KEYS = frozenset([*_OURS, *KUEUE, *_KAI, _KOORDINATOR])

_LABEL_KEY = re.compile(
    r"([a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
)
_KAIS_TOPOLOGY = "KAI's Topology"
_LONGEST_SPEC = 4096


class Level(NamedTuple):
    """One level that a pod, an owner or a PodGroup names."""

    source: str  # The key or the field.
    label: str
    is_required: bool
    named_in: str = ""  # Another project's object, in which this may be only a label's name.

    @property
    def may_be_a_name(self) -> bool:
        """With a prefix, as in topology.kubernetes.io/zone, it is surely a label's key."""
        return bool(self.named_in) and "/" not in self.label


class _Gather(Model, frozen=True):
    """One rule in Koordinator's annotation."""

    layer: str = ""
    strategy: str = ""
    pod_count_multiple: int = 0


class _Gathering(Model, frozen=True):
    """Koordinator's annotation."""

    gather_strategy: tuple[_Gather, ...] = ()


def of_levels(levels: Iterable[Level]) -> GangTopology | None:
    """Raises InvalidError unless they name at most one required label and one preferred."""
    found: dict[bool, Level] = {}
    for level in levels:
        if not _LABEL_KEY.fullmatch(level.label):
            raise InvalidError(
                f"{level.source} is {level.label[:40]!r}; write the key of a node label, such as "
                "topology.kubernetes.io/zone"
            )
        if (other := found.setdefault(level.is_required, level)).label != level.label:
            kind = "required" if level.is_required else "preferred"
            raise UnsupportedError(
                f"{other.source} names {other.label} and {level.source} names {level.label}, but "
                f"a gang has one {kind} level; keep one"
            )
    if not found:
        return None
    labels = {is_required: level.label for is_required, level in found.items()}
    return GangTopology(
        required=labels.get(True, ""),
        preferred=labels.get(False, ""),
        caveat=" ".join(_caveat(level) for level in found.values() if level.may_be_a_name),
    )


def in_our_words(topology: GangTopology) -> dict[str, str]:
    labels = zip(_OURS, (topology.required, topology.preferred), strict=True)
    return {key: label for key, label in labels if label}


def in_keys(keys: Mapping[str, str], of: str = "") -> Iterator[Level]:
    """`of` names the owner that has these keys."""
    for pair, named_in in (_OURS, ""), (KUEUE, ""), (_KAI, _KAIS_TOPOLOGY):
        for key, is_required in zip(pair, (True, False), strict=True):
            if label := keys.get(key, "").strip():
                yield Level(f"annotation {key}{of}", label, is_required, named_in)
    if spec := keys.get(_KOORDINATOR, "").strip():
        yield from _in_koordinators(f"annotation {_KOORDINATOR}{of}", spec)


def in_kais_constraint(constraint: Mapping[str, Any]) -> Iterator[Level]:
    for field, is_required in ("requiredTopologyLevel", True), ("preferredTopologyLevel", False):
        if label := constraint.get(field):
            yield Level(f"spec.topologyConstraint.{field}", str(label), is_required, _KAIS_TOPOLOGY)


def in_volcanos_topology(topology: Mapping[str, Any]) -> Iterator[Level]:
    """A tier's number names no label. Its name does, where Volcano found the tiers by labels."""
    if (name := topology.get("highestTierName")) and topology.get("highestTierAllowed") is None:
        source, is_hard = "spec.networkTopology.highestTierName", topology.get("mode") != "soft"
        yield Level(source, str(name), is_hard, "Volcano's HyperNodes")


def in_kubernetes_constraints(topology: Iterable[Mapping[str, Any]]) -> Iterator[Level]:
    source = "spec.schedulingConstraints.topology"
    return (Level(source, str(each.get("key", "")), True) for each in topology)


def _in_koordinators(source: str, text: str) -> Iterator[Level]:
    if len(text) > _LONGEST_SPEC:
        raise InvalidError(f"{source} is too long; keep to {_LONGEST_SPEC} characters")
    try:
        rules = msgspec.json.decode(text, type=_Gathering).gather_strategy
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise InvalidError(f"{source} cannot be read ({str(error)[:80]}); correct it") from None
    for rule in rules:
        if rule.pod_count_multiple > 1:
            raise UnsupportedError(
                f"{source} has podCountMultiple, which vgpu does not support; remove it"
            )
        if rule.strategy not in ("MustGather", "PreferGather"):
            raise InvalidError(
                f"{source} has strategy {rule.strategy[:40]!r}; write MustGather or PreferGather"
            )
        is_required = rule.strategy == "MustGather"
        if rule.layer == "NodeTopologyLayer":
            yield Level(source, "kubernetes.io/hostname", is_required)
        elif rule.layer != "ClusterTopologyLayer":
            yield Level(source, rule.layer, is_required, "Koordinator's ClusterNetworkTopology")


def _caveat(level: Level) -> str:
    return (
        f"vgpu does not read {level.named_in}, so it takes the level {level.label} for the key "
        "of a node label. If it is only a name there, write the label's key in its place."
    )
