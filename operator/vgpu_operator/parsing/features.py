"""What a pod needs in a Node's `status.declaredFeatures`. A kubelet that lacks it fails the pod.

These are the features that kube-scheduler infers, in component-helpers' `nodedeclaredfeatures`.
"""

from collections.abc import Iterator

from vgpu_api.k8s.pods import PodSpec


def needed_by(spec: PodSpec) -> Iterator[str]:
    containers = spec.all_containers
    if any(r.action == "RestartAllContainers" for c in containers for r in c.restart_policy_rules):
        yield "RestartAllContainersOnContainerExits"
    if spec.host_network and not spec.host_users:
        yield "UserNamespacesHostNetworkSupport"
    if any(mount.bind_mount_options for each in containers for mount in each.volume_mounts):
        yield "VolumeBindMountOptions"
