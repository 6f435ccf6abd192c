"""Keeps containers from reaching past their slices, and from GPUs that they did not ask for.

A pod's own variables and mounts beat those that the agent sets, so they are checked on admission.
"""

import posixpath
import re
from collections.abc import Iterator

import msgspec

from vgpu_api import names
from vgpu_api.asks import Ask
from vgpu_api.errors import InvalidError
from vgpu_api.k8s import quantity
from vgpu_api.k8s.objects import Body, Model
from vgpu_operator.parsing import pinning

DISABLE_CONTROL = "CUDA_DISABLE_CONTROL"

_NO_GPUS = ("void", "none", "")
_HIDDEN = {"name": names.ENV_VISIBLE_DEVICES, "value": "void"}
_DEVICE_MOUNTS = re.compile(r"(/var)?/run/nvidia-container-devices(/|$)")
# What the agent mounts for the library, and a file from which that reads more variables.
_LIBRARY_FILES = re.compile(
    r"(/etc/ld\.so\.preload|/usr/local/vgpu|/tmp/cudevshr\.cache|/overrideEnv)(/|$)"
)
_CDI_ANNOTATIONS = ("cdi.k8s.io/", "nvidia.cdi.k8s.io/")  # The second is NVIDIA's NRI plugin's.
_MEMORY_LIMIT = re.compile(r"CUDA_DEVICE_MEMORY_LIMIT(_\d+)?")
_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30}
_COMPUTE_LIMIT = re.compile(r"CUDA_DEVICE_SM_LIMIT(_\d+)?")
_ONLY_OURS = {
    names.ENV_GPUS,
    names.ENV_MEMORY_MIB,
    names.ENV_CORES,
    "CUDA_DEVICE_MEMORY_SHARED_CACHE",
    "NVIDIA_GPU_MEMORY_LIMIT",
    "NVIDIA_GPU_MEMORY_REQUEST",
}
_HARMLESS_VALUES = {
    names.ENV_VISIBLE_DEVICES: _NO_GPUS,
    DISABLE_CONTROL: ("false", "0", ""),
    "CUDA_OVERSUBSCRIBE": ("false", "0", ""),
    "CUDA_REDIRECT": ("",),
    "GPU_CORE_UTILIZATION_POLICY": ("force", "default", ""),
}
_CAPABILITIES = "NVIDIA_DRIVER_CAPABILITIES"
_WITHOUT_LIBRARY = f'annotate the pod {names.PRELOAD}: "false" to do without HAMi-core\'s library'


class _Variable(Model, frozen=True):
    """An entry in a container's `env`."""

    name: str
    value: str = ""
    value_from: object = None

    @property
    def literal(self) -> str | None:
        """The value, or None if it comes from elsewhere and so could be anything."""
        return None if self.value_from else self.value


class _Mount(Model, frozen=True):
    """An entry in a container's `volumeMounts`."""

    mount_path: str


class _SecurityContext(Model, frozen=True):
    """A container's `securityContext`."""

    privileged: bool = False


class _Container(Model, frozen=True):
    """The fields of a container through which it could reach past its slice."""

    name: str
    env: tuple[_Variable, ...] = ()
    volume_mounts: tuple[_Mount, ...] = ()
    termination_message_path: str = ""
    security_context: _SecurityContext = _SecurityContext()


def check_pod(pod: Body) -> None:
    for key, value in (pod["metadata"].get("annotations") or {}).items():
        if key.startswith(_CDI_ANNOTATIONS) and "nvidia.com/" in value:
            raise InvalidError(
                f"annotation {key} would add GPUs that the pod did not ask for; remove it"
            )


def is_privileged(body: Body) -> bool:
    return msgspec.convert(body, _Container).security_context.privileged


def variables_of(spec: Body) -> set[str]:
    """Returns the names of the variables that any of the pod's containers sets."""
    containers = (*(spec.get("initContainers") or ()), *(spec.get("containers") or ()))
    return {each.name for body in containers for each in msgspec.convert(body, _Container).env}


def disables_control(body: Body) -> bool:
    """Says whether the container turns the library off, as HAMi's plugin reads the variable."""
    return any(
        each.name == DISABLE_CONTROL and each.value in ("1", "t", "T", "true", "True", "TRUE")
        for each in msgspec.convert(body, _Container).env
    )


def confine(
    body: Body, ask: Ask | None, *, preload: bool = True, by_claim: bool = False
) -> list[str]:
    """Keeps a container of a slice pod within its ask. Returns warnings, or raises InvalidError.

    A claim's variables come by CDI, which overrides all others, so they need no pinning.
    """
    msgspec.convert(body, _Container)  # What follows can then rely on the types.
    pinning.drop_stale(body, None if by_claim else ask)
    own = [entry for entry in body.get("env", ()) if not pinning.reads_our_annotation(entry)]
    container = msgspec.convert(body | {"env": own}, _Container)
    for variable in container.env:
        _check_variable(container.name, variable, ask, preload=preload)
    if ask is None:
        return hide(body)
    _check_mounts(container, ask)
    if not by_claim:
        pinning.pin(body, ask)
    return list(_warnings(container, library=preload and not ask.whole))


