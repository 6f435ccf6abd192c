import pytest
from hypothesis import given
from hypothesis import strategies as st

from vgpu_api.errors import InvalidError
from vgpu_api.k8s import quantity


@pytest.mark.parametrize(
    ("text", "amount"),
    [
        ("8Gi", 8 * 2**30),
        ("1.5Gi", 3 * 2**29),
        ("8G", 8 * 10**9),
        ("8k", 8000),
        ("1E", 10**18),
        ("12e3", 12_000),
        ("1500m", 2),
        (7, 7),
        pytest.param("1" * 9000, quantity.LARGEST, id="9000 digits"),
        ("9Ei", quantity.LARGEST),
        ("1e999999999", quantity.LARGEST),
    ],
)
def test_amounts_are_rounded_up_and_capped(text, amount):
    assert quantity.parse(text) == amount


def test_cpu_is_counted_in_thousandths():
    assert [quantity.of_resource("cpu", text) for text in ("250m", "2", 0.1)] == [250, 2000, 100]


@pytest.mark.parametrize("text", ["", "Gi", "8GB", "8 Gi", "8gi", "1..2", "NaN"])
def test_other_text_is_refused_with_examples(text):
    with pytest.raises(InvalidError, match="write it like"):
        quantity.parse(text)


@given(st.text(alphabet="0123456789.+-eEKMGimn ", max_size=30))
def test_any_text_gives_a_bounded_amount_or_a_clear_error(text):
    try:
        amount = quantity.parse(text)
    except InvalidError:
        return
    assert abs(amount) <= quantity.LARGEST
