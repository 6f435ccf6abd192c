"""Pods as a user writes them, whose containers print their environment."""

from tests.real_node import driver, images
from tests.support import builders
from tests.support.cluster import slices_of

LAST_LINE = "printed=all"


def container(name="main", *, ends=False, **limits):
    """Leaves vgpu.io/gpu to the webhook, unless it is given."""
    script = f"env; echo {LAST_LINE}" + ("" if ends else "; exec sleep inf")
    body = builders.container(name, **{"gpu": None, **limits})
    return body | {"image": images.BUSYBOX, "command": ["sh", "-c", script]}


def pod(name, *containers, init=(), **limits):
    spec = {"terminationGracePeriodSeconds": 1, "automountServiceAccountToken": False}
    body = builders.pod(name, *containers or [container(**limits)], init=init, spec=spec)
    del body["spec"]["schedulerName"]
    return body


def cuda_pod(name, *, library_path=driver.LIBRARY_PATH, **limits):
    """As locked down as a tenant's can be. It has our image for the sake of its Python."""
    main = container(**limits) | {
        "image": images.product(),
        "env": [{"name": "LD_LIBRARY_PATH", "value": library_path}] if library_path else [],
        "securityContext": {"runAsNonRoot": True, "readOnlyRootFilesystem": True},
        "volumeMounts": [{"name": "tmp", "mountPath": "/tmp"}],
    }
    body = pod(name, main)
    body["spec"]["volumes"] = [{"name": "tmp", "emptyDir": {}}]
    return body


def assigned(pod, container="main"):
    """What the operator wrote on the pod, as (GPU, MiB, cores) for each GPU."""
    return [(s["gpu"], s["memoryMiB"], s.get("cores", 0)) for s in slices_of(pod)[container]]


def received(environment):
    """What the container was told, in the same form."""
    lists = (environment[f"VGPU_{key}"].split(",") for key in ("GPUS", "MEMORY_MIB", "CORES"))
    return [(gpu, int(mib), int(cores)) for gpu, mib, cores in zip(*lists, strict=True)]


def container_id(pod):
    (status,) = pod["status"]["containerStatuses"]
    return status["containerID"].removeprefix("containerd://")
