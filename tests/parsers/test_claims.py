"""Whatever a claim, its allocation or a selector says, it is understood or refused in words."""

import contextlib

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.parsers import models, strategies
from vgpu_api import claims
from vgpu_api.errors import InvalidError
from vgpu_api.k8s.resource_claims import Device, DeviceClaim, DeviceClass, ResourceClaim
from vgpu_api.slices import Slice
from vgpu_operator.core.model import cel
from vgpu_operator.parsing import claim_specs

amounts = st.dictionaries(
    st.sampled_from(["memory", "memoryPercent", "cores", "other"]),
    strategies.amounts | models.anything,
    max_size=2,
)
parameters = amounts.map(lambda each: each | {"apiVersion": "vgpu.io/v1alpha1", "kind": "Slice"})
configs = st.lists(
    (parameters | models.anything).map(
        lambda p: {"opaque": {"driver": claims.DRIVER, "parameters": p}}
    ),
    max_size=2,
)
operands = st.sampled_from(
    [
        *("device.driver", 'device.attributes["d"].a', 'device.capacity["d"].a', "device", "1"),
        *("true", '"1.2.3"', '"8Gi"', '"1e999"', '"1.0.0-²"', f'"{models.LONG}.0.0"', "{}", "[]"),
        *('{"quantity": "x"}', '{"semver": 1}', "9223372036854775807"),
    ]
)
FORMS = [
    *("quantity({})", "semver({})", "semver({}, true)", "isSemver({})", "isQuantity({})", "!{}"),
    *("{}.major()", "{}.asInteger()", "{}.isInteger()", "{}.asApproximateFloat()", "({}"),
    *("{}.compareTo({})", "{}.isLessThan({})", "{}.add({})", "({} == {})", "({} / {})"),
]
expressions = st.recursive(
    operands,
    lambda inner: st.builds(str.format, st.sampled_from(FORMS), inner, inner),
    max_leaves=5,
)


@settings(max_examples=150)
@given(
    models.documents(
        DeviceClaim,
        "a",
        "memory",
        config=configs,
        device_class_name=st.sampled_from([claims.DEVICE_CLASS, "nic"]),
        expression=expressions,
    )
)
def test_any_claim_asks_for_32_gpus_at_most_or_is_refused(document):
    devices = msgspec.convert(document, DeviceClaim)
    with contextlib.suppress(InvalidError):
        asks = claim_specs.asks_of(devices, {})
        assert sum(ask.gpus for ask in asks) <= 32
        assert all(
            ask.gpus > 0 and bool(ask.memory_mib) != bool(ask.memory_percent) for ask in asks
        )
        assert claim_specs.parse(devices, {"nic": DeviceClass()}).asks == asks


def allocated(config, results):
    allocation = {"devices": {"config": [config], "results": results}}
    body = {"metadata": {"uid": "c"}, "status": {"allocation": allocation}}
    return msgspec.convert(msgspec.json.decode(msgspec.json.encode(body)), ResourceClaim)


held = st.builds(
    Slice, st.sampled_from(["GPU-A", "GPU-b"]), st.integers(1, 2**20), st.integers(0, 100)
)


@given(
    st.dictionaries(st.sampled_from("ab"), st.tuples(held), min_size=1),
    st.sampled_from(claims.Assignment.__struct_encode_fields__),
    models.anything,
)
def test_an_assignment_is_read_as_it_was_written_and_a_damaged_one_gives_no_other_gpus(
    requests, field, damage
):
    assignment = claims.Assignment(uid="c", requests=requests)
    config, results = assignment.as_config(), assignment.results("n")
    assert claims.assignment_of(allocated(config, results)) == assignment
    config.opaque.parameters[field] = damage
    with contextlib.suppress(InvalidError):
        assert claims.assignment_of(allocated(config, results)).requests == requests


@settings(max_examples=300)
@given(expressions | models.words, models.documents(Device, "a", "1.2.3", "8Gi"))
def test_any_selector_gives_a_verdict_on_any_device_or_is_refused(expression, document):
    with contextlib.suppress(InvalidError):
        verdict = cel.compiled(expression).accepts("d", msgspec.convert(document, Device))
        assert isinstance(verdict, bool)
