"""Whether a pod may use the queue that it names."""

from vgpu_api import names
from vgpu_operator.core.cache.queue_usage import QueueUsage
from vgpu_operator.core.model.reasons import Code, Diagnosis


def diagnose(usage: QueueUsage, queue: str, namespace: str) -> Diagnosis | None:
    tree = usage.tree
    if queue not in tree.declared:
        return Diagnosis(
            Code.QUEUE_MISSING, f"Waiting for its queue: create the VGPUQueue {queue}."
        )
    problem = tree.problems.get(queue) or refusal_of(usage, queue, namespace)
    if not problem and queue in tree.children:
        problem = f"it has children; use a queue below it, such as {tree.children[queue][0]}"
    return (
        Diagnosis(Code.QUEUE_INVALID, f"Cannot use queue {queue}: {problem}.") if problem else None
    )


def refusal_of(usage: QueueUsage, queue: str, namespace: str) -> str:
    path = usage.tree.path(queue)
    for each in path:
        if each.namespaces and namespace not in each.namespaces:
            return (
                f"queue {each.name} is closed to namespace {namespace}; add it to spec.namespaces"
            )
    own = usage.queue_of_namespace(namespace)
    if own and namespace not in path[0].namespaces and all(each.name != own for each in path):
        return (
            f"namespace {namespace} has the label {names.QUEUE}={own}, so it may not use queue "
            f"{queue}; name no queue, or add the namespace to that queue's spec.namespaces"
        )
    return ""
