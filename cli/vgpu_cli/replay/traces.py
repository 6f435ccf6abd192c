"""Nodes and pods from a trace, as the planner's types."""

import functools
from pathlib import Path

from vgpu_api import names
from vgpu_api.asks import MAX_GPUS, Ask
from vgpu_api.errors import InvalidError
from vgpu_api.k8s.quantity import LARGEST, MIB
from vgpu_cli.replay import tables
from vgpu_operator.core.model.nodes import Gpu, Inventory, Node
from vgpu_operator.core.model.pods import Footprint, GpuRules, PendingPod, Shape

MILLI = 1000  # Each GPU is given this many MiB, so that gpu_milli is a pod's memory as it stands.

Nodes = dict[str, tuple[Node, Inventory]]


def read_nodes(path: Path) -> Nodes:
    nodes: Nodes = {}
    for row in tables.rows_of(path, ("sn", "cpu_milli", "memory_mib", "gpu", "model")):
        if not (name := row.text("sn")) or name in nodes:
            raise row.error("sn", "give each node a name of its own")
        allocatable = {"cpu": row.number("cpu_milli"), "memory": row.number("memory_mib") * MIB}
        gpus = tuple(
            Gpu(
                uuid=str(index), index=index, model=row.text("model"), memory_mib=MILLI, slots=MILLI
            )
            for index in range(row.number("gpu", MAX_GPUS))
        )
        unlimited = dict.fromkeys(names.RESOURCES, LARGEST)
        nodes[name] = Node(allocatable=allocatable | unlimited), Inventory(gpus=gpus)
    if not any(inventory.gpus for _, inventory in nodes.values()):
        raise InvalidError(f"{path} lists no GPUs")
    return nodes


def read_pods(path: Path) -> list[PendingPod]:
    pods: list[PendingPod] = []
    for row in tables.rows_of(path, ("name", "cpu_milli", "memory_mib", "num_gpu", "gpu_milli")):
        count = row.number("num_gpu", MAX_GPUS)
        milli = row.number("gpu_milli", MILLI) if count else 0
        if count and not milli:
            raise row.error("gpu_milli", "write the thousandths of each GPU, from 1 to 1000")
        models = tuple(filter(None, map(str.strip, row.text("gpu_spec").casefold().split("|"))))
        shape = _shape(row.number("cpu_milli"), row.number("memory_mib"), count, milli, models)
        pods.append(PendingPod(uid=str(len(pods)), name=row.text("name"), shape=shape))
    if not pods:
        raise InvalidError(f"{path} lists no pods")
    return pods


def milli_of(pod: PendingPod) -> int:
    return sum(ask.gpus * ask.memory_mib for ask in pod.shape.asks)


@functools.cache
def _shape(cpu: int, ram_mib: int, count: int, milli: int, models: tuple[str, ...]) -> Shape:
    resources = tuple((name, n) for name, n in (("cpu", cpu), ("memory", ram_mib * MIB)) if n)
    ask = Ask(container="main", gpus=count, memory_mib=milli, cores=milli // 10)
    return Shape(
        footprint=Footprint(resources=resources),
        asks=(ask,) if count else (),
        phases=(("main",),),
        gpu_rules=GpuRules(models=models if count else ()),
    )
