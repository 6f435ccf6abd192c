"""Model patterns with stars, against the standard library's matching."""

import fnmatch
import random

from vgpu_operator.core.model.pods import GpuRules


def test_a_star_stands_for_anything():
    rng, outcomes = random.Random(1), set()
    for _ in range(3000):
        model = "".join(rng.choices("ab ", k=rng.randint(0, 6)))
        pattern = "*".join("".join(rng.choices("ab*", k=rng.randint(0, 3))) for _ in range(2))
        outcomes.add(expected := fnmatch.fnmatchcase(model, pattern))
        assert GpuRules(models=(pattern,)).allows_model(model) == expected, (model, pattern)
    assert outcomes == {True, False}
