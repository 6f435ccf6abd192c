"""Prometheus metrics of what each GPU and each container uses, read at each scrape."""

import time
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from vgpu_agent.agent import Agent
from vgpu_api.k8s.quantity import MIB

_GPU = ("node", "gpu", "model")
_POD = ("node", "namespace", "pod")
_CONTAINER = (*_POD, "container")
_SLICE = (*_CONTAINER, "gpu")


class UsageCollector(Collector):
    """Turns the agent's latest measurements into metrics."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._node = agent.node.name

    def collect(self) -> Iterator[Metric]:
        yield from self._gpus()
        yield from self._slices()
        yield from self._activity()
        yield from self._enforcement()
        yield from self._problems()
        yield from self._chargeback()

    def _gpus(self) -> Iterator[Metric]:
        healthy = _gauge("gpu_healthy", "1 while the GPU is in service.", _GPU)
        size = _gauge("gpu_memory_bytes", "Memory, less what the driver reserves.", _GPU)
        used = _gauge("gpu_memory_used_bytes", "Memory in use, as NVML reports it.", _GPU)
        foreign = _gauge("gpu_memory_foreign_bytes", "Memory held outside any slice.", _GPU)
        compute = _gauge("gpu_compute_used_ratio", "Share of time spent computing.", _GPU)
        info = _gauge("gpu_info", "1, with the GPU's index on its node.", (*_GPU, "index"))
        monitor = self._agent.reconciler.monitor
        for uuid, gpu in self._agent.reconciler.capacity.gpus.items():
            labels = [self._node, uuid, gpu.card.model]
            info.add_metric([*labels, gpu.status.number], 1)
            healthy.add_metric(labels, gpu.status.healthy)
            foreign.add_metric(labels, gpu.status.foreign_mib * MIB)
            if gpu.card.memory_mib:
                size.add_metric(labels, gpu.card.memory_mib * MIB)
            reading = None if monitor.outage else monitor.survey.readings.get(uuid)
            if reading and reading.used_mib is not None:
                used.add_metric(labels, reading.used_mib * MIB)
            if reading and reading.compute_percent is not None:
                compute.add_metric(labels, reading.compute_percent / 100)
        yield from (info, healthy, size, used, foreign, compute)

    def _slices(self) -> Iterator[Metric]:
        memory_limit = _gauge("container_memory_limit_bytes", "The slice's memory.", _SLICE)
        compute_limit = _gauge("container_compute_limit_ratio", "The slice's compute.", _SLICE)
        memory = _gauge("container_memory_used_bytes", "GPU memory in use.", _SLICE)
        compute = _gauge(
            "container_compute_used_ratio", "Share of the GPU's compute in use.", _SLICE
        )
        info = _gauge("slice_info", "1, with the GPU's index in the container.", (*_SLICE, "index"))
        measured = self._agent.enforcer.measured
        used: dict[tuple[str, ...], tuple[int, int | None]] = {}
        grants = (
            (pod, *granted)
            for pod in self._agent.node.live_pods
            for granted in self._agent.checkpoint.grants_of(pod).items()
        )
        for pod, container, grant in grants:
            for index, held in enumerate(grant.slices):
                key = (self._node, *pod.key.split("/"), container, held.gpu)
                info.add_metric([*key, str(index)], 1)
                memory_limit.add_metric(key, held.memory_mib * MIB)
                compute_limit.add_metric(key, held.cores / 100)
                if held.gpu in measured.foreign_mib:  # NVML listed its processes.
                    used[key] = 0, 0
        for use in measured.uses:
            key = (self._node, *use.pod.key.split("/"), use.container, use.gpu)
            used[key] = use.memory_mib, None if use.works is None else use.compute_percent
        for key, (mib, percent) in used.items():
            memory.add_metric(key, mib * MIB)
            if percent is not None:
                compute.add_metric(key, percent / 100)
        yield from (info, memory_limit, compute_limit, memory, compute)

    def _activity(self) -> Iterator[Metric]:
        idle = _gauge("pod_idle_seconds", "Time for which its GPUs did no work for it.", _POD)
        peak = _gauge("container_memory_peak_bytes", "The most memory that it has used.", _SLICE)
        for uid, activity in self._agent.reconciler.history.pods.items():
            if (pod := self._agent.node.pods.items.get(uid)) is None:
                continue
            key = self._node, pod.metadata.namespace, pod.metadata.name
            if activity.idle_seconds is not None:
                idle.add_metric(key, activity.idle_seconds)
            for each in activity.slices:
                if each.peak_memory_mib is not None:
                    container = pod.spec.all_containers[each.container].name
                    peak.add_metric([*key, container, each.gpu], each.peak_memory_mib * MIB)
        yield from (idle, peak)

    def _enforcement(self) -> Iterator[Metric]:
        level = _gauge("enforcement", "1 for the node's level of enforcement.", ("node", "level"))
        level.add_metric([self._node, self._agent.reconciler.status.enforcement], 1)
        breaches = _gauge(
            "slice_violation", "1 while a container is outside its slice.", (*_SLICE, "kind")
        )
        for breach in self._agent.enforcer.watchdog.breaches:
            use = breach.use
            labels = [self._node, *use.pod.key.split("/"), use.container, use.gpu, breach.kind]
            breaches.add_metric(labels, 1)
        yield from (level, breaches)

    def _problems(self) -> Iterator[Metric]:
        problems = _gauge(
            "node_problem", "1 for each condition of the VGPUNode.", ("node", "type", "reason")
        )
        for condition in self._agent.reconciler.status.conditions:
            problems.add_metric([self._node, condition.type, condition.reason], 1)
        yield problems

    def _chargeback(self) -> Iterator[Metric]:
        chargeback = self._agent.reconciler.chargeback
        chargeback.accrue(time.monotonic())
        description = "Time that slices were held, in seconds of a whole GPU."
        containers = CounterMetricFamily(
            "vgpu_container_gpu_seconds", description, labels=_CONTAINER
        )
        for (uid, container), seconds in chargeback.by_container.items():
            if pod := self._agent.node.pods.items.get(uid):
                containers.add_metric([self._node, *pod.key.split("/"), container], seconds)
        namespaces = CounterMetricFamily(
            "vgpu_namespace_gpu_seconds", description, labels=_CONTAINER[:2]
        )
        for namespace, seconds in chargeback.by_namespace.items():
            namespaces.add_metric([self._node, namespace], seconds)
        queues = CounterMetricFamily(
            "vgpu_queue_gpu_seconds",
            "The same, times each GPU's cost.",
            labels=("node", "queue", "model"),
        )
        for account, seconds in chargeback.by_queue.items():
            queues.add_metric([self._node, *account], seconds)
        yield from (containers, namespaces, queues)


def _gauge(name: str, description: str, labels: tuple[str, ...]) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"vgpu_{name}", description, labels=labels)
