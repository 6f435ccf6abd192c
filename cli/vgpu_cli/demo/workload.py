"""The demo's nodes and pods."""

from typing import Any

from vgpu_api import names

NODES = {
    "big": "gpus: [{model: A100-80GB}, {model: A100-80GB}, {model: A100-80GB}]",
    "small": "gpus: [{model: T4}, {model: T4}]",
    "desktop": "gpus: [{model: RTX-4090, registerEvents: NOT_SUPPORTED}]",
}
# This one joins after the tour, for the user's own pods. Its driver can cap memory.
SPARE = "spare"
SPARE_GPUS = 8
SPARE_MACHINE = f"driver: 615.10.01\ngpus: [{', '.join(['{model: A100-40GB}'] * SPARE_GPUS)}]"
WAITING = "latecomer"
BORROWER = "trainer"
SHRUNK, SHRUNK_TO = "notebook-2", "1Gi"
MOVABLE = "chatbot"
MOVED_FOR = "evaluation"
GANG = ("worker-0", "worker-1")
# By pod and container, the MiB and the compute that its process uses. The others have none.
USE = {
    BORROWER: {"main": (74_000, 97)},
    "llm": {"main": (15_200, 22)},
    "search": {"embed": (2100, 9), "rank": (3600, 4)},
    "renderer": {"main": (10_900, 48)},
    "notebook-1": {"main": (3500, 35)},
    "notebook-2": {"main": (600, 0)},
}


def queues() -> list[dict[str, Any]]:
    specs = {
        "lab": {"guaranteed": 3},
        "research": {"parent": "lab", "guaranteed": 2},
        "students": {"parent": "lab", "limit": 2},
    }
    kind = {"apiVersion": names.API_VERSION, "kind": "VGPUQueue"}
    return [kind | {"metadata": {"name": name}, "spec": spec} for name, spec in specs.items()]


def profile() -> dict[str, Any]:
    selector = {"matchLabels": {"kubernetes.io/hostname": SPARE}}
    kind = {"apiVersion": names.API_VERSION, "kind": "VGPUProfile", "metadata": {"name": SPARE}}
    return kind | {"spec": {"nodeSelector": selector, "driverLimits": True}}


def gang() -> list[dict[str, Any]]:
    labels = {names.QUEUE: "research", names.GANG: "finetune"}
    annotations = {names.GANG_MIN: str(len(GANG)), names.MODELS: "A100"}
    return [
        _pod(name, [_container("main")], labels=labels, annotations=annotations) for name in GANG
    ]


def pods() -> list[dict[str, Any]]:
    return [
        _pod(BORROWER, [_container("main", gpu=2)], labels={names.QUEUE: "students"}),
        _pod("llm", [_container("main", memory="48Gi", cores=60)]),
        _pod(
            "search",
            [_container("embed", memory="6Gi", cores=20), _container("rank", memory="4Gi")],
            init=[_container("warm-up", memory="12Gi")],
        ),
        _pod("renderer", [_container("main", cores=50)], annotations={names.MODELS: "RTX 4090"}),
        *(
            _pod(
                f"notebook-{number}",
                [_container("main", memory="4Gi")],
                annotations={names.MODELS: "T4"},
            )
            for number in range(1, 4)
        ),
        _pod(WAITING, [_container("main", memory="60Gi")]),
    ]


def deployment() -> dict[str, Any]:
    labels, annotations = {"app": MOVABLE}, {names.MODELS: "T4", names.MOVABLE: "true"}
    template = _pod("", [_container("main", memory="4Gi")], labels=labels, annotations=annotations)
    spec = {"selector": {"matchLabels": labels}, "template": template}
    return {"metadata": {"name": MOVABLE}, "spec": spec}


def whole_t4() -> dict[str, Any]:
    return _pod(MOVED_FOR, [_container("main")], annotations={names.MODELS: "T4"})


def _container(name: str, **limits: str | int) -> dict[str, Any]:
    resources = {names.PREFIX + key: str(value) for key, value in ({"gpu": 1} | limits).items()}
    return {"name": name, "image": "cuda-app", "resources": {"limits": resources}}


def _pod(
    name: str,
    containers: list[dict[str, Any]],
    *,
    init: list[dict[str, Any]] | None = None,
    labels: dict[str, str] | None = None,
    annotations: dict[str, str] | None = None,
) -> dict[str, Any]:
    return {
        "metadata": {"name": name, "labels": labels, "annotations": annotations},
        "spec": {"containers": containers, "initContainers": init},
    }
