"""The kinds of node that the autoscalers of these tests can add."""

from typing import NamedTuple

import msgspec

from tests.support import builders
from vgpu_api.autoscaling import Autoscaler, Autoscaling, NodeTemplate
from vgpu_cli.node_template import sources

GIB = 1024


class Kind(NamedTuple):
    template: NodeTemplate
    cpu: int = 64
    labels: tuple[tuple[str, str], ...] = ()

    @property
    def name(self):
        return self.template.name

    def cards(self, node):
        own = self.template
        return builders.gpus(node, *[own.memory_mib] * own.gpus, model=own.model, cost=own.cost)


# The T4s come with the least CPU, so an autoscaler that sees only totals likes them best.
T4 = Kind(sources.of_model("T4", 4, "", ""), cpu=16)
A100 = Kind(sources.of_model("A100-80GB", 2, "", ""), cpu=32)
H100 = Kind(sources.of_model("H100", 2, "fast", ""), cpu=64)
ALL = T4, A100, H100


def settings(kinds, autoscaler=Autoscaler.CLUSTER_AUTOSCALER):
    return Autoscaling(autoscaler, tuple(dict.fromkeys(kind.template for kind in kinds)))


def as_json(kinds, autoscaler=Autoscaler.CLUSTER_AUTOSCALER):
    return msgspec.json.encode(settings(kinds, autoscaler)).decode()
