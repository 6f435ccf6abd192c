"""Checks that a cluster is set up for us, before anything else can fail less clearly."""

from vgpu_api.client import paths
from vgpu_api.client.failures import KubeError
from vgpu_api.client.kube import Kube
from vgpu_api.errors import SetupError

_CURES = {
    401: "The credentials are not accepted. Check the kubeconfig or the service account.",
    403: "Grant the roles in manifests/vgpu.yaml.",
    404: "The CRDs are missing. Run: kubectl apply -f crds/",
}


async def check(kube: Kube, path: str = paths.VGPUNODES) -> None:
    """Raises SetupError for what a person must fix, and KubeError for what may pass by itself."""
    try:
        await kube.request("GET", path, params={"limit": 1})
    except KubeError as error:
        if error.status not in _CURES:
            raise
        kind = path.rpartition("/")[2]
        raise SetupError(
            f"cannot list {kind} at {kube.server}: {error}. {_CURES[error.status]}"
        ) from None
