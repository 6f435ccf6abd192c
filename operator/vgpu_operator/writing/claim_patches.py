"""Patches a ResourceClaim, however its author has spelt its parameters.

The API server keeps opaque parameters byte for byte, and compares the bytes to see that an
immutable field is unchanged. But a patch re-encodes them, so a claim that was made with a space
in its JSON can take no patch at all. Only protobuf carries such bytes there and back.
"""

from vgpu_api.client.failures import KubeError
from vgpu_api.client.kube import Kube
from vgpu_api.k8s.objects import Body

_PROTOBUF = "application/vnd.kubernetes.protobuf"
_MAGIC = b"k8s\0"


async def send(kube: Kube, path: str, patch: Body) -> bytes:
    """`patch` is a merge patch of either the metadata or the status. It returns the claim."""
    target = f"{path}/status" if "status" in patch else path
    try:
        return await kube.patch(target, patch)
    except KubeError as error:
        if "field is immutable" not in str(error) or "allocation" in patch.get("status", ()):
            raise
    stored = await kube.request("GET", path, accept=_PROTOBUF)
    if not stored.startswith(_MAGIC):
        cure = "have the proxy pass on the header Accept, or recreate the claim with kubectl"
        raise KubeError(406, f"it takes no patch, and was not served as protobuf; {cure}")
    return await kube.request("PUT", target, _patched(stored, patch), _PROTOBUF)


def _patched(stored: bytes, patch: Body) -> bytes:
    from google.protobuf import json_format  # Few clusters ever need these.

    from vgpu_protos.resourceclaim_pb2 import Envelope

    envelope = Envelope.FromString(stored.removeprefix(_MAGIC))
    annotations = dict(envelope.claim.metadata.annotations)
    json_format.ParseDict(patch, envelope.claim)  # It replaces lists, and maps too.
    envelope.claim.metadata.annotations.update(
        annotations | patch["metadata"].get("annotations", {})
    )
    return _MAGIC + envelope.SerializeToString()
