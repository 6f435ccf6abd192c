"""What Kueue cannot do for slices is said by name."""

import pytest

from tests.cli.test_check_standing import run
from tests.controllers import cases, recipe
from tests.support import builders

TOPOLOGY, UNCOUNTED = "Kueue's topology mode", "counts no GPU for container main"
KUEUES = {"labels": cases.UNDER_KUEUE}
SHARE = {"vgpu.io/cores": "100"}


def in_topology_mode():
    flavor, *queues = recipe.queues()
    return [flavor | {"spec": {"topologyName": "racks"}}, *queues]


@pytest.mark.parametrize(
    ("inputs", "said"),
    [
        ([*recipe.queues(), cases.job(**KUEUES)], []),
        ([*in_topology_mode(), cases.job(**KUEUES)], [TOPOLOGY]),
        ([*in_topology_mode(), cases.job(), cases.job(1, {}, **KUEUES)], []),
        ([cases.job(1, SHARE, **KUEUES)], [UNCOUNTED]),
        ([cases.replicated("StatefulSet", 1, {"nvidia.com/gpumem": 900}, **KUEUES)], [UNCOUNTED]),
        ([cases.job(1, SHARE), cases.replicated("Deployment", 1, SHARE, **KUEUES)], []),
    ],
)
def test_check_warns_of_what_kueue_would_misplace_or_miscount(inputs, said):
    code, output = run(*inputs)
    assert (code, [words for words in (TOPOLOGY, UNCOUNTED) if words in output]) == (0, said)


def test_a_pod_that_kueue_pinned_to_a_full_node_names_the_topology_mode(plan):
    def admitted(name, **annotations):
        labels = {"kueue.x-k8s.io/local-queue-name": "team"}
        spec = {"nodeSelector": {"kubernetes.io/hostname": "a"}}
        return builders.pod(name, gpu=1, labels=labels, annotations=annotations, spec=spec)

    plan.add_node("a", 1000)
    plan.add_node("b", 1000)
    pinned = {"kueue.x-k8s.io/podset-unconstrained-topology": "true"}
    assert plan.place(admitted("first", **pinned))
    assert not plan.place(admitted("by-its-author"))
    assert TOPOLOGY not in plan.diagnoses["by-its-author"].message
    plan.terminate("by-its-author")
    assert not plan.place(admitted("second", **pinned))
    assert TOPOLOGY in plan.diagnoses["second"].message
