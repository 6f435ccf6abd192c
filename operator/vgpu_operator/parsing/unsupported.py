"""Hard constraints that the planner does not check. A pod that has one is never placed."""

from collections.abc import Iterator

from vgpu_api.errors import UnsupportedError
from vgpu_api.k8s.pods import Pod

# Volume types that restrict no node, or that the volume filter handles.
_VOLUME_TYPES = {
    "name",
    "azureFile",
    "cephfs",
    "configMap",
    "csi",
    "downwardAPI",
    "emptyDir",
    "ephemeral",
    "fc",
    "flexVolume",
    "gitRepo",
    "glusterfs",
    "hostPath",
    "image",
    "nfs",
    "persistentVolumeClaim",
    "projected",
    "secret",
}
_ELSEWHERE = "remove it, or leave this pod to another scheduler"


def check(pod: Pod) -> None:
    for field, cure in _found_in(pod):
        raise UnsupportedError(f"{field} is not supported; {cure}")


def _found_in(pod: Pod) -> Iterator[tuple[str, str]]:
    spec = pod.spec
    if spec.workload_ref:
        yield "spec.workloadRef", _ELSEWHERE
    if spec.scheduling_group and not spec.scheduling_group.pod_group_name:
        yield "spec.schedulingGroup without podGroupName", _ELSEWHERE
    for position, volume in enumerate(spec.volumes):
        for kind in volume.keys() - _VOLUME_TYPES:
            yield f"spec.volumes[{position}].{kind}", "mount it through a PersistentVolumeClaim"
    for position, toleration in enumerate(spec.tolerations):
        if toleration.operator not in ("", "Equal", "Exists"):
            yield f"spec.tolerations[{position}].operator", "write Equal or Exists"
