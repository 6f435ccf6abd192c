import os

import pytest

from tests.agent.conftest import node
from tests.resizing.world import World
from vgpu_agent.enforcement.libraries import Libraries

__all__ = ["node"]


@pytest.fixture
def new_world(tmp_path, monkeypatch):
    monkeypatch.setattr(Libraries, "can_seed_for", lambda libraries, version: True)
    monkeypatch.setattr(os, "fsync", lambda file: None)
    return lambda *sizes_mib, **options: World(tmp_path, *sizes_mib, **options)
