"""What `vgpu doctor` says of the queues' guarantees."""

import msgspec
import pytest

from tests.support import builders
from vgpu_api.k8s.policies import VGPUQueue
from vgpu_api.vgpunodes import VGPUNode
from vgpu_cli.doctor import guarantees
from vgpu_operator.core.model.queue_tree import QueueTree
from vgpu_operator.parsing import policies

CLOSED = {"namespaces": ["team"]}
FINE = ["cover every guarantee"]
NODES = [
    builders.vgpunode("h100", builders.gpus("h100", 1, 1, cost=2), pool="h100"),
    builders.vgpunode("broken", builders.gpus("broken", 1, healthy=False), pool="h100"),
    builders.vgpunode("t4", builders.gpus("t4", 1, 1), pool="t4"),
    builders.vgpunode("plain", builders.gpus("plain", 1)),
]


def of(pool, amount):
    return CLOSED | {"pools": {pool: {"guaranteed": amount}}}


CASES = {
    "no guarantee": ({"a": {"limit": 100}}, []),
    "unnamed pools count as none": ({"a": CLOSED | {"guaranteed": 7}}, FINE),
    "too many in all": (
        {"a": CLOSED | {"guaranteed": 3}, "b": CLOSED | {"guaranteed": "4.5"}},
        ["7.5 GPUs, and those in service count as 7: b has 4.5, a has 3"],
    ),
    "a child's is not added": ({"a": of("h100", 4), "b": of("h100", 4) | {"parent": "a"}}, FINE),
    "one pool is short": (
        {"a": of("h100", 5), "b": of("t4", 2)},
        ["5 GPUs in pool h100, and those in service count as 4"],
    ),
    "a misspelt pool": ({"a": of("h10", 1)}, ["No node is in that pool"]),
    "a plain one beside pools": (
        {"a": of("h100", 1), "b": CLOSED | {"guaranteed": 4}},
        ["under spec.pools"],
    ),
    "an invalid queue": ({"a": of("t4", 1) | {"parent": "gone"}}, ["do not hold: a."]),
    "an open queue": ({"a": {"pools": {"t4": {"guaranteed": 1}}}, "b": {}}, ["queues: a."]),
    "an open child can claim its parent's": (
        {"a": {"guaranteed": 1}, "b": {"parent": "a"}, "c": CLOSED | {"parent": "a"}},
        ["queues: b."],
    ),
    "a parent closes its children": ({"a": of("t4", 1), "b": {"parent": "a"}}, FINE),
    "default is for everybody": ({"default": {"guaranteed": 1}}, FINE),
}


@pytest.mark.parametrize("case", CASES)
def test_guarantees_that_are_unmet_or_open_to_all_are_named(case):
    specs, expected = CASES[case]
    bodies = [{"metadata": {"name": name}, "spec": spec} for name, spec in specs.items()]
    tree = QueueTree(map(policies.queue, msgspec.convert(bodies, list[VGPUQueue])))
    found = guarantees.judge(tree, msgspec.convert(NODES, list[VGPUNode]))
    for finding, words in zip(found, expected, strict=True):
        assert words in f"{finding.message} {finding.fix}"
        assert finding.level == ("ok" if expected is FINE else "warning")
