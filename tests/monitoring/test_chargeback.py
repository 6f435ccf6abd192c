"""The documented query for a month's GPU-hours, on Prometheus's own engine."""

import re
import subprocess

import yaml

from tests.monitoring.test_chart import needs_promtool
from tests.support.chart import REPO

[QUERY] = re.findall(
    r"## Chargeback.*?```promql\n(.*?)\n```", (REPO / "docs/monitoring.md").read_text(), re.DOTALL
)


@needs_promtool
def test_a_months_gpu_hours_outlast_restarts_and_new_pods(tmp_path):
    def series(node, pod, queue, values):
        labels = f'node="{node}",pod="{pod}",queue="{queue}",model="T4"'
        return {"series": f"vgpu_queue_gpu_seconds_total{{{labels}}}", "values": values}

    inputs = [
        # One GPU for 100 hours, and for 200 more after the agent's restart.
        series("n", "old", "a", "0 0 0+3600x100 0+3600x200 720000x500"),
        # Two GPUs for 50 hours under each of two pods of another node's agent.
        series("m", "old", "a", "0 0 0+7200x50 360000 stale"),
        series("m", "new", "a", "_x100 0+7200x50 360000x700"),
        series("n", "old", "b", "0 0 0+1800x10 18000x800"),
    ]
    expected = [
        {"labels": f'{{queue="{queue}",model="T4"}}', "value": hours}
        for queue, hours in (("a", 500), ("b", 5))
    ]
    check = {"expr": f"round({QUERY}, 5)", "eval_time": "30d", "exp_samples": expected}
    case = {"interval": "1h", "input_series": inputs, "promql_expr_test": [check]}
    (tmp_path / "case.yaml").write_text(yaml.dump({"evaluation_interval": "1d", "tests": [case]}))
    subprocess.run(["promtool", "test", "rules", tmp_path / "case.yaml"], check=True)
