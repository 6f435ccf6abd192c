"""The demo's nodes and pods."""

from typing import Any

from vgpu_api import names

NODES = {
    "big": "gpus: [{model: A100-80GB}, {model: A100-80GB}, {model: A100-80GB}]",
    "small": "gpus: [{model: T4}, {model: T4}]",
    "desktop": "gpus: [{model: RTX-4090, registerEvents: NOT_SUPPORTED}]",
}
WAITING = "latecomer"


def pods() -> list[dict[str, Any]]:
    return [
        _pod("trainer", [_container("main", gpu=2)]),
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
            for number in range(1, 5)
        ),
        _pod(WAITING, [_container("main", memory="60Gi")]),
    ]


def _container(name: str, **limits: str | int) -> dict[str, Any]:
    resources = {names.PREFIX + key: str(value) for key, value in ({"gpu": 1} | limits).items()}
    return {"name": name, "image": "cuda-app", "resources": {"limits": resources}}


def _pod(
    name: str,
    containers: list[dict[str, Any]],
    *,
    init: list[dict[str, Any]] | None = None,
    annotations: dict[str, str] | None = None,
) -> dict[str, Any]:
    return {
        "metadata": {"name": name, "annotations": annotations},
        "spec": {
            "schedulerName": names.SCHEDULER,
            "containers": containers,
            "initContainers": init,
        },
    }
