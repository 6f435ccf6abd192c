"""The Prometheus metrics that each replica of the operator counts for itself."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from vgpu_operator.core.model.reasons import Rule

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)

LEADER = Gauge("vgpu_leader", "1 on the replica that holds the Lease.", registry=REGISTRY)
BARRED_NODES = Gauge(
    "vgpu_barred_nodes", "Nodes on which other schedulers wait for their turn.", registry=REGISTRY
)
ATTEMPTS = Counter(
    "vgpu_schedule_attempts",
    "Attempts to place a pod, by how they ended.",
    ["result"],
    registry=REGISTRY,
)
BOUND, UNSCHEDULABLE, FAILED = map(ATTEMPTS.labels, ("bound", "unschedulable", "error"))
BIND_SECONDS = Histogram(
    "vgpu_bind_duration_seconds",
    "From choosing a node until the API server accepted the Binding.",
    buckets=(0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60),
    registry=REGISTRY,
)
THROTTLED = Counter(
    "vgpu_throttled_seconds",
    "Time that writes waited for --kube-qps, summed over all writes.",
    ["write"],
    registry=REGISTRY,
)
for _write in "bind", "report":
    THROTTLED.labels(_write)
EVICTIONS = Counter("vgpu_evictions", "Pods evicted, by rule.", ["rule"], registry=REGISTRY)
for _rule in Rule:
    EVICTIONS.labels(_rule)
ADMISSIONS = Counter(
    "vgpu_admissions", "Pods that the webhook saw, by its answer.", ["result"], registry=REGISTRY
)
