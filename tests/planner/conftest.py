import pytest

from tests.support.planning import Plan


@pytest.fixture
def plan():
    return Plan()
