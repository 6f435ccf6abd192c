"""Which GPUs HAMi's and Volcano's lists of models match."""

import pytest

from tests.dialects.builders import admitted, hami, volcano
from tests.support.builders import pod

NAMES = {
    "a10": "NVIDIA A10",
    "a10g": "NVIDIA A10G",
    "a100": "NVIDIA A100-SXM4-80GB",
    "a40": "NVIDIA A40",
    "a4000": "NVIDIA RTX A4000",
    "h20": "NVIDIA H20",
    "h200": "NVIDIA H200 NVL",
    "gh200": "NVIDIA GH200 480GB",
    "l4": "NVIDIA L4",
    "l40": "NVIDIA L40",
    "l40s": "NVIDIA L40S",
    "t4": "Tesla T4",
    "t400": "NVIDIA T400",
    "4090": "NVIDIA GeForce RTX 4090",
    "6000": "NVIDIA RTX 6000 Ada Generation",
    "pro6000": "NVIDIA RTX PRO 6000 Blackwell Server Edition",
}


@pytest.fixture
def every_model(plan):
    for name, model in NAMES.items():
        card = {"uuid": f"GPU-{name}", "model": model, "memoryMiB": 16_000, "healthy": True}
        plan.add_node(name, cards=[card])
    return plan


@pytest.mark.parametrize(
    ("written", "matched"),
    [
        ("H20", {"h20"}),
        ("h200", {"h200"}),
        ("A10", {"a10"}),
        ("A40", {"a40"}),
        ("L4", {"l4"}),
        ("L40", {"l40"}),
        ("L40S, T4", {"l40s", "t4"}),
        ("NVIDIA A10", {"a10"}),
        ("NVIDIA-NVIDIA H20", {"h20"}),
        ("NVIDIA-Tesla T4", {"t4"}),
        ("409", set()),
        ("4090", {"4090"}),
        ("100", {"a100"}),
        ("RTX 6000", {"6000"}),
        ("A100-SXM", {"a100"}),
        ("SXM4-80", {"a100"}),
        ("RTX 40", {"4090"}),
    ],
)
def test_a_models_number_never_matches_a_longer_one(every_model, written, matched):
    for key, nodes in ("use", matched), ("nouse", NAMES.keys() - matched):
        listed = {f"nvidia.com/{key}-gputype": written}
        for manifest in hami(dict(listed), gpu=1), volcano(dict(listed), number=1):
            admitted(manifest)
            assert every_model.feasible(manifest) == nodes


def test_a_pattern_that_an_older_version_stored_keeps_its_meaning(every_model):
    stored = pod("p", gpu=1, annotations={"vgpu.io/models": "*H20*"})
    assert every_model.feasible(stored) == {"h20", "h200", "gh200"}
