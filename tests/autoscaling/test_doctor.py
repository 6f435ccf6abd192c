"""What `vgpu doctor` finds beside an autoscaler."""

import pytest

from tests.autoscaling import kinds
from tests.autoscaling.kinds import A100, T4
from tests.cli.installation import Installation
from vgpu_api import autoscaling, names
from vgpu_cli.doctor import autoscalers, nodes

_SYSTEM = "namespaces/kube-system"


@pytest.fixture
async def installation(cluster):
    """Cluster Autoscaler seems to run, with two flags that shut us out."""
    flags = ["--bypassed-scheduler-names=default-scheduler,vgpu", "--allowed-scheduler-names=vgpu"]
    container = {"name": "main", "image": "cluster-autoscaler:v1", "command": ["run", *flags]}
    template = {"metadata": {"labels": {"a": "b"}}, "spec": {"containers": [container]}}
    spec = {"replicas": 0, "selector": {"matchLabels": {"a": "b"}}, "template": template}
    made = {
        f"/api/v1/{_SYSTEM}/configmaps": {},
        f"/apis/apps/v1/{_SYSTEM}/deployments": {"spec": spec},
    }
    for path, body in made.items():
        await cluster.create(path, body | {"metadata": {"name": "cluster-autoscaler-status"}})
    async with Installation.of(cluster) as installation:
        await installation.add_namespace(autoscaling.STAND_INS)
        yield installation
    for path in made:
        await cluster.delete(f"{path}/cluster-autoscaler-status")


async def test_doctor_finds_each_set_up_that_misleads_the_autoscaler(cluster, installation):
    async def add(name, kind, labels, **more):
        labels = {names.ENABLED: "true", **labels}
        await cluster.add_node(name, cards=kind.cards(name), labels=labels, **more)

    async def found():
        findings = autoscalers.check(cluster.kube, nodes.survey(cluster.kube))
        return [(f"{each.message} {each.fix}", each.nodes) async for each in findings]

    def has(findings, expected):
        assert len(findings) == len(expected), findings
        for (said, where), (words, wanted) in zip(findings, expected, strict=True):
            assert (words in said, where) == (True, wanted), said

    ours, clouds = {autoscaling.TEMPLATE: A100.name}, {"k8s.amazonaws.com/accelerator": "a100"}
    await add("good", A100, ours)
    await add("labelled", A100, ours | clouds)
    await add("wrong", T4, ours)
    taints = [{"key": autoscaling.STARTING.key, "effect": "PreferNoSchedule"}]
    await add("unlabelled", A100, {}, spec={"taints": taints})
    broken = "kubectl label node NODE k8s.amazonaws.com/accelerator-", ["labelled"]
    bypassed = "out of its --bypassed-scheduler-names", []
    has(
        await found(),
        [
            ("set autoscaling.nodeTemplates", []),
            ("kubectl taint", ["unlabelled"]),
            broken,
            bypassed,
        ],
    )

    value = kinds.as_json([A100], autoscaling.Autoscaler.KARPENTER)
    await installation.upgrade(f"--set-json=autoscaling={value}")
    has(
        await found(),
        [
            ("autoscaling.autoscaler=cluster-autoscaler", []),
            broken,
            bypassed,
            ("Add vgpu-stand-ins to its --allowed-scheduler-names", []),
            ("vgpu node-template wrong --for chart", ["wrong"]),
            ("lacks the label", ["unlabelled"]),
        ],
    )
