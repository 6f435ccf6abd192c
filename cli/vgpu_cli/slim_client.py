"""Loads only what we use of kubernetes-asyncio: its reader of kubeconfigs, and single models.

Its packages import every generated API and model, at 30 MiB and most of a second. That counts in
the agent, which runs on every node, and in commands that people wait for.
"""

import functools
import importlib
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

_PACKAGES = ("kubernetes_asyncio", "kubernetes_asyncio.client", "kubernetes_asyncio.client.models")
_CA_FILE = "SSL_CERT_FILE"


def load() -> None:
    """Call it before anything imports the package, and only in a process that is all ours."""
    root, client, _ = map(_empty, _PACKAGES)
    root.client = client
    _empty("urllib3")  # It is imported for a method that nothing calls.
    client.Configuration = importlib.import_module(".configuration", client.__name__).Configuration
    client.ApiClient = None
    _import_aiohttp()


def _import_aiohttp() -> None:
    """It would parse the system's CAs twice, for defaults. Each request has a context of ours."""
    chosen = os.environ.get(_CA_FILE)
    os.environ[_CA_FILE] = os.devnull
    importlib.import_module("aiohttp")
    del os.environ[_CA_FILE]
    if chosen is not None:
        os.environ[_CA_FILE] = chosen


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
