"""Where the API server keeps things."""

from vgpu_api import names

NODES = "/api/v1/nodes"
PODS = "/api/v1/pods"
NAMESPACES = "/api/v1/namespaces"
CLAIMS = "/api/v1/persistentvolumeclaims"
VOLUMES = "/api/v1/persistentvolumes"
STORAGE = "/apis/storage.k8s.io/v1"
DRA = "/apis/resource.k8s.io/v1"
RESOURCE_CLAIMS = f"{DRA}/resourceclaims"
CLAIM_TEMPLATES = f"{DRA}/resourceclaimtemplates"
RESOURCE_SLICES = f"{DRA}/resourceslices"
DEVICE_CLASSES = f"{DRA}/deviceclasses"
ADMISSION = "/apis/admissionregistration.k8s.io/v1"
WEBHOOKS = f"{ADMISSION}/mutatingwebhookconfigurations"
CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
VGPUNODES = f"/apis/{names.API_VERSION}/vgpunodes"
VGPUACTIVITIES = f"/apis/{names.API_VERSION}/vgpuactivities"
VGPUQUEUES = f"/apis/{names.API_VERSION}/vgpuqueues"
VGPURESERVATIONS = f"/apis/{names.API_VERSION}/vgpureservations"
VGPUPROFILES = f"/apis/{names.API_VERSION}/vgpuprofiles"


def pods(namespace: str) -> str:
    return f"/api/v1/namespaces/{namespace}/pods"


def pod(namespace: str, name: str) -> str:
    return f"{pods(namespace)}/{name}"


def job(namespace: str, name: str) -> str:
    return f"/apis/batch/v1/namespaces/{namespace}/jobs/{name}"


def events(namespace: str) -> str:
    return f"/api/v1/namespaces/{namespace}/events"


def claim(namespace: str, name: str) -> str:
    return f"/api/v1/namespaces/{namespace}/persistentvolumeclaims/{name}"


def resource_claim(namespace: str, name: str) -> str:
    return f"{DRA}/namespaces/{namespace}/resourceclaims/{name}"


def claim_template(namespace: str, name: str) -> str:
    return f"{DRA}/namespaces/{namespace}/resourceclaimtemplates/{name}"
