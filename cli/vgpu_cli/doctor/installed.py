"""Finds what the chart has installed, in whichever namespace."""

from typing import NamedTuple

from vgpu_api.client.kube import Kube, Params
from vgpu_api.k8s.objects import Body

_RBAC = "/apis/rbac.authorization.k8s.io/v1"


class Workload(NamedTuple):
    """The pod template of the agent's DaemonSet or of the operator's Deployment."""

    namespace: str
    pod_labels: dict[str, str]
    pod_spec: Body

    @property
    def container(self) -> Body:
        container: Body = self.pod_spec["containers"][0]
        return container

    @property
    def http_port(self) -> int:
        ports = self.container.get("ports", ())
        return next((each["containerPort"] for each in ports if each.get("name") == "http"), 8080)

    def flag(self, name: str) -> list[str]:
        """Returns the values of one of the container's flags, written as --name=value."""
        arguments = (each.partition("=") for each in self.container.get("args", ()))
        return [value for flag, _, value in arguments if flag == name]


async def agents(kube: Kube) -> Workload | None:
    """Finds the agent's DaemonSet.

    Any tenant can give a DaemonSet that name, so the ClusterRoleBinding says which one is ours.
    """
    binding = await kube.find(f"{_RBAC}/clusterrolebindings/vgpu-agent", Body) or {}
    namespace = next((s["namespace"] for s in binding.get("subjects", ()) if "namespace" in s), "")
    return await _find(kube, namespace, "daemonsets/vgpu-agent") if namespace else None


async def operator(kube: Kube, namespace: str) -> Workload | None:
    return await _find(kube, namespace, "deployments/vgpu-operator")


def labels(component: str) -> dict[str, str]:
    return {"app.kubernetes.io/name": "vgpu", "app.kubernetes.io/component": component}


def selecting(*components: str) -> Params:
    among = f"app.kubernetes.io/component in ({','.join(components)})"
    return {"labelSelector": f"app.kubernetes.io/name=vgpu,{among}"}


async def _find(kube: Kube, namespace: str, path: str) -> Workload | None:
    if not (body := await kube.find(f"/apis/apps/v1/namespaces/{namespace}/{path}", Body)):
        return None
    pod = body["spec"]["template"]
    return Workload(namespace, pod["metadata"]["labels"], pod["spec"])