def hide(body: Body) -> list[str]:
    """Hides the GPUs from a container that asks for none, and returns warnings.

    CUDA's images see every GPU by default.
    """
    container = msgspec.convert(body, _Container)
    _check_mounts(container, None)
    shown = [each for each in container.env if each.name == names.ENV_VISIBLE_DEVICES]
    if shown and not any(_widens(each.name, each.literal, None) for each in shown):
        return []
    others = [each for each in body.get("env", ()) if each["name"] != names.ENV_VISIBLE_DEVICES]
    body["env"] = [*others, dict(_HIDDEN)]
    if not shown:
        return []
    return [
        f"container {container.name} asks for no GPU, so its {names.ENV_VISIBLE_DEVICES} is now "
        f"void; for a GPU, add {names.GPU} to its limits"
    ]


def is_hidden(body: Body) -> bool:
    return _HIDDEN in body.get("env", ())


def unhide(body: Body) -> None:
    """Undoes `hide`, for a container that a LimitRange or a webhook has since given a GPU."""
    if is_hidden(body):
        body["env"].remove(_HIDDEN)
        if not body["env"]:
            del body["env"]


def _check_variable(container: str, variable: _Variable, ask: Ask | None, *, preload: bool) -> None:
    cure = "remove it, and ask for what it needs in its limits"
    if variable.name == DISABLE_CONTROL:
        if not preload:
            return  # The variable says the same as the annotation.
        cure = f"remove it, or {_WITHOUT_LIBRARY}"
    if _widens(variable.name, variable.literal, ask):
        raise InvalidError(
            f"container {container} sets {variable.name}, which would override its slice; {cure}"
        )


def _widens(name: str, value: str | None, ask: Ask | None) -> bool:
    """Says whether this variable could give a container more than its ask."""
    if value is not None and pinning.CONSTANTS.get(name) == value:
        return False
    if (ask is None or ask.whole) and name != names.ENV_VISIBLE_DEVICES:
        return ask is not None and name in _ONLY_OURS  # Nothing is preloaded that they could lift.
    if name in _HARMLESS_VALUES:
        return value is None or value.casefold() not in _HARMLESS_VALUES[name]
    if ask and _MEMORY_LIMIT.fullmatch(name):
        return not 0 < _bytes_of(value or "") <= ask.memory_mib * quantity.MIB
    if ask and _COMPUTE_LIMIT.fullmatch(name) and 0 < ask.cores < 100:
        # With a leading zero the library reads octal, where 09 is no limit.
        return not (re.fullmatch(r"[1-9][0-9]?", value or "") and int(value or 0) <= ask.cores)
    if ask and name == "CUDA_DEVICE_ORDER":
        return ask.gpus > 1  # In another order, each GPU would get another's limit.
    return name in _ONLY_OURS


def _bytes_of(limit: str) -> int:
    """Reads a limit in HAMi-core's notation. Returns zero, which means no limit, if it cannot."""
    match = re.fullmatch(r"([1-9][0-9]{0,17})([kmg]?)", limit.casefold())
    return int(match[1]) * _UNITS[match[2]] if match else 0


def _check_mounts(container: _Container, ask: Ask | None) -> None:
    # The kubelet mounts a file at the termination message's path.
    mounted = [each.mount_path for each in container.volume_mounts]
    for written in *mounted, container.termination_message_path:
        path = posixpath.normpath("/" + written.lstrip("/"))
        if _DEVICE_MOUNTS.match(path):
            harm = "add GPUs that it did not ask for"
        elif ask and not ask.whole and _LIBRARY_FILES.match(path):
            harm = "lift the cap on its slice"
        else:
            continue
        raise InvalidError(
            f"container {container.name} mounts {written}, which would {harm}; remove the mount"
        )


def _warnings(container: _Container, *, library: bool) -> Iterator[str]:
    """Warns of variables that keep NVIDIA's runtime from bringing in the driver."""
    values = {variable.name: variable.literal for variable in container.env}
    if (shown := values.get(names.ENV_VISIBLE_DEVICES)) is not None:
        yield (
            f"container {container.name} sets {names.ENV_VISIBLE_DEVICES}={shown}, so on a node "
            "without CDI it gets no GPU and may not start; remove the variable"
        )
    if library and (listed := values.get(_CAPABILITIES)):
        given = {each.strip() for each in listed.split(",")}
        if "all" not in given and (missing := sorted({"compute", "utility"} - given)):
            yield (
                f"container {container.name} lacks {' and '.join(missing)} in {_CAPABILITIES}, so "
                f"its programs may not start; add that, or {_WITHOUT_LIBRARY}"
            )
