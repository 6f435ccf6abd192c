"""Pods, as the planner sees them."""

import functools
import re
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from vgpu_api import selectors
from vgpu_api.asks import Ask
from vgpu_api.pods import NodeAffinity, Toleration
from vgpu_api.selectors import Requirements
from vgpu_api.slices import Load, Phases, Slices
from vgpu_operator.core.nodes import Gpu

Labels = Mapping[str, str]

TYPICAL_GPU_MIB = 2**15  # Only for comparing a percentage with an amount.
ANY_ADDRESS = "0.0.0.0"


class Value(msgspec.Struct, frozen=True, kw_only=True, cache_hash=True, gc=False):
    pass


class HostPort(NamedTuple):
    protocol: str
    port: int
    address: str


class ClaimUse(NamedTuple):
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
    term: PodTerm
    max_skew: int
    required: bool
    min_domains: int = 1
    honours_affinity: bool = True
    honours_taints: bool = False


class NodeRules(Value, frozen=True, kw_only=True):
    selector: Requirements = ()
    affinity: NodeAffinity = NodeAffinity()
    tolerations: tuple[Toleration, ...] = ()
    features: tuple[str, ...] = ()  # That the kubelet must declare.


class GpuRules(Value, frozen=True, kw_only=True):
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
    repels: tuple[PodTerm, ...] = ()
    leanings: tuple[PodTerm, ...] = ()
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
    attracts: tuple[PodTerm, ...] = ()
    spreads: tuple[Spread, ...] = ()

    @property
    def has_company_rules(self) -> bool:
        """Whether other pods can be in its way by more than the room that they take."""
        own = self.footprint
        return bool(self.attracts or self.spreads or own.repels or own.ports or own.claims)

    @property
    def shares_gpus(self) -> bool:
        return not all(ask.whole for ask in self.asks)

    @property
    def largest_ask(self) -> Ask:
        if len(self.asks) == 1:
            return self.asks[0]
        return max(self.asks, key=lambda ask: ask.gpus * ask.memory_on(TYPICAL_GPU_MIB))


class Tenure(Value, frozen=True, kw_only=True):
    """What a pod says of its queue, its gang and its rights."""

    queue: str = ""
    gang: str = ""
    gang_min: int = 0
    group: str = ""  # The object that can give its gang a size, a queue and a priority.
    controller: str = ""  # The UID of its Job, or the like. Only for a pod of a gang.
    priority: int = 0
    may_evict: bool = True
    protected: bool = False


class Pod(Value, frozen=True, kw_only=True):
    """A pod that waits for a node."""

    uid: str
    name: str
    shape: Shape
    tenure: Tenure = Tenure()
    created: int = 0
    with_env_from: tuple[str, ...] = ()  # Containers whose variables its Binding has to carry.

    @property
    def namespace(self) -> str:
        return self.shape.footprint.namespace

    @property
    def turn(self) -> tuple[int, str, str]:
        return self.created, self.name, self.uid


class VolumeChoice(NamedTuple):
    claim: str
    volume: str  # Empty where one is to be provisioned.


class Booking(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """What one pod holds on one node, from the moment that it is placed until it ends."""

    uid: str
    name: str
    node: str
    footprint: Footprint
    slices: Slices = {}
    loads: Mapping[str, Load] = {}
    gpu_rules: GpuRules = ANY_GPU  # Only for learning the mix after a restart.
    volume_choices: tuple[VolumeChoice, ...] = ()
    terminating: bool = False
    tentative: bool = False  # A hold or a fence: no pod is there.

    @property
    def key(self) -> str:
        return f"{self.footprint.namespace}/{self.name}"
