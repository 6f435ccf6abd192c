"""`vgpu status` and `vgpu explain`."""

import json

import msgspec
import pytest
import yaml

from tests.support import builders
from tests.support.builders import pod
from vgpu_cli.views import yaml_output

DEPLOYMENT = b"""
apiVersion: v1
kind: Service
---
kind: Deployment
metadata: {name: web}
spec:
  template:
    metadata:
      labels:
    spec:
      containers:
      - {name: main, resources: {limits: {vgpu.io/memory: %s}}}
"""


@pytest.fixture
async def gpu(cluster):
    [gpu] = await cluster.add_node("n", 24_576)
    sick = builders.gpus("sick", 1000, healthy=False, reason="XID 79\x1b[2J")
    await cluster.add_node("sick", cards=sick)
    await cluster.submit(pod("holder", memory=12_000, cores=30), pod("waiter", memory=16_000))
    await cluster.bind("holder", "n", {"main": [{"gpu": gpu, "memoryMiB": 12_000, "cores": 30}]})
    return gpu


async def test_status_draws_each_gpu(cluster, gpu):
    code, output = await cluster.vgpu("status")
    assert code == 0
    assert "█████░░░░░ 12000/24576  ███░░░░░░░ 30%  default/holder (12000 MiB, 30%)" in output
    assert "GPU 0: XID 79\\x1b[2J" in output
    assert "1 pod waiting: default/waiter" in output
    [node] = yaml.safe_load((await cluster.vgpu("status", "n", "-n", "other", "-o", "yaml"))[1])[
        "nodes"
    ]
    assert [node["gpus"][0][key] for key in ("uuid", "bookedMemoryMiB", "holders")] == [
        gpu,
        12_000,
        [],
    ]


async def test_explain_agrees_with_the_operator_and_writes_nothing(cluster, proxy, gpu):
    _, output = await cluster.vgpu(
        "explain", "pod/waiter", "-o", "json", kubeconfig=proxy.kubeconfig
    )
    report = json.loads(output)
    assert proxy.writes == []
    assert [(each["name"], each["message"]) for each in report["nodes"]] == [
        ("n", "without enough GPU room (wants 16000 MiB; the best GPU has 12576 MiB free)"),
        ("sick", "not ready for slices: it has no healthy GPU"),
    ]
    assert "default/holder (12000 MiB, 30%)" in (await cluster.vgpu("explain", "waiter"))[1]
    assert "default/waiter: " in (await cluster.vgpu("explain", "waiter", "-nother", "-A"))[1]
    await cluster.start_operator()
    assert await cluster.waiting("waiter") == report["message"]


async def test_explain_takes_a_manifest_that_was_not_submitted(cluster, gpu):
    for memory, words in (
        (b"8Gi", f"default/web: Fits now, best on n with main: {gpu} (8192 MiB"),
        (b"80Gi", "Can never fit"),
        (b"8192", "Would be refused: container main: vgpu.io/memory is under 1 MiB"),
    ):
        assert words in (await cluster.vgpu("explain", "-f", "-", stdin=DEPLOYMENT % memory))[1]


@pytest.mark.parametrize(
    ("arguments", "stdin", "words"),
    [
        (["explain", "ghost"], b"", "there is no pod ghost in namespace default"),
        (["status", "ghost"], b"", "there is no VGPUNode ghost"),
        (["explain", "-f", "-"], b"kind: Service", "holds no Pod or pod template"),
        (["explain", "-f", "-"], b"a: [", "is not YAML or JSON"),
        (["explain", "-f", "-"], b"&loop [*loop, *loop]", "recursive"),
    ],
)
async def test_a_mistake_gets_one_clear_error(cluster, arguments, stdin, words):
    code, output = await cluster.vgpu(*arguments, stdin=stdin)
    assert (code, output[:7]) == (1, "error: ")
    assert words in output


async def test_a_published_fence_is_shown_and_keeps_other_pods_out(cluster, gpu):
    uid = (await cluster.pod("waiter"))["metadata"]["uid"]
    kept = {"main": [{"gpu": gpu, "memoryMiB": 16_000}]}
    fence = {"pod": "default/waiter", "uid": uid, "containers": kept}
    await cluster.set_status("n", usage={"fences": [fence]})
    _, explained = await cluster.vgpu("explain", "-f", "-", stdin=DEPLOYMENT % b"1Gi")
    assert "kept for pod default/waiter, which has waited long" in explained
    assert "fence for default/waiter (16000 MiB)" in explained


def test_yaml_is_written_as_the_library_writes_it():
    scalars = [1, 1.0, True, None, 1e-9, "1", "true", "", "a: b", "é\x1b", "a\nb", "long " * 40]
    report = [{"empty": [[], {}], "pair": (0, False), "1": {"all": scalars}}, scalars]
    assert yaml_output.encode(report) == msgspec.yaml.encode(report).decode()


async def test_each_pod_of_a_drafted_gang_has_its_own_place_and_verdicts(cluster):
    await cluster.add_node("large", 9000)
    await cluster.add_node("small", 2000)
    gang = {"labels": {"vgpu.io/gang": "g"}, "annotations": {"vgpu.io/gang-min": "3"}}
    drafts = [pod(f"g{n}", memory=mib, **gang) for n, mib in enumerate([4500, 4500, 2000])]
    _, output = await cluster.vgpu("explain", "-f-", "-ojson", stdin=json.dumps(drafts).encode())
    found = [(r["node"], sum(node["fits"] for node in r["nodes"])) for r in json.loads(output)]
    assert found == [("large", 1), ("large", 1), ("small", 2)]
