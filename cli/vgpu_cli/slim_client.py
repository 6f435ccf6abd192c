"""Loads kubernetes-asyncio without its generated APIs, and with only the models that we ask for.

Its packages import all of them, at 30 MiB and most of a second. That counts in the agent, which
runs on every node, and in commands that people wait for.
"""

import functools
import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

_PACKAGES = ("kubernetes_asyncio", "kubernetes_asyncio.client", "kubernetes_asyncio.client.models")


def load() -> None:
    """Call it before anything imports the package, and only in a process that is all ours."""
    root, client, _ = map(_empty, _PACKAGES)
    root.client = client
    client.Configuration = importlib.import_module(".configuration", client.__name__).Configuration
    client.ApiClient = importlib.import_module(".api_client", client.__name__).ApiClient


def _empty(name: str) -> Any:
    """Registers a package without running its `__init__`. Its submodules stay importable."""
    spec = importlib.util.find_spec(name)
    assert spec is not None
    return sys.modules.setdefault(name, importlib.util.module_from_spec(spec))


def model(name: str) -> Any:
    """Returns one generated model, such as V1Container, without loading the others."""
    return getattr(importlib.import_module(_model_modules()[name.lower()]), name)


@functools.cache
def _model_modules() -> dict[str, str]:
    *_, models = map(_empty, _PACKAGES)
    stems = (file.stem for file in Path(models.__path__[0]).iterdir())
    return {stem.replace("_", ""): f"{models.__name__}.{stem}" for stem in stems}
