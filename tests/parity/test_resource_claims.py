"""Our feasible nodes against kube-scheduler's, for pods that claim another driver's devices.

CLAIM_CASES says how many cases to run, and PARITY_SEED is the seed of the first cluster.
"""

import math
import os

import pytest

from tests.parity.generator.devices import PROBES_PER_CLUSTER, generate
from tests.parity.test_random_cases import FIRST_SEED, report
from tests.support import dra

CASES = int(os.environ.get("CLAIM_CASES", 100))
SEEDS = range(FIRST_SEED, FIRST_SEED + math.ceil(CASES / PROBES_PER_CLUSTER))

pytestmark = dra.needs_dra


@pytest.fixture(scope="module")
async def cases(compare):
    return [case for seed in SEEDS for case in await compare(generate(seed))]


def test_feasible_nodes_equal_kube_schedulers(cases, capsys):
    report(cases, SEEDS, capsys)


@pytest.mark.parametrize("feature", ["selector", "constraint", "all", "allocated"])
def test_each_feature_has_sets_that_are_neither_empty_nor_everything(cases, feature):
    assert any(case.partial for case in cases if feature in case.features)
