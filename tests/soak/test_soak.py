"""A short soak. `make soak` is the long one."""

import shutil
import tempfile
from pathlib import Path

import pytest

from tests.soak.run import Soak
from tests.support import dra

LAG_S = 10  # So long that a loaded machine cannot make an operator look slow.


@pytest.mark.timeout(900)
async def test_a_short_soak_with_every_kind_of_fault_finds_no_violation():
    folder = Path(tempfile.mkdtemp(prefix="vgpu-soak-"))  # Short, because it holds sockets.
    soak = Soak(folder, seed=1, pods=150, faults=14, nodes=4, lag_s=LAG_S)
    await soak.run()
    assert soak.violations == [], f"the logs are in {folder}"
    assert len(soak.faults.done) == 14
    assert soak.rig.auditor.tally["admitted"] > 0
    for feature in "fences", "gates lifted", "holds", "reservations that became Ended":
        assert soak.rig.auditor.features[feature] > 0, feature
    for feature in "binds to a MIG instance", "binds of a Job's pods", "resizes asked for":
        assert soak.rig.auditor.features[feature] > 0, feature
    assert soak.rig.auditor.features["binds with a claim"] > 0 or not dra.IS_SERVED
    shutil.rmtree(folder)
