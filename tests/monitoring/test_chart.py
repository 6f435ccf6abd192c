"""What the chart ships for Prometheus and Grafana."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.monitoring import rendered
from tests.monitoring.rendered import FILES
from tests.support import chart

CASES = Path(__file__).with_name("rule_cases.yaml")
[ALERTS] = (
    group["rules"] for group in yaml.safe_load((FILES / "alerts.yaml").read_text())["groups"]
)
needs_promtool = pytest.mark.skipif(
    not (shutil.which("promtool") or os.environ.get("CI")),
    reason="needs promtool, which conda-forge's prometheus lacks and Debian's has",
)


@needs_promtool
def test_the_rules_pass_their_cases():
    subprocess.run(["promtool", "check", "rules", *FILES.glob("*.yaml")], check=True)
    subprocess.run(["promtool", "test", "rules", CASES], check=True)


@pytest.mark.parametrize("rule", ALERTS, ids=lambda rule: rule["alert"])
def test_an_alert_has_both_kinds_of_case_and_a_cure_with_no_blank(rule):
    queries = (
        q for case in yaml.safe_load(CASES.read_text())["tests"] for q in case["promql_expr_test"]
    )
    expected = [q.get("exp_samples") for q in queries if f'"{rule["alert"]}"' in q["expr"]]
    assert None in expected
    [firing, *_] = filter(None, expected)
    words = rule["annotations"]["summary"] + rule["annotations"]["description"]
    assert set(re.findall(r"\$labels\.(\w+)", words)) <= set(
        re.findall(r"(\w+)=", firing[0]["labels"])
    )


@pytest.mark.parametrize(("switch", "name"), [("rules", "alerts"), ("hamiSeries", "hami")])
async def test_each_switch_ships_its_plain_rule_file_alone(switch, name):
    [rule] = (await rendered.objects("monitoring.labels.release=p", switches=[switch])).values()
    assert rule["spec"] == yaml.safe_load((FILES / f"{name}.yaml").read_text())
    assert rule["metadata"]["labels"]["release"] == "p"


async def test_the_sidecar_gets_the_file_that_can_be_imported():
    objects = await rendered.objects(switches=["dashboard"])
    assert rendered.dashboard(objects) == json.loads((FILES / "dashboard.json").read_text())
    assert [each["metadata"]["labels"]["grafana_dashboard"] for each in objects.values()] == ["1"]


@pytest.mark.parametrize("name", ["vgpu-operator", "vgpu-agent"])
async def test_a_service_monitor_leads_to_the_port_of_the_metrics(plane, name):
    objects = await rendered.objects("monitoring.labels.release=p", switches=["serviceMonitor"])
    monitor, service = objects["ServiceMonitor", name], objects["Service", name]
    workloads = chart.plain_objects("Deployment", "DaemonSet")
    [pod] = (each["spec"]["template"] for each in workloads if each["metadata"]["name"] == name)
    assert monitor["metadata"]["labels"]["release"] == "p"
    assert monitor["spec"]["selector"]["matchLabels"] == service["metadata"]["labels"]
    assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
    [endpoint], [container] = monitor["spec"]["endpoints"], pod["spec"]["containers"]
    target = {each["name"]: each["targetPort"] for each in service["spec"]["ports"]}[
        endpoint["port"]
    ]
    number = {each["name"]: each["containerPort"] for each in container["ports"]}[target]
    assert f"--http-port={number}" in container["args"]
    service["metadata"]["namespace"] = "default"
    plane.kubectl("create", "--dry-run=server", "-f", "-", stdin=json.dumps(service))
