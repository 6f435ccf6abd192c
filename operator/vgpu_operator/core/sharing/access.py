"""Whether a pod may use the queue that it names."""

from vgpu_operator.core.refusals import Code, Wait
from vgpu_operator.core.sharing.queues import QueueTree


def wait_for(tree: QueueTree, queue: str, namespace: str) -> Wait | None:
    if queue not in tree.declared:
        return Wait(Code.QUEUE_MISSING, f"Waiting for its queue: create the VGPUQueue {queue}.")
    problem = tree.problems.get(queue) or refusal_of(tree, queue, namespace)
    if not problem and queue in tree.children:
        problem = f"it has children; use a queue below it, such as {tree.children[queue][0]}"
    return Wait(Code.QUEUE_INVALID, f"Cannot use queue {queue}: {problem}.") if problem else None


def refusal_of(tree: QueueTree, queue: str, namespace: str) -> str:
    for each in tree.path(queue):
        if each.namespaces and namespace not in each.namespaces:
            return (
                f"queue {each.name} is closed to namespace {namespace}; add it to spec.namespaces"
            )
    return ""
