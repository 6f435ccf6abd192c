"""What the webhook makes of a new pod."""

from collections.abc import Collection

import msgspec

from vgpu_api import asked, asks, names
from vgpu_api.asks import Ask
from vgpu_api.errors import InvalidError, UnsupportedError
from vgpu_api.k8s import pods, quantity
from vgpu_api.k8s.objects import Body, Quantities, Quantity
from vgpu_operator.parsing import container_env, keys
from vgpu_operator.parsing import pods as parse_pods
from vgpu_operator.parsing.authorship import Authorship
from vgpu_operator.parsing.claim_specs import Claimed
from vgpu_operator.parsing.dialects import verdicts
from vgpu_operator.webhook import named_node

# On an H100, a CUDA context takes 518 MiB, and with PyTorch's first kernel 612.
_CONTEXT_MIB = 620
_FOR_ONE_POD = (names.SLICES, names.HOLD, names.REPLACES_IDLE, names.RESIZE_RECORD)


def admit(
    body: Body,
    *,
    runtime_class: str = "",
    tolerated: Collection[str] = (),
    gpu_operator: bool = False,
    schedulers: Collection[str] = (names.SCHEDULER,),
    claimed: Claimed | None = None,
) -> list[str]:
    """Changes the pod in place and returns warnings, or raises InvalidError.

    Admitting a pod twice changes nothing more.
    """
    spec = body["spec"]
    _drop_copied_annotations(body["metadata"].get("annotations") or {})
    containers = containers_of(spec)
    authorship = Authorship(body)
    wanted = [_spell_out(container, authorship) for container in containers]
    has_gpus, by_claim = any(wanted) or claimed is not None, claimed.asks if claimed else {}
    labels = body["metadata"].get("labels") or {}
    named = {name for each in containers for name in msgspec.convert(each, pods.Container).requests}
    # We must get a pod with a misspelt resource, to say why it waits.
    misspelt = any(name.startswith(names.PREFIX) and name not in names.RESOURCES for name in named)
    if has_gpus or misspelt or names.QUEUE in labels or names.GANG in labels:
        _claim_for_scheduler(spec, schedulers)
        named_node.leave_to_scheduler(body)
    if has_gpus and runtime_class:
        spec.setdefault("runtimeClassName", runtime_class)
    if has_gpus and gpu_operator:
        _mark_for_gpu_operator(spec, authorship)
    for key in tolerated:
        if has_gpus and all(each.get("key") != key for each in spec.setdefault("tolerations", [])):
            spec["tolerations"].append(toleration_of(key))
    pod = msgspec.convert(body, pods.Pod)
    warnings = []
    if pod.spec.scheduler_name in schedulers:
        record = asked.of_pod(pod)
        warnings += verdicts.check_pod(body, record.annotations if record else ())
    if claimed or named.intersection(names.RESOURCES):  # Asking for zero must not show all GPUs.
        container_env.check_pod(body)
        for container, limit in zip(containers, wanted, strict=True):
            ask = limit or by_claim.get(container["name"])
            if ask and not authorship.wrote_variable(ask.container, names.ENV_VISIBLE_DEVICES):
                container_env.unhide(container)
            warnings += container_env.confine(
                container, ask, preload=keys.preload(pod), by_claim=ask is not limit
            )
    if claimed and claimed.unsupported:
        return [f"the pod will stay Pending: {claimed.unsupported}"]
    try:
        topology = parse_pods.waiting(pod).membership.topology
    except UnsupportedError as error:
        if pod.spec.scheduler_name not in schedulers:
            return [str(error)]
        return [f"the pod will stay Pending: {error}"]
    if topology and topology.caveat:
        warnings.append(topology.caveat)
    return warnings + _warnings(pod.spec)


def hide_gpus(body: Body) -> list[str]:
    """Hides the GPUs from a pod that asks for none. A privileged container has them anyway."""
    containers = containers_of(body["spec"])
    if not any(map(container_env.is_privileged, containers)):
        container_env.check_pod(body)
    return [warning for container in containers for warning in hide_unless_privileged(container)]


def hide_unless_privileged(container: Body) -> list[str]:
    return [] if container_env.is_privileged(container) else container_env.hide(container)


def containers_of(spec: Body) -> list[Body]:
    return [*(spec.get("initContainers") or ()), *(spec.get("containers") or ())]


def names_our_resources(body: Body) -> bool:
    containers = msgspec.convert(body, pods.Pod).spec.all_containers
    return any(name.startswith(names.PREFIX) for each in containers for name in each.requests)


def toleration_of(key: str) -> Body:
    return named_node.TOLERATION | {"key": key}


def whole_memory(amount: Quantity) -> Quantity:
    """An amount such as 0.3Gi is no whole number of bytes, so it is rounded up to a MiB."""
    mib = -(-quantity.parse(amount) // quantity.MIB)
    return amount if quantity.is_whole(amount) else f"{mib}Mi"


def _drop_copied_annotations(annotations: dict[str, str]) -> None:
    """The operator writes these annotations for one pod, so a copy of that pod must lose them."""
    for key in list(annotations):
        if key in _FOR_ONE_POD or names.PINNED in key:
            del annotations[key]


def _claim_for_scheduler(spec: Body, schedulers: Collection[str]) -> None:
    if (given := spec.get("schedulerName")) in (None, "", names.DEFAULT_SCHEDULER):
        spec["schedulerName"] = names.SCHEDULER
    elif given not in schedulers:
        raise InvalidError(
            f"scheduler {given} cannot place slices; remove spec.schedulerName, or have the "
            f"operator answer to that name with --scheduler-alias {given}"
        )


def _mark_for_gpu_operator(spec: Body, authorship: Authorship) -> None:
    """The GPU Operator reads only app containers, so even an init container's mark goes there."""
    containers = {each["name"]: each for each in spec.get("containers") or ()}
    marked = (msgspec.convert(each, pods.Container).requests for each in containers.values())
    if containers and not any(names.GPU_OPERATOR_MARK in each for each in marked):
        first = containers[authorship.first_container([*containers])]
        resources = first.setdefault("resources", {})
        for side in "limits", "requests":
            resources[side] = (resources.get(side) or {}) | {names.GPU_OPERATOR_MARK: "0"}


def _spell_out(container: Body, authorship: Authorship) -> Ask | None:
    """Writes the defaults into the limits, where quotas and autoscalers can see them."""
    limits = _limits_of(msgspec.convert(container, pods.Container))
    if not any(map(quantity.parse, limits.values())):
        return None
    # A LimitRange's default of zero means that the limit is not set.
    limits = {
        name: amount
        for name, amount in limits.items()
        if quantity.parse(amount) or authorship.wrote_limit(container["name"], name)
    }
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
    """Returns our resources as whole numbers, which is all that the API server takes."""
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
            limits[name] = whole_memory(amount)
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
