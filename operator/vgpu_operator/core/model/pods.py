"""Pods, as the planner sees them."""

import functools
import math
import re
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from vgpu_api.asks import Ask
from vgpu_api.k8s import selectors
from vgpu_api.k8s.pods import NodeAffinity, Toleration
from vgpu_api.k8s.selectors import Requirements
from vgpu_api.slices import Phases
from vgpu_operator.core.model.nodes import Gpu
from vgpu_operator.core.model.resource_claims import ClaimNeed, ClaimRef

Labels = Mapping[str, str]
Roles = tuple[tuple[str, int], ...]
"""A number of pods for each role in a gang."""

TYPICAL_GPU_MIB = 2**15  # Only for comparing a percentage with an amount.
PROTECTED_PRIORITY = 100  # From here up, KAI takes work to be non-preemptible.
ANY_ADDRESS = "0.0.0.0"


class Value(msgspec.Struct, frozen=True, kw_only=True, cache_hash=True, gc=False):
    """The base of the values that many pods share, and that serve as keys."""


class HostPort(NamedTuple):
    """A port that a pod takes on its node."""

    protocol: str
    port: int
    address: str


class ClaimUse(NamedTuple):
    """A PersistentVolumeClaim that a pod mounts."""

    key: str
    owner_uid: str = ""  # The pod that must own the claim of an ephemeral volume.


class PodTerm(Value, frozen=True, kw_only=True):
    """Some pods, and the nodes that share a label's value with theirs."""

    topology_key: str
    selector: Requirements
    namespaces: tuple[str, ...]
    namespace_selector: Requirements | None = None
    weight: int = 0  # Zero in a required term, and negative in a preference to stay away.

    def covers(self, namespace: str, namespace_labels: Labels) -> bool:
        return namespace in self.namespaces or (
            self.namespace_selector is not None
            and selectors.matches(self.namespace_selector, namespace_labels)
        )


class Spread(Value, frozen=True, kw_only=True):
    """A topology spread constraint."""

    term: PodTerm
    max_skew: int
    required: bool
    min_domains: int = 1
    honours_affinity: bool = True
    honours_taints: bool = False


class NodeRules(Value, frozen=True, kw_only=True):
    """What a pod requires of, or prefers in, the Node itself."""

    selector: Requirements = ()
    affinity: NodeAffinity = NodeAffinity()
    tolerations: tuple[Toleration, ...] = ()
    features: tuple[str, ...] = ()  # That the kubelet must declare.
    foreign_resources: tuple[str, ...] = ()  # The kubelet ignores those that the Node lacks.


class GpuRules(Value, frozen=True, kw_only=True):
    """The pool, the models and the UUIDs that a pod allows or rules out."""

    pool: str = ""
    models: tuple[str, ...] = ()
    not_models: tuple[str, ...] = ()
    uuids: frozenset[str] = frozenset()
    not_uuids: frozenset[str] = frozenset()

    @property
    def names_gpus(self) -> bool:
        return bool(self.uuids or self.not_uuids)

    def allows(self, gpu: Gpu) -> bool:
        uuid = gpu.uuid.casefold()
        return (
            (not self.uuids or uuid in self.uuids)
            and uuid not in self.not_uuids
            and self.pool in ("", gpu.pool)
            and self.allows_model(gpu.model)
        )

    def allows_model(self, model: str) -> bool:
        wanted = not self.models or _is_one_of(model, self.models)
        return wanted and not _is_one_of(model, self.not_models)


ANY_GPU = GpuRules()


@functools.lru_cache(maxsize=8192)
def _is_one_of(model: str, names: tuple[str, ...]) -> bool:
    return any(_is(model.casefold(), name) for name in names)


def _is(model: str, name: str) -> bool:
    """A name without a star matches whole words, so that A10 is no A100."""
    if "*" not in name:
        return frozenset() < _words(name) <= _words(model)
    # Not fnmatch, which compiles each pattern: a pod can have hundreds.
    first, *middle, last = name.split("*")
    rest = model[len(first) :]
    for part in filter(None, middle):
        _, found, rest = rest.partition(part)
        if not found:
            return False
    return model.startswith(first) and rest.endswith(last)


@functools.lru_cache(maxsize=8192)
def _words(name: str) -> frozenset[str]:
    return frozenset(re.findall(r"[^\W_]+", name.casefold()))


class Footprint(Value, frozen=True, kw_only=True):
    """What a pod means to its node and its neighbours, apart from its slices."""

    namespace: str = "default"
    labels: tuple[tuple[str, str], ...] = ()
    resources: tuple[tuple[str, int], ...] = ()
    ports: tuple[HostPort, ...] = ()
    claims: tuple[ClaimUse, ...] = ()
    anti_affinity: tuple[PodTerm, ...] = ()
    preferred_terms: tuple[PodTerm, ...] = ()
    grace_s: int = 30
    scopes: tuple[tuple[str, str], ...] = ()  # Those of ResourceQuotas that it is in, as labels.


