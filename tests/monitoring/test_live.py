"""Every query that we ship, against a real Prometheus that scrapes the demo cluster."""

import asyncio
import functools
import json
import re
import time

import pytest

from tests.monitoring.rendered import FILES
from tests.monitoring.test_chargeback import QUERY
from tests.support.builders import MIB
from tests.support.chart import REPO
from tests.support.cluster import eventually

A100, T4, RTX, L4 = (mib * MIB for mib in (81_400, 14_912, 24_564, 23_034))
BOOKABLE = 3 * A100 + 2 * T4 + RTX + 3 * L4 + 10_000 * MIB
# The gang, renderer, llm, search and the notebooks.
DEMO_BOOKED = 2 * A100 + RTX // 2 + (48 + 12 + 4 * 4) * 1024 * MIB
GREEDY_BOOKED, GREEDY_USED = 2 * 1000 * MIB, 2 * 1200 * MIB
BOOKED = DEMO_BOOKED + GREEDY_BOOKED
CORES = 200 + 50 + 60 + 20 + 2 * 10
CONTAINERS = 2 + 1 + 1 + 2 + 4 + 2


class Within:
    """For what depends on timing."""

    def __init__(self, above, at_most):
        self.above, self.at_most = above, at_most

    def __eq__(self, value):
        return self.above < value <= self.at_most

    def __repr__(self):
        return f"over {self.above} and at most {self.at_most}"


def everywhere(value):
    return value, value


# For each query of a panel, the sum of its series: for all, and for the node n and namespace ml.
PANELS = {
    "Leaders": [everywhere(2)],  # The one leader, scraped twice.
    "Ready nodes": [(5, 1)],
    "GPUs": [(10, 3)],
    "Unhealthy GPUs": [(1, 1)],
    "Memory booked": [(pytest.approx(BOOKED / BOOKABLE), pytest.approx(GREEDY_BOOKED / (3 * L4)))],
    "Compute booked": [(pytest.approx(CORES / 10), pytest.approx(20 / 3))],
    "Waiting pods": [everywhere(1)],
    "Longest wait": [everywhere(Within(0, 900))],
    "Alerts": [everywhere(4)],
    "Node problems": [(1, 1)],
    "Outside their slices": [(1, 1)],
    "Memory": [(BOOKABLE, 3 * L4), (BOOKED, GREEDY_BOOKED), everywhere(GREEDY_USED), (0, 0)],
    "Compute": [(CORES / 100, 0.2), everywhere(0.5)],
    "Enforcement": [(4, 1)],
    "Each GPU": [
        (9, 3),
        (8, 2),
        (CONTAINERS, 2),
        (BOOKABLE, 3 * L4),
        (BOOKED, GREEDY_BOOKED),
        everywhere(GREEDY_USED),
        (CORES, 20),
        everywhere(0.5),
    ],
    "Memory booked by namespace": [(BOOKED, GREEDY_BOOKED)],
    "GPUs charged by namespace": [(Within(0, 6), Within(0, 0.21))],
    "ResourceQuotas": [everywhere(0.25)],
    "Memory used, of the slice": [everywhere(2.4)],
    "Compute used, of the GPU": [everywhere(0.5)],
    # Used by lab, research and default; guaranteed to lab, research and pooled; students' limit.
    "Queues": [
        everywhere(pytest.approx(2 + 2 + 2.6, abs=0.1)),
        everywhere(3 + 2 + 1),
        everywhere(2),
    ],
    "Waiting, by reason": [everywhere(1)],
    "Longest wait, by reason": [everywhere(Within(0, 900))],
    "Attempts": [everywhere(Within(0, 10))],
    "Latency": [everywhere(Within(0, 60)), everywhere(Within(0, 10))],
    "Evictions": [everywhere(Within(0, 1))],
    "Throttling": [everywhere(0)],
    "Queues, by pool": [
        everywhere(pytest.approx(2 + 2 + 2.6, abs=0.1)),
        everywhere(3 + 2 + 1),
        everywhere(2),
    ],
    "GPU-hours by queue and model": [(Within(0, 3), Within(0, 0.1))],
    "GPUs charged by queue": [(Within(0, 6), Within(0, 0.21))],
    "GPUs charged by model": [(Within(0, 6), Within(0, 0.21))],
    "Idlest pods": [(Within(0, 9 * 900), None)],  # The one pod of ml works.
    # The demo's pods have no processes here. The init container of search has ended.
    "Memory that was never used": [(DEMO_BOOKED - 2 * 1024 * MIB, 0)],
}
QUERYING = [
    p for p in json.loads((FILES / "dashboard.json").read_text())["panels"] if "targets" in p
]


async def comes_to(prometheus, query, summarise, expected):
    """Waits for the next scrapes and evaluations, and returns the series."""
    deadline = time.monotonic() + 20
    while True:
        series = await prometheus.query(query)
        found = summarise(series) if series else "no data"
        if (series and found == expected) or time.monotonic() > deadline:
            assert series, f"no data for {query}"
            assert found == expected, query
            return series
        await asyncio.sleep(0.2)


async def has_no_data(prometheus, query):
    return not await prometheus.query(query)


