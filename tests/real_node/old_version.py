"""The oldest version from which an upgrade must work, taken from the repository's history."""

import subprocess

import pytest

from tests.support.chart import REPO

COMMIT = "84c0b5a"
IMAGE = "vgpu-operator:old"


def unpack(folder):
    archive = subprocess.run(["git", "-C", REPO, "archive", COMMIT], stdout=subprocess.PIPE)
    if archive.returncode:
        pytest.fail(f"the upgrade test needs commit {COMMIT}; use a full clone", pytrace=False)
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder
