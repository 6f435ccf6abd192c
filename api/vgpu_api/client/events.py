"""Kubernetes events."""

import time
from typing import Any, NamedTuple

from vgpu_api import names
from vgpu_api.client import paths
from vgpu_api.client.kube import Kube
from vgpu_api.k8s import timestamp
from vgpu_api.k8s.objects import Object

_LONGEST_MESSAGE = 1024


class Subject(NamedTuple):
    """The object that an event is about."""

    kind: str
    namespace: str
    name: str
    uid: str

    @classmethod
    def of(cls, kind: str, item: Object) -> "Subject":
        return cls(kind, item.metadata.namespace, item.metadata.name, item.metadata.uid)

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}" if self.namespace else self.name


def now() -> str:
    return timestamp.text(time.time())


class Event(NamedTuple):
    """An event that is yet to be posted."""

    subject: Subject
    reason: str
    message: str
    warning: bool = True

    async def post(self, kube: Kube, source: str) -> None:
        subject, posted = self.subject, now()
        api_version = names.API_VERSION if subject.kind.startswith("VGPU") else "v1"
        body: dict[str, Any] = {
            "metadata": {"generateName": f"{subject.name[:200].rstrip('.-')}-"},
            "involvedObject": {"apiVersion": api_version, **subject._asdict()},
            "type": "Warning" if self.warning else "Normal",
            "reason": self.reason,
            "message": self.message[:_LONGEST_MESSAGE],
            "source": {"component": source},
            "firstTimestamp": posted,
            "lastTimestamp": posted,
            "count": 1,
        }
        await kube.post(paths.events(subject.namespace or "default"), body)
