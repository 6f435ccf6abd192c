"""Who can read /metrics, by the chart's policies as the real API server stores them."""

import msgspec
import pytest

from tests.cli.installation import NAMESPACE, words
from vgpu_cli.doctor import installed, network
from vgpu_cli.doctor.network import Client, Policy

POLICIES = f"/apis/networking.k8s.io/v1/namespaces/{NAMESPACE}/networkpolicies"
PROMETHEUS = {"app.kubernetes.io/name": "prometheus"}


async def metrics(installation):
    _, found = await installation.doctor()
    return [each for each in found if each["check"] == "metrics"]


async def test_each_shut_out_prometheus_is_let_in_by_the_value_that_is_given(installation):
    for namespace in "monitoring", "stats":
        await installation.add_namespace(namespace)
    await installation.add_pod("monitoring/usual", PROMETHEUS, "10.1.0.1")
    assert [each["level"] for each in await metrics(installation)] == ["ok"]

    await installation.add_pod("stats/elsewhere", {"app": "prometheus"}, "10.1.0.2")
    await installation.add_pod("monitoring/on-a-host", PROMETHEUS, "10.0.0.7", hostNetwork=True)
    _, *shut_out = await metrics(installation)
    named = [each["message"].split()[-1] for each in shut_out]
    assert named == ["monitoring/on-a-host.", "stats/elsewhere."]

    await installation.upgrade(*(each["fix"].split("'")[-2] for each in shut_out))
    assert [each["level"] for each in await metrics(installation)] == ["ok"]


async def test_open_metrics_are_a_warning(installation):
    await installation.upgrade("monitoring.networkPolicy=false")
    assert "Any pod can read" in words(await metrics(installation), "warning")


@pytest.mark.parametrize(
    ("rule", "admitted"),
    [
        ({"from": [{"namespaceSelector": {}, "podSelector": {"matchLabels": PROMETHEUS}}]}, True),
        ({"from": [{"podSelector": {"matchLabels": PROMETHEUS}}]}, False),
        ({"from": [{"ipBlock": {"cidr": "10.0.0.0/8"}}]}, True),
        ({"from": [{"ipBlock": {"cidr": "10.0.0.0/8", "except": ["10.1.0.0/16"]}}]}, False),
        ({"from": [{"ipBlock": {"cidr": "fd00::/8"}}]}, False),
        ({"ports": [{"port": "http"}]}, True),
        ({"ports": [{"port": 8000, "endPort": 9000}]}, True),
        ({"ports": [{"port": 8080, "protocol": "UDP"}, {"port": 9090}]}, False),
    ],
)
async def test_a_policy_of_your_own_counts(cluster, rule, admitted):
    body = {"metadata": {"name": "own"}, "spec": {"podSelector": {}, "ingress": [rule]}}
    path = "/apis/networking.k8s.io/v1/namespaces/default/networkpolicies?dryRun=All"
    policy = msgspec.convert(await cluster.create(path, body), Policy)
    client = Client("10.1.0.2", "stats", {}, PROMETHEUS)
    assert network.reaches(client, [policy], {}, 8080, "http") is admitted


async def test_the_defaults_stop_a_tenant_and_neither_the_webhook_nor_the_probe(installation):
    kube = installation.cluster.kube
    agents, operator = await installed.agents(kube), await installed.operator(kube, NAMESPACE)
    policies = await kube.list(POLICIES, Policy)
    await installation.add_namespace("tenant", {"kubernetes.io/metadata.name": "monitoring"})
    labels = (await installation.cluster.get("/api/v1/namespaces/tenant"))["metadata"]["labels"]

    def ports_open_to(client, part):
        return [
            port["name"]
            for port in part.container["ports"]
            if network.reaches(client, policies, part.pod_labels, port["containerPort"], "")
        ]

    for disguise in PROMETHEUS, installed.labels("probe"):
        tenant = Client("10.1.0.3", "tenant", labels, disguise)
        assert (ports_open_to(tenant, agents), ports_open_to(tenant, operator)) == ([], ["webhook"])
    assert ports_open_to(Client("172.16.0.2"), operator) == ["webhook"]
    assert ports_open_to(Client("10.1.0.4", NAMESPACE), agents) == ["http"]
    # An operator of the release before, while it is replaced.
    assert network.reaches(Client("172.16.0.2"), policies, installed.labels("operator"), 9443, "")
