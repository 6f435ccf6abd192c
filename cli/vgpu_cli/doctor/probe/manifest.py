"""The probe's pod."""

import secrets

from vgpu_api import mig, names
from vgpu_api.k8s.objects import Body
from vgpu_cli.doctor import installed
from vgpu_cli.doctor.installed import Workload
from vgpu_cli.doctor.probe.trial import SLICE_MIB, Reach
from vgpu_operator.webhook import defaulting

# What CUDA's own images set. On GKE, the driver's libraries are in that folder.
_IMAGE_ENV = {
    "NVIDIA_DRIVER_CAPABILITIES": "compute,utility",
    "LD_LIBRARY_PATH": "/usr/local/nvidia/lib64",
}


def pod(
    node: str, agents: Workload, operator: Workload, reach: Reach, metrics_url: str, timeout_s: int
) -> Body:
    # We choose the name, so that we can delete a pod whose creation was never answered.
    name = f"vgpu-probe-{secrets.token_hex(4)}"
    container = {
        "name": "probe",
        "image": agents.container["image"],
        "imagePullPolicy": agents.container["imagePullPolicy"],
        "args": [
            "probe",
            f"--reach={reach}",
            f"--pod={agents.namespace}/{name}",
            f"--metrics-url={metrics_url}",
        ],
        "env": [{"name": key, "value": value} for key, value in _IMAGE_ENV.items()],
        "resources": {
            "limits": {names.MEMORY: f"{SLICE_MIB}Mi"},
            "requests": {"cpu": "10m", "memory": "128Mi"},
        },
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
    on_the_node = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    required = {
        "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [on_the_node]}
    }
    spec = {
        "containers": [container],
        "affinity": {"nodeAffinity": required},
        "tolerations": list(agents.pod_spec.get("tolerations", ())),
        "imagePullSecrets": agents.pod_spec.get("imagePullSecrets", []),
        "priorityClassName": "vgpu-probe",
        "preemptionPolicy": "Never",
        "restartPolicy": "Never",
        "activeDeadlineSeconds": timeout_s,
        "terminationGracePeriodSeconds": 1,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
    }
    metadata = {"name": name, "namespace": agents.namespace, "labels": installed.labels("probe")}
    metadata["annotations"] = {names.MIG: mig.NONE}  # It tries the cap of a shared GPU.
    body = {"metadata": metadata, "spec": spec}
    # The webhook is never called for our own namespace, so we do what it does for a tenant's pod.
    runtime_class = next(iter(operator.flag("--runtime-class")), "")
    defaulting.admit(body, runtime_class=runtime_class, tolerated=operator.flag("--tolerate"))
    return body