def total(series):
    return sum(value for _, value in series)


@pytest.mark.parametrize("panel", QUERYING, ids=lambda panel: panel["title"])
async def test_a_panel_shows_what_is_in_the_cluster(watched, panel):
    for target, sums in zip(panel["targets"], PANELS[panel["title"]], strict=True):
        for (node, namespace), expected in zip([(".*", ".*"), ("n", "ml")], sums, strict=True):
            query = target["expr"].replace("$node", node).replace("$namespace", namespace)
            query = re.sub(r"\$__(rate_interval|range)", "10m", query)
            if expected is None:
                await eventually(functools.partial(has_no_data, watched.prometheus, query))
                continue
            series = await comes_to(watched.prometheus, query, total, expected)
            legend = set(re.findall(r"{{(\w+)}}", target.get("legendFormat", "")))
            assert all(legend <= labels.keys() for labels, _ in series)


@pytest.mark.parametrize(
    ("name", "choices"),
    [("node", {"big", "small", "desktop", "n", "agentless"}), ("namespace", {"default", "ml"})],
)
async def test_a_variable_offers_what_is_in_the_cluster(watched, name, choices):
    [query] = (v["query"] for v in watched.dashboard["templating"]["list"] if v["name"] == name)
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", query).groups()
    await comes_to(watched.prometheus, metric, lambda s: {each[label] for each, _ in s}, choices)


async def test_the_alerts_are_about_the_troubles_and_name_the_workload(watched):
    def subjects(series):
        keys = ("alertname", "node", "namespace", "pod")
        return {" ".join(labels[key] for key in keys if key in labels) for labels, _ in series}

    expected = {
        "VGPUAgentMissing agentless",
        "VGPUEnforcementLost n",
        "VGPUUnhealthyGPU n",
        "VGPUSliceExceeded n ml greedy",
    }
    await comes_to(watched.prometheus, "ALERTS", subjects, expected)


async def test_the_chargeback_query_names_each_queue_and_model(watched):
    def accounts(series):
        return {(labels["queue"], labels["model"]) for labels, hours in series if hours}

    a100 = "NVIDIA A100-SXM4-80GB"
    models = a100, "Tesla T4", "NVIDIA GeForce RTX 4090", "NVIDIA L4"
    expected = {("research", a100), *(("default", model) for model in models)}
    await comes_to(watched.prometheus, QUERY, lambda s: expected - accounts(s), set())


async def test_a_standby_exports_nothing_of_the_cluster(watched):
    assert await watched.standby.metric("vgpu_leader") == 0
    for name in "vgpu_gpu_booked_memory_bytes", "vgpu_waiting_pods", "vgpu_node_ready":
        assert await watched.standby.metric(name) is None


OF_GPU = {"node": "n", "device_index": "2", "device_type": "NVIDIA L4"}
OF_HOST_GPU = OF_GPU | {"device_type": "NVIDIA-NVIDIA L4"}
OF_SLICE = {"namespace": "ml", "pod": "greedy", "container": "main", "vdevice_index": "1"}


@pytest.mark.parametrize(
    ("name", "labels", "value", "count"),
    [
        ("hami_gpu_memory_limit_bytes", OF_GPU, L4, 9),
        ("hami_gpu_memory_allocated_bytes", OF_GPU | {"device_cores": "100"}, 1000 * MIB, 9),
        ("hami_gpu_core_allocated_ratio", OF_GPU, 10, 9),
        ("hami_gpu_shared_count", OF_GPU, 1, 9),
        ("hami_node_gpu_memory_allocated_ratio", OF_GPU, 1000 * MIB / L4, 9),
        ("hami_host_gpu_memory_used_bytes", OF_HOST_GPU, 1200 * MIB, 8),  # One GPU is lost.
        ("hami_host_gpu_utilization_ratio", OF_HOST_GPU, 25, 8),
        ("hami_vgpu_memory_used_bytes", OF_SLICE, 1200 * MIB, CONTAINERS + 1),  # And warm-up.
        ("hami_vgpu_memory_limit_bytes", OF_SLICE, 1000 * MIB, CONTAINERS + 1),
        ("hami_container_device_utilization_ratio", OF_SLICE, 25, CONTAINERS + 1),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_hami_series_has_its_labels_and_scale(watched, name, labels, value, count):
    uuid = watched.node.uuids[2]
    expected = [
        ({"__name__": name, "zone": "vGPU", "device_uuid": uuid} | labels, pytest.approx(value))
    ]
    await comes_to(watched.prometheus, f'{name}{{device_uuid="{uuid}"}}', list, expected)
    await comes_to(watched.prometheus, name, len, count)


async def test_the_manual_lists_every_metric(watched):
    exported = await watched.prometheus.get("label/__name__/values")
    ours = {re.sub(r"_(bucket|count|sum)$", "", n) for n in exported if n.startswith("vgpu_")}
    listed = set(re.findall(r"`(vgpu_\w+)`", (REPO / "docs/monitoring.md").read_text()))
    assert "vgpu_leader" in ours
    assert {name for name in ours - listed if not name.endswith("_created")} == set()
