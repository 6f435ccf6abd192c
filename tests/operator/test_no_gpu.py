"""A pod that asks for no GPU sees none, where its namespace is adopted or tied to a queue."""

import pytest

from tests.support import chart
from tests.support.builders import container, pod
from tests.support.cluster import eventually
from tests.support.webhook import PLAIN, dry_run, namespace_labels
from vgpu_api.client import paths
from vgpu_api.errors import InvalidError
from vgpu_operator.webhook.defaulting import hide_gpus

PRIVILEGED = {"securityContext": {"privileged": True}}
OUT = {"vgpu.io/adopt": "false"}


def showing(value):
    return {"env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": value}]}


def asking(resource, amount=1):
    return container() | {"resources": {"limits": {resource: str(amount)}}}


def plain(*containers, spec=None, **keys):
    return pod("p", *containers, spec=PLAIN | (spec or {}), **keys)


def shown(stored, kinds=("initContainers", "containers")):
    """Each container's NVIDIA_VISIBLE_DEVICES, or None."""
    return [
        {entry["name"]: entry["value"] for entry in each.get("env", ())}.get(
            "NVIDIA_VISIBLE_DEVICES"
        )
        for kind in kinds
        for each in stored["spec"].get(kind, ())
    ]


@pytest.fixture
async def label(cluster):
    async with namespace_labels(cluster) as label:
        yield label


async def until_shown(cluster, value):
    async def check():
        return shown(await dry_run(cluster, plain())) == [value]

    await eventually(check)


@pytest.mark.parametrize(
    ("adopt", "steps"),
    [
        ("labelled", [({"adopt": "true"}, "void"), ({}, None), ({"queue": "q"}, "void")]),
        ("everywhere", [({}, "void"), ({"adopt": "false"}, None), ({"queue": "q"}, "void")]),
        ("never", [({"queue": "q"}, "void"), ({"adopt": "true"}, None)]),
    ],
)
async def test_the_namespaces_labels_decide_whether_gpus_are_hidden(
    cluster, start_webhook, label, adopt, steps
):
    await start_webhook(values=[f"adopt={adopt}"])
    for labels, value in steps:
        await label(**labels)
        await until_shown(cluster, value)


async def test_only_what_asks_nobody_for_a_gpu_is_hidden(cluster, start_webhook, label):
    await label(adopt="true")
    await start_webhook(values=[r"dialects.resourceAliases.example\.com/card=nvidia.com/gpu"])
    await until_shown(cluster, "void")
    kai = {"labels": OUT, "annotations": {"gpu-fraction": "0.5"}}
    claims = {"resourceClaims": [{"name": "gpu", "resourceClaimName": "gpu"}]}
    cases = {
        "envFrom": (plain(container() | {"envFrom": [{"secretRef": {"name": "s"}}]}), ["void"]),
        "its own all": (plain(container() | showing("all")), ["void"]),
        "its own none": (plain(container() | showing("none")), ["none"]),
        "not adopted itself": (plain(labels=OUT), ["void"]),
        "privileged": (plain(container() | PRIVILEGED | showing("all")), ["all"]),
        "beside it": (plain(container() | PRIVILEGED, init=[container("init")]), ["void", None]),
        "translated": (plain(asking("nvidia.com/gpu")), [None]),
        "NVIDIA's plugin": (plain(asking("nvidia.com/gpu"), labels=OUT), [None]),
        "MIG": (plain(asking("nvidia.com/mig-1g.5gb"), labels=OUT), [None]),
        "an alias": (plain(asking("example.com/card"), labels=OUT), [None]),
        "no dialect of ours": (plain(asking("aliyun.com/gpu-mem")), [None]),
        "zero of them": (plain(asking("nvidia.com/gpu", 0), labels=OUT), ["void"]),
        "our mark": (plain(asking("nvidia.com/gpu.sliced"), labels=OUT), ["void"]),
        "another device": (plain(asking("rdma/hca")), ["void"]),
        "KAI": (plain(spec={"schedulerName": "kai-scheduler"}, **kai), [None]),
        "KAI's words without KAI": (plain(**kai), ["void"]),
    }
    # Before 1.34 the API server drops the field.
    if "resourceClaims" in (await dry_run(cluster, plain(spec=claims)))["spec"]:
        cases["claims"] = plain(spec=claims), [None]
    found = {case: shown(await dry_run(cluster, manifest)) for case, (manifest, _) in cases.items()}
    assert found == {case: expected for case, (_, expected) in cases.items()}

    [created] = await cluster.submit(plain())
    assert created["spec"]["schedulerName"] == "default-scheduler"
    debug = [{"name": "a", "image": "cuda"}, {"name": "b", "image": "cuda"} | PRIVILEGED]
    path = f"{paths.pod('default', 'p')}/ephemeralcontainers"
    await cluster.kube.patch(path, {"spec": {"ephemeralContainers": debug}})
    assert shown(await cluster.pod("p"), ["ephemeralContainers"]) == ["void", None]


async def test_an_outage_lets_such_a_pod_in(cluster, start_webhook, label):
    await label(adopt="true", queue="q")
    operator = await start_webhook()
    await until_shown(cluster, "void")
    await operator.stop(kill=True)
    assert shown(await dry_run(cluster, plain())) == [None]
    [configuration] = chart.plain_objects("MutatingWebhookConfiguration")
    hiding = [each for each in configuration["webhooks"] if ".no-gpu." in each["name"]]
    assert [each["timeoutSeconds"] for each in hiding] == [1, 1]


def test_a_value_that_is_replaced_gets_one_warning():
    manifest = plain(container() | showing("all"))
    [warning] = hide_gpus(manifest)
    assert "add vgpu.io/gpu to its limits" in warning
    assert hide_gpus(manifest) == []
    assert manifest["spec"]["containers"][0]["env"] == showing("void")["env"]


def test_only_a_privileged_pod_may_take_gpus_by_an_annotation():
    annotations = {"nvidia.cdi.k8s.io/container.main": "management.nvidia.com/gpu=all"}
    hide_gpus(plain(container() | PRIVILEGED, container("helper"), annotations=annotations))
    with pytest.raises(InvalidError, match="would add GPUs"):
        hide_gpus(plain(annotations=annotations))
