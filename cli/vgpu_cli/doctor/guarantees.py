"""Checks that the queues' guarantees can be met, and that only their teams can use them."""

import collections
from collections.abc import AsyncIterator, Awaitable, Iterable, Iterator

from vgpu_api import names
from vgpu_api.client import paths
from vgpu_api.client.kube import Kube
from vgpu_api.k8s.policies import VGPUQueue
from vgpu_api.text import some
from vgpu_api.vgpunodes import VGPUNode
from vgpu_cli.doctor.findings import Finding, ok, warning
from vgpu_cli.doctor.nodes import Fleet
from vgpu_operator.core.model.queue_tree import DEFAULT, ROOT, QueueTree, gpus
from vgpu_operator.parsing import nodes, policies


async def check(kube: Kube, fleet: Awaitable[Fleet]) -> AsyncIterator[Finding]:
    tree = QueueTree(map(policies.queue, await kube.list(paths.VGPUQUEUES, VGPUQueue)))
    for finding in judge(tree, (await fleet).vgpunodes.values()):
        yield finding


def judge(tree: QueueTree, vgpunodes: Iterable[VGPUNode]) -> list[Finding]:
    """There is no finding where nothing is guaranteed."""
    if not any(queue.guaranteed_in_all for queue in tree.declared.values()):
        return []
    found = [*_invalid(tree), *_unmet(tree, vgpunodes), *_open_to_all(tree)]
    return found or [ok("The GPUs in service cover every guarantee.")]


def _invalid(tree: QueueTree) -> Iterator[Finding]:
    if void := sorted(name for name in tree.problems if tree.declared[name].guaranteed_in_all):
        yield warning(
            f"These queues are invalid, so their guarantees do not hold: {some(void)}.",
            "For the reasons, run: kubectl get vgpuqueues -o wide",
        )


def _unmet(tree: QueueTree, vgpunodes: Iterable[VGPUNode]) -> Iterator[Finding]:
    """Children's guarantees fit within their parent's, so only the top queues' are added up."""
    capacity = collections.Counter[str]()
    for inventory in map(nodes.inventory, vgpunodes):
        costs = (gpu.cost for gpu in inventory.gpus if gpu.in_service)
        capacity[tree.pool_for(inventory.pool)] += sum(costs)
    tops = [tree.declared[name] for name in tree.children.get(ROOT, ())]
    for pool in tree.pools:
        shares = {queue.name: amount for queue in tops if (amount := queue.guaranteed_in(pool))}
        if (promised := sum(shares.values())) <= capacity[pool]:
            continue
        largest = sorted(shares, key=lambda name: (-shares[name], name))
        fix = "Lower the guarantees, or add or repair GPUs."
        if pool and pool not in capacity:
            fix = (
                f"No node is in that pool. Correct its name, or set pool: {pool} in a VGPUProfile."
            )
        elif not pool and tree.has_pools:
            fix += " For the GPUs of a pool, write the guarantee under spec.pools."
        yield warning(
            f"The guarantees add up to {gpus(promised)} GPUs{tree.where(pool)}, and those in "
            f"service count as {gpus(capacity[pool])}: "
            f"{some([f'{name} has {gpus(shares[name])}' for name in largest])}.",
            fix,
        )


def _open_to_all(tree: QueueTree) -> Iterator[Finding]:
    """A child can claim its parent's guarantee. The default queue is meant for everybody."""
    leaves = (name for name in tree.declared if tree.is_valid(name) and name not in tree.children)
    exposed = sorted(
        path[0].name
        for path in map(tree.path, leaves)
        if path[0].name != DEFAULT
        and any(queue.guaranteed_in_all for queue in path)
        and not any(queue.namespaces for queue in path)
    )
    if exposed:
        yield warning(
            f"Any namespace without the label {names.QUEUE} can use the guarantees of these "
            f"queues: {some(exposed)}.",
            "List the team's namespaces in spec.namespaces of each, or of a queue above it.",
        )
