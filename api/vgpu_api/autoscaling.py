"""The kinds of node that an autoscaler can add, and the words in which we speak to it."""

import collections
import enum
import re
from typing import Annotated

import msgspec

from vgpu_api import names, yaml_values
from vgpu_api.asks import MAX_GPUS, MAX_MEMORY_MIB
from vgpu_api.errors import InvalidError
from vgpu_api.k8s.objects import Taint
from vgpu_api.vgpunodes import DEFAULT_SLOTS

TEMPLATE = "vgpu.io/node-template"  # A node's label.
STARTED = "vgpu.io/started"  # The label of a node that has been ready for slices.
KEPT = "vgpu.io/kept"  # A node's annotation, which says why the autoscaler may not remove it.
# Cluster Autoscaler reads only the key. A harder effect would keep the driver's installer away.
STARTING = Taint("startup-taint.cluster-autoscaler.kubernetes.io/vgpu", "PreferNoSchedule")
SPARE = Taint("vgpu.io/spare", "PreferNoSchedule")

STAND_INS = "vgpu-stand-ins"  # Their namespace, and the name of a scheduler that does not exist.
STAND_IN_FOR = "vgpu.io/stand-in-for"
STAND_IN_GROUP = "vgpu.io/stand-in-group"

_LONGEST_LABEL = 63
_LabelValue = Annotated[
    str,
    msgspec.Meta(
        pattern=r"\A[A-Za-z0-9]([A-Za-z0-9_.-]*[A-Za-z0-9])?\Z", max_length=_LONGEST_LABEL
    ),
]
_Mib = Annotated[int, msgspec.Meta(le=MAX_MEMORY_MIB)]


class Autoscaler(enum.StrEnum):
    """The programs that we can steer."""

    CLUSTER_AUTOSCALER = "cluster-autoscaler"
    KARPENTER = "karpenter"

    @property
    def keeping_annotation(self) -> str:
        """It removes no node on which this is "true"."""
        if self is Autoscaler.KARPENTER:
            return "karpenter.sh/do-not-disrupt"
        return "cluster-autoscaler.kubernetes.io/scale-down-disabled"


class NodeTemplate(
    msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True
):
    """The GPUs of one kind of node, as its VGPUNode will list them. All of them are alike."""

    name: _LabelValue
    model: str
    gpus: Annotated[int, msgspec.Meta(ge=1, le=MAX_GPUS)]
    memory_mib: Annotated[_Mib, msgspec.Meta(ge=1)] = msgspec.field(name="memoryMiB")
    max_slice_mib: Annotated[_Mib, msgspec.Meta(ge=0)] = msgspec.field(
        default=0, name="maxSliceMiB"
    )
    slots: Annotated[int, msgspec.Meta(ge=1, le=10_000)] = DEFAULT_SLOTS
    cost: Annotated[float, msgspec.Meta(gt=0, le=10**6)] = 1.0
    pool: str = ""

    @property
    def size_mib(self) -> int:
        """What 100 percent of a GPU is."""
        return self.max_slice_mib or self.memory_mib

    @property
    def capacity(self) -> dict[str, str]:
        return {
            names.GPU: str(self.gpus * self.slots),
            names.MEMORY: f"{self.gpus * self.memory_mib}Mi",
            names.MEMORY_PERCENT: str(self.gpus * round(100 * self.memory_mib / self.size_mib)),
            names.CORES: str(self.gpus * 100),
        }

    def describes(self, models: list[str], pool: str) -> bool:
        """`models` has one entry for each GPU of a node."""
        return (models, pool) == ([self.model] * self.gpus, self.pool)


class Autoscaling(msgspec.Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    """The chart's value of this name. Without a template, it is off."""

    autoscaler: Autoscaler = Autoscaler.CLUSTER_AUTOSCALER
    node_templates: Annotated[tuple[NodeTemplate, ...], msgspec.Meta(max_length=256)] = ()

    def __bool__(self) -> bool:
        return bool(self.node_templates)


OFF = Autoscaling()


def name_for(model: str, gpus: int, pool: str) -> str:
    words = re.findall(r"[a-z0-9]+", f"{model} {pool}".lower())
    telling = (word for word in words if word not in ("nvidia", "tesla", "geforce"))
    return f"{gpus}x{'-'.join(telling)}"[:_LONGEST_LABEL].rstrip("-")


class _ChartValues(msgspec.Struct, frozen=True):
    """The setting under its key, as `vgpu node-template` prints it."""

    autoscaling: Autoscaling


def parse(text: str) -> Autoscaling:
    cure = "vgpu node-template --for chart prints a value to start from"
    try:
        if re.search("^autoscaling:", text, re.MULTILINE):
            settings = yaml_values.read(text, _ChartValues).autoscaling
        else:
            settings = yaml_values.read(text, Autoscaling)
    except InvalidError as error:
        raise InvalidError(f"cannot use --autoscaling: {error}; {cure}") from None
    for name, count in collections.Counter(t.name for t in settings.node_templates).items():
        if count > 1:
            raise InvalidError(f"--autoscaling has {count} templates named {name}; keep one")
    return settings
