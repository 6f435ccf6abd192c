"""`vgpu check --convert-queues`."""

import json

import pytest
import yaml
from typer.testing import CliRunner

from tests.support.cluster import eventually
from vgpu_api.client import paths
from vgpu_cli.main import app

KOORDINATOR = "quota.scheduling.koordinator.sh/"


def volcano(name="q", metadata=None, **spec):
    kind = {"apiVersion": "scheduling.volcano.sh/v1beta1", "kind": "Queue"}
    return kind | {"metadata": {"name": name, **(metadata or {})}, "spec": spec}


def kai(name="q", spec=None, **gpu):
    kind = {"apiVersion": "scheduling.run.ai/v2", "kind": "Queue", "metadata": {"name": name}}
    return kind | {"spec": {"resources": {"gpu": gpu}} | (spec or {})}


def elastic(name="q", labels=(), annotations=(), group="sigs.k8s.io", **spec):
    metadata = {
        "name": name,
        "namespace": "team",
        "labels": {KOORDINATOR + key: value for key, value in dict(labels).items()},
        "annotations": {KOORDINATOR + key: json.dumps(v) for key, v in dict(annotations).items()},
    }
    kind = {"apiVersion": f"scheduling.{group}/v1alpha1", "kind": "ElasticQuota"}
    return kind | {"metadata": metadata, "spec": spec}


def whole(count):
    return {"nvidia.com/gpu": count}


def convert(*objects, output="text"):
    arguments = ["check", "--convert-queues", "-o", output]
    return CliRunner().invoke(
        app, arguments, "".join(map(json.dumps, objects)), catch_exceptions=False
    )


def specs(result):
    return {each["metadata"]["name"]: each["spec"] for each in yaml.safe_load_all(result.stdout)}


CASES = {
    "Volcano's amounts": (
        volcano(
            weight=3, parent="root", reclaimable=True, deserved=whole(2), capability=whole("8")
        ),
        {"guaranteed": "2", "limit": "8", "weight": 3},
        [],
    ),
    "Volcano's guarantee above what is deserved": (
        volcano(deserved=whole(1), guarantee={"resource": whole(2)}),
        {"guaranteed": "2", "weight": 1},
        ["spec.guarantee is lent"],
    ),
    "Volcano's slices": (
        volcano(
            deserved={"volcano.sh/vgpu-cores": 150, "volcano.sh/vgpu-memory": 4000},
            capability={"volcano.sh/vgpu-number": 6},
        ),
        {"guaranteed": "1.5", "limit": "6", "weight": 1},
        ["vgpu-number counts slices", "vgpu-memory is not converted"],
    ),
    "Volcano's other fields": (
        volcano(
            metadata={"annotations": {"volcano.sh/hierarchy": "root/a"}},
            capability={"cpu": 4, **whole(0)},
            reclaimable=False,
            priority=5,
            affinity={"nodeGroupAffinity": {}},
        )
        | {"status": {"state": "Closed"}},
        {"guaranteed": "0", "limit": "0", "weight": 1},
        ["capability.cpu", "spec.weight", "reclaim", "priority", "affinity", "hierarchy", "state"],
    ),
    "KAI's fractions": (
        kai(quota=0.7, limit=-1, overQuotaWeight=2.5),
        {"guaranteed": "0.7", "weight": 2.5},
        [],
    ),
    "KAI's node pool": (
        kai(quota=4, limit=6, overQuotaWeight=1)
        | {"metadata": {"name": "q", "labels": {"kai.scheduler/node-pool": "H100"}}},
        {"pools": {"h100": {"guaranteed": "4"}}, "limit": "6", "weight": 1},
        ["its guarantee is in pool h100"],
    ),
    "KAI's unset fields are 0": (
        kai(quota=2),
        {"guaranteed": "0", "limit": "0", "weight": 0.001},
        ["KAI takes as 0", "overQuotaWeight", "guarantee of 2 became 0"],
    ),
    "KAI's unbounded quota under a limit": (
        kai(quota=-1, limit=4, overQuotaWeight=1),
        {"guaranteed": "4", "limit": "4", "weight": 1},
        [],
    ),
    "KAI's other fields": (
        kai(spec={"priority": 7, "reclaimMinRuntime": "5m"}, quota=-1, limit=-1, overQuotaWeight=1),
        {"guaranteed": "0", "weight": 1, "minRuntime": "5m"},
        ["gpu.quota is not converted", "spec.reclaimMinRuntime became minRuntime", "spec.priority"],
    ),
    "KAI's two minimum run times are one": (
        kai(
            spec={"preemptMinRuntime": "90s", "reclaimMinRuntime": "1m30s"},
            limit=1,
            overQuotaWeight=1,
        ),
        {"guaranteed": "0", "limit": "1", "weight": 1, "minRuntime": "1m30s"},
        [],
    ),
    "The longer of KAI's minimum run times holds": (
        kai(
            spec={"preemptMinRuntime": "1.5h", "reclaimMinRuntime": "0s"},
            limit=1,
            overQuotaWeight=1,
        ),
        {"guaranteed": "0", "limit": "1", "weight": 1, "minRuntime": "1h30m"},
        ["spec.preemptMinRuntime became minRuntime"],
    ),
    "Koordinator's weight is its max": (
        elastic(min={"koordinator.sh/gpu-memory-ratio": 250}, max=whole(6)),
        {"guaranteed": "2.5", "limit": "6", "weight": 6},
        [],
    ),
    "Koordinator's namespaces restrict nobody": (
        elastic(
            labels={"parent": "koordinator-root-quota", "allow-lent-resource": "false"},
            annotations={"namespaces": ["a", "b"], "shared-weight": whole("2"), "runtime": {}},
            max={"koordinator.sh/gpu-core": 100, "koordinator.sh/gpu-memory-ratio": 400},
        ),
        {"guaranteed": "0", "limit": "4", "weight": 2},
        ["gpu-core is not", "kubectl label namespace a b vgpu.io/queue=q", "allow-lent-resource"],
    ),
    "a huge max": (
        elastic(max=whole("9223372036854775807")),
        {"guaranteed": "0", "limit": "1152921504606847", "weight": 1_000_000},
        ["weight is lowered"],
    ),
    "scheduler-plugins' quota is its namespace's": (
        elastic(group="x-k8s.io", min=whole(1), max=whole(2)),
        {"guaranteed": "1", "limit": "2", "weight": 1, "namespaces": ["team"]},
        ["kubectl label namespace team"],
    ),
}
TREE = [
    kai("company", quota=-1, limit=-1),
    kai("lab", {"parentQueue": "company"}, quota=4, limit=-1),
    kai("y", {"parentQueue": "lab"}, quota=6, limit=-1),
    kai("010", {"parentQueue": "lab"}, quota=2, limit=-1),
    volcano("root"),
    elastic("koordinator-default-quota", max=whole(1)),
    elastic("parent", {"is-parent": "true"}, min=whole(2)),
    elastic("child", {"parent": "parent"}, min=whole(1)),
]


