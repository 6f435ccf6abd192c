"""What the chart does for GKE, for OpenShift and for an upgrade."""

import subprocess

import pytest

from tests.support import chart

OPENSHIFT = "--api-versions=security.openshift.io/v1"


@pytest.mark.parametrize(
    ("settings", "port"), [((), 10250), (("operator.webhookPort=8443",), 8443)]
)
async def test_the_webhooks_port_is_one_value(settings, port):
    [operator] = await chart.objects("Deployment", *settings)
    [container] = operator["spec"]["template"]["spec"]["containers"]
    assert f"--webhook-port={port}" in container["args"]
    assert {"name": "webhook", "containerPort": port} in container["ports"]
    policy, _ = await chart.objects("NetworkPolicy", *settings)
    assert {"ports": [{"protocol": "TCP", "port": port}]} in policy["spec"]["ingress"]


@pytest.mark.parametrize(
    "setting",
    ["operator.webhookPort=8080", "monitoring.allowNamespaces={*}", "monitoring.allowCIDRs={::1}"],
)
async def test_the_schema_refuses_what_would_not_work(setting):
    with pytest.raises(subprocess.CalledProcessError):
        await chart.render(setting)


async def test_reused_values_which_lack_the_newer_keys_give_the_defaults():
    newer = [
        "agent.nodeSelector",
        "operator.webhookPort",
        "monitoring.networkPolicy",
        "monitoring.allowNamespaces",
        "monitoring.allowCIDRs",
    ]
    assert await chart.render(*(f"{key}=null" for key in newer)) == await chart.render()


async def test_on_openshift_only_the_daemonsets_get_an_scc_and_the_operator_names_no_user():
    roles = {each["metadata"]["name"]: each for each in await chart.objects("Role", OPENSHIFT)}
    granted = {
        binding["subjects"][0]["name"]: rule["resourceNames"]
        for binding in await chart.objects("RoleBinding", OPENSHIFT)
        for rule in roles[binding["roleRef"]["name"]]["rules"]
        if rule["verbs"] == ["use"]
    }
    assert granted == {"vgpu-agent": ["privileged"], "vgpu-preload": ["hostmount-anyuid"]}
    pods = [each["spec"]["template"]["spec"] for each in chart.plain_objects("DaemonSet")]
    assert {each["serviceAccountName"] for each in pods} == granted.keys()
    assert "runAsUser" not in str(chart.plain_objects("Deployment"))
    assert "securitycontextconstraints" not in await chart.render()
