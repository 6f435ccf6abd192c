"""The stub driver in GKE's layout, which reaches containers with no NVIDIA runtime."""

import shutil
import tempfile
from pathlib import Path

from tests import stub_driver

LIBRARY_PATH = "/usr/local/nvidia/lib64"
"""Where a slice's container has the libraries."""
FOLDER = "/home/kubernetes/bin/nvidia/lib64"


def install(sandbox):
    with tempfile.TemporaryDirectory() as root:
        built = stub_driver.build(Path(root))
        shutil.copytree(built, sandbox.path(FOLDER))
