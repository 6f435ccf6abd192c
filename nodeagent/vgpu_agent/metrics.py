"""The agent's own Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)

ALLOCATIONS = Counter(
    "vgpu_agent_allocations", "Answers to the kubelet, by result.", ["result"], registry=REGISTRY
)
for _result in "granted", "refused":
    ALLOCATIONS.labels(_result)
ALLOCATE_SECONDS = Histogram(
    "vgpu_agent_allocate_duration_seconds",
    "How long the kubelet waited for Allocate.",
    buckets=(0.005, 0.01, 0.025, 0.05, 0.1, 0.5, 1, 10),
    registry=REGISTRY,
)