@pytest.mark.parametrize("case", CASES)
def test_each_field_is_converted_or_named(case):
    source, spec, remarks = CASES[case]
    result = convert(source)
    assert (result.exit_code, specs(result)) == (0, {"q": spec})
    for note, words in zip(result.stderr.splitlines(), remarks, strict=True):
        assert words in note


def test_guarantees_are_made_to_add_up():
    found = {name: spec["guaranteed"] for name, spec in specs(convert(*TREE)).items()}
    kais = {"company": "4", "lab": "4", "y": "3", "010": "1"}
    assert found == kais | {"default": "0", "parent": "2", "child": "1"}


@pytest.mark.parametrize(
    ("broken", "words"),
    [
        (volcano("good"), "also named good"),
        (volcano(parent="q"), "cannot be its parent"),
        (volcano("No Name"), "no valid name"),
        (volcano(capability=whole("many")), "is not a quantity"),
        (volcano(weight="1"), "weight"),
        (kai(limit=-2), "write -1"),
        (elastic(annotations={"namespaces": "a"}), "namespaces is malformed"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_queue_that_cannot_be_converted_fails_the_run_and_hides_no_other(broken, words):
    result = convert(kai("good", quota=1, limit=1), broken)
    assert (result.exit_code, list(specs(result))) == (1, ["good"])
    assert words in result.stderr.partition("error: ")[2]


async def test_the_api_server_accepts_what_is_printed_and_the_operator_finds_it_valid(cluster):
    singles = [
        source | {"metadata": source["metadata"] | {"name": f"q{number}"}}
        for number, (source, _, _) in enumerate(CASES.values())
    ]
    for output, objects in ("yaml", TREE), ("json", singles):
        printed = convert(*objects, output=output).stdout
        cluster.plane.kubectl("apply", "--validate=strict", "-f-", stdin=printed)
    await cluster.start_operator()

    async def verdicts():
        queues = await cluster.kube.list(paths.VGPUQUEUES, dict)
        return all("status" in each for each in queues) and [q["status"]["valid"] for q in queues]

    assert await eventually(verdicts) == ["True"] * (len(TREE) - 1 + len(singles))
