"""The seeds of the random trials. VGPU_TEST_SEEDS=2000 has each trial search that widely."""

import collections
import os


def seeds(usual):
    return range(int(os.environ.get("VGPU_TEST_SEEDS", usual)))


def play(history, seeds, turns):
    """Plays one history for each seed, and returns the count of what they saw."""
    seen = collections.Counter()
    for seed in seeds:
        try:
            history(seed, seen).play(turns)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}") from error
    return seen
