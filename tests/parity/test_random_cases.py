"""Our feasible nodes against kube-scheduler's, on seeded random clusters and pods.

PARITY_CASES says how many cases to run, and PARITY_SEED is the seed of the first cluster. To repeat
only the cluster of a mismatch, set PARITY_SEED to its seed and PARITY_CASES to 1.
"""

import math
import os

import pytest

from tests.parity.generator.scenarios import FEATURES, PROBES_PER_CLUSTER, generate

QUICK_CASES = 750
CASES = int(os.environ.get("PARITY_CASES", QUICK_CASES))
FIRST_SEED = int(os.environ.get("PARITY_SEED", 0))
SEEDS = range(FIRST_SEED, FIRST_SEED + math.ceil(CASES / PROBES_PER_CLUSTER))

needs_many_cases = pytest.mark.skipif(CASES < QUICK_CASES, reason="too few cases for a share")


@pytest.fixture(scope="module")
async def cases(compare):
    return [case for seed in SEEDS for case in await compare(generate(seed))]


def partial_share(cases):
    return sum(case.partial for case in cases) / len(cases)


def report(cases, seeds, capsys):
    """Prints the totals, and fails on any mismatch."""
    mismatches = [case for case in cases if case.ours != case.theirs]
    summary = (
        f"{len(cases)} cases on {len(seeds)} clusters: {len(mismatches)} mismatches; "
        f"{partial_share(cases):.0%} of the sets hold some nodes but not all"
    )
    with capsys.disabled():
        print(f"\n{summary}")
    if mismatches:
        pytest.fail("\n\n".join([summary, *map(str, mismatches)]), pytrace=False)


def test_feasible_nodes_equal_kube_schedulers(cases, capsys):
    report(cases, SEEDS, capsys)


@needs_many_cases
def test_most_sets_are_neither_empty_nor_everything(cases):
    assert partial_share(cases) > 0.5


@needs_many_cases
@pytest.mark.parametrize("feature", FEATURES)
def test_each_feature_has_sets_that_are_neither_empty_nor_everything(cases, feature):
    assert sum(case.partial for case in cases if feature in case.features) >= 5
