"""What the webhook makes of a new pod."""

from collections.abc import Collection

import msgspec

from vgpu_api import asks, names, pods, quantity
from vgpu_api.asks import Ask
from vgpu_api.errors import InvalidError, UnsupportedError
from vgpu_api.objects import Body, Quantities
from vgpu_operator.parsing import keys, visibility
from vgpu_operator.parsing import pods as parse_pods

# On an H100, a CUDA context takes 518 MiB, and with PyTorch's first kernel 612.
_CONTEXT_MIB = 620


def admit(
    body: Body,
    *,
    runtime_class: str = "",
    tolerated: Collection[str] = (),
    gpu_operator: bool = False,
    schedulers: Collection[str] = (names.SCHEDULER,),
) -> list[str]:
    """Changes the pod in place and returns warnings, or raises InvalidError.

    Admitting a pod twice changes nothing more.
    """
    spec = body["spec"]
    _drop_copied_annotations(body["metadata"].get("annotations") or {})
    containers = _containers_of(spec)
    wanted = [_spell_out(container) for container in containers]
    labels = body["metadata"].get("labels") or {}
    named = {name for each in containers for name in msgspec.convert(each, pods.Container).requests}
    # We must get a pod with a misspelt resource, to say why it waits.
    misspelt = any(name.startswith(names.PREFIX) and name not in names.RESOURCES for name in named)
    if any(wanted) or misspelt or names.QUEUE in labels or names.GANG in labels:
        _claim_for_scheduler(spec, schedulers)
    if any(wanted) and runtime_class:
        spec.setdefault("runtimeClassName", runtime_class)
    if any(wanted) and gpu_operator:
        _mark_for_gpu_operator(spec)
    for key in tolerated if any(wanted) else ():
        if all(each.get("key") != key for each in spec.setdefault("tolerations", [])):
            spec["tolerations"].append({"key": key, "operator": "Exists", "effect": "NoSchedule"})
    pod = msgspec.convert(body, pods.Pod)
    warnings = []
    if named.intersection(names.RESOURCES):  # Asking for zero GPUs must not show all of them.
        visibility.check_pod(body)
        for container, ask in zip(containers, wanted, strict=True):
            warnings += visibility.confine(container, ask, preload=keys.preload(pod))
    try:
        parse_pods.waiting(pod)
    except UnsupportedError as error:
        if pod.spec.scheduler_name not in schedulers:
            return [str(error)]
        return [f"the pod will stay Pending: {error}"]
    return warnings + _warnings(pod.spec)


def hide_gpus(body: Body) -> list[str]:
    """For a pod that asks for none. A privileged container has every device anyway."""
    containers = _containers_of(body["spec"])
    if not any(map(visibility.is_privileged, containers)):
        visibility.check_pod(body)
    return [warning for container in containers for warning in hide_unless_privileged(container)]


def hide_unless_privileged(container: Body) -> list[str]:
    return [] if visibility.is_privileged(container) else visibility.hide(container)


def _containers_of(spec: Body) -> list[Body]:
    return [*(spec.get("initContainers") or ()), *(spec.get("containers") or ())]


def _drop_copied_annotations(annotations: dict[str, str]) -> None:
    """Only the operator writes these, and for one pod."""
    for key in list(annotations):
        if key in (names.SLICES, names.HOLD) or names.PINNED in key:
            del annotations[key]


def _claim_for_scheduler(spec: Body, schedulers: Collection[str]) -> None:
    if spec.get("nodeName"):
        raise InvalidError(
            "spec.nodeName bypasses the scheduler, so the pod would get no slice; use "
            f"nodeSelector: {{kubernetes.io/hostname: {spec['nodeName']}}}"
        )
    if (given := spec.get("schedulerName")) in (None, "", names.DEFAULT_SCHEDULER):
        spec["schedulerName"] = names.SCHEDULER
    elif given not in schedulers:
        raise InvalidError(
            f"scheduler {given} cannot place slices; remove spec.schedulerName, or have the "
            f"operator answer to that name with --scheduler-alias {given}"
        )


def _mark_for_gpu_operator(spec: Body) -> None:
    """It reads only app containers, so the mark goes there even for an init container's slice."""
    for container in (spec.get("containers") or ())[:1]:
        resources = container.setdefault("resources", {})
        for side in "limits", "requests":
            resources[side] = (resources.get(side) or {}) | {names.GPU_OPERATOR_MARK: "0"}


def _spell_out(container: Body) -> Ask | None:
    """Writes the defaults into the limits, where quotas and autoscalers can see them."""
    limits = _limits_of(msgspec.convert(container, pods.Container))
    if not any(map(quantity.parse, limits.values())):
        return None
    limits.setdefault(names.GPU, "1")
    ask = asks.of_container(pods.Container(container["name"], pods.Resources(limits=limits)))
    if ask and ask.memory_percent:
        limits.setdefault(names.MEMORY_PERCENT, str(ask.memory_percent))
    if ask and ask.cores:
        limits.setdefault(names.CORES, str(ask.cores))
    resources = container["resources"]
    for side in "limits", "requests":
        resources[side] = (resources.get(side) or {}) | limits
    return ask


def _limits_of(container: pods.Container) -> Quantities:
    """The API server takes only whole numbers of an extended resource."""
    try:
        limits = {n: container.settled(n) for n in names.RESOURCES if n in container.requests}
        for name, amount in limits.items():
            if quantity.is_whole(amount):
                continue
            if name != names.MEMORY or quantity.parse(amount) < quantity.MIB:
                raise InvalidError(
                    f"{name}: {amount} is not a whole number; for part of a GPU, write "
                    f"{names.MEMORY}: 8Gi or {names.CORES}: 50"
                )
            limits[name] = f"{-(-quantity.parse(amount) // quantity.MIB)}Mi"
    except InvalidError as error:
        raise InvalidError(f"container {container.name}: {error}") from None
    return limits


def _warnings(spec: pods.PodSpec) -> list[str]:
    warnings = []
    lasting = {container.name for container in spec.lasting_containers}
    for ask in asks.of_pod(spec):
        if ask.container not in lasting:
            warnings.append(
                f"init container {ask.container} asks for a GPU; a kubelet restart can fail such "
                "a pod, so do its work in an app container if you can"
            )
        if 0 < ask.memory_mib <= _CONTEXT_MIB:
            warnings.append(
                f"container {ask.container} asks for {ask.memory_mib} MiB, and a CUDA context "
                f"alone can take {_CONTEXT_MIB} MiB; ask for more"
            )
    return warnings