class Shape(Value, frozen=True, kw_only=True):
    """Everything that decides where a pod fits. Pods of one shape fit in the same places."""

    footprint: Footprint = Footprint()
    asks: tuple[Ask, ...] = ()
    phases: Phases = ()
    gpu_rules: GpuRules = ANY_GPU
    spreads_gpus: bool = False
    needs_memory_cap: bool = False
    preload: bool = True  # False where it does without HAMi-core.
    needs_topology: str = ""  # nvlink or numa.
    node_rules: NodeRules = NodeRules()
    required_affinity: tuple[PodTerm, ...] = ()
    spreads: tuple[Spread, ...] = ()
    resource_claims: tuple[ClaimNeed, ...] = ()

    @property
    def required_terms(self) -> tuple[PodTerm, ...]:
        """All of its own terms that can rule out a node."""
        spreads = (spread.term for spread in self.spreads if spread.required)
        return *self.required_affinity, *self.footprint.anti_affinity, *spreads

    @property
    def unlabelled(self) -> "Shape":
        return _unlabelled(self) if self.footprint.labels else self

    @property
    def alone(self) -> "Shape":
        """The same without the rules that depend on other pods or on storage."""
        return _alone(self)

    @property
    def follows(self) -> bool:
        """Whether it can be placed only after the pod that asks for the GPUs of a shared claim."""
        return bool(self.resource_claims) and any(need.follows for need in self.resource_claims)

    @property
    def shares_gpus(self) -> bool:
        return not all(ask.whole for ask in self.asks)

    @property
    def largest_ask(self) -> Ask:
        if len(self.asks) == 1:
            return self.asks[0]
        return max(self.asks, key=lambda ask: ask.gpus * ask.memory_on(TYPICAL_GPU_MIB))


@functools.lru_cache(maxsize=4096)
def _unlabelled(shape: Shape) -> Shape:
    footprint = msgspec.structs.replace(shape.footprint, labels=())
    return msgspec.structs.replace(shape, footprint=footprint)


@functools.lru_cache(maxsize=4096)
def _alone(shape: Shape) -> Shape:
    footprint = Footprint(resources=shape.footprint.resources)
    needs = tuple(
        need if need.allocated is None else need._replace(gpus=()) for need in shape.resource_claims
    )
    return msgspec.structs.replace(
        shape, footprint=footprint, required_affinity=(), spreads=(), resource_claims=needs
    )


class MinResources(Value, frozen=True, kw_only=True):
    """What all the pods of a gang will need, including those that do not exist yet."""

    cpu: int = 0
    memory: int = 0
    gpus: int = 0
    gpu_mib: int = 0
    gpu_percent: int = 0


class GangTopology(Value, frozen=True, kw_only=True):
    """The keys of the node labels whose value a gang's pods must share, and would like to."""

    required: str = ""
    preferred: str = ""
    caveat: str = ""  # What its author should know of how another project's level was read.


class Membership(Value, frozen=True, kw_only=True):
    """What a pod and its owners say of its queue, its gang and its rights."""

    queue: str = ""
    optional_queue: str = ""  # Such as Kueue's. It counts only if we have a queue of that name.
    gang: str = ""
    gang_min: int = 0
    roles: Roles = ()
    role: str = ""
    wave_size: int = 0  # The most pods that its gang can have until it is bound, or else zero.
    min_resources: MinResources | None = None
    topology: GangTopology | None = None
    misfit_note: str = ""  # What to add to its reason where it does not fit.
    job_size: int = 0  # The pods that its Job runs at once. Only for a pod of a gang.
    group: str = ""  # The object that can give its gang a size, a queue and a priority.
    controller: str = ""  # The UID of its Job, or the like. Only for a pod of a gang.
    priority: int = 0
    priority_classes: tuple[str, ...] = ()  # The first that exists gives it another priority.
    may_evict: bool = True
    protected: bool = False
    protected_by_priority: bool = False  # Whether KAI's rule applies to it.
    never_borrows: bool = False  # Such pods together stay within their queue's guarantee.


class PendingPod(Value, frozen=True, kw_only=True):
    """A pod that waits for a node."""

    uid: str
    name: str
    shape: Shape
    membership: Membership = Membership()
    created: int = 0
    lineage: str = ""  # What it shares with the pods that it could replace. See `lineage_of`.
    succeeded_peers: int = 0  # As its Job counts them.
    with_env_from: tuple[str, ...] = ()  # Containers whose variables its Binding has to carry.
    replaces_idle: bool = False  # Whether it was made in place of a pod that was evicted as idle.
    claim_refs: tuple[ClaimRef, ...] = ()

    @property
    def namespace(self) -> str:
        return self.shape.footprint.namespace

    @property
    def order(self) -> tuple[int, str, str]:
        return self.created, self.name, self.uid

    @property
    def order_in_gang(self) -> tuple[float, bool, bool, int, str, str]:
        """A core is filled with the earliest wave, those without GPUs, and then the oldest."""
        wave = self.membership.wave_size or math.inf
        return wave, self.shape.follows, bool(self.shape.asks), *self.order
