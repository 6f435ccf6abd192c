"""The corners of selectors. `tests/parity` compares the ordinary ones with kube-scheduler."""

import msgspec
import pytest

from tests.support.dra import DRIVER, OWN
from vgpu_api.errors import InvalidError
from vgpu_api.k8s.resource_claims import Device
from vgpu_operator.core.model import cel

DEVICE = msgspec.convert({"name": "a", "attributes": {"up": {"bool": False}}}, Device)


@pytest.mark.parametrize(
    "expression",
    [
        f"!{OWN}.up",
        "semver('1.0.0-alpha.2').isLessThan(semver('1.0.0-alpha.10'))",
        "semver('1.0.0-9').isLessThan(semver('1.0.0-a'))",
        "semver('1.0.0+a') == semver('v1', true) && !isSemver('1.0')",
        "quantity('1500m').sub(1).asApproximateFloat() == 0.5",
        "quantity('4Pi').isGreaterThan(quantity('3Pi')) && !quantity('1m').isInteger()",
        "!isQuantity('much') && quantity('1k').asInteger() == 1000",
    ],
)
def test_a_selector_is_true_as_in_kubernetes(expression):
    assert cel.compiled(expression).accepts(DRIVER, DEVICE)


@pytest.mark.parametrize(
    "expression",
    [
        f"{OWN}.missing",
        "device.driver",
        "quantity('much') == quantity('1')",
        "lists.range(9000).all(a, lists.range(9000).all(b, a + b >= 0))",
    ],
)
def test_a_selector_without_a_verdict_is_an_error(expression):
    with pytest.raises(InvalidError):
        cel.compiled(expression).accepts(DRIVER, DEVICE)
