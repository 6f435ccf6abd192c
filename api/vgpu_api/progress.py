"""The `vgpu.io/gang-succeeded` annotation: how many pods of a gang have succeeded, by role."""

from collections.abc import Mapping

import msgspec

from vgpu_api import names
from vgpu_api.k8s.pods import Pod


class _Record(msgspec.Struct):
    """The annotation's content. The UID shows whether it was copied from another pod."""

    uid: str
    roles: Mapping[str, int]


def encode(uid: str, roles: Mapping[str, int]) -> str:
    return msgspec.json.encode(_Record(uid, roles)).decode()


def of_pod(pod: Pod) -> tuple[tuple[str, int], ...]:
    if (text := pod.metadata.annotations.get(names.GANG_SUCCEEDED)) is None:
        return ()
    try:
        record = msgspec.json.decode(text, type=_Record)
    except (msgspec.DecodeError, RecursionError):
        return ()
    return tuple(sorted(record.roles.items())) if record.uid == pod.metadata.uid else ()
