import json

import pytest

from tests.support.builders import pod
from tests.support.planning import as_pod
from vgpu_api import slices
from vgpu_api.errors import InvalidError
from vgpu_api.slices import Slice

VERSION_1 = '{"v":1,"uid":"p","containers":{"main":[{"gpu":"GPU-a","memoryMiB":8192,"cores":30}]}}'
HELD = {"main": (Slice("GPU-a", 8192, 30),)}


def read(annotation):
    return slices.of_pod(as_pod(pod("p", gpu=1, annotations={"vgpu.io/slices": annotation})))


def test_the_annotation_keeps_its_published_form():
    assert slices.encode(slices.Assignment(1, "p", HELD)) == VERSION_1
    assert read(VERSION_1) == HELD


def test_further_fields_are_optional():
    assert read(json.dumps(json.loads(VERSION_1) | {"charge": 300})) == HELD


@pytest.mark.parametrize(
    ("annotation", "problem"),
    [
        ("", "is malformed"),
        ("GPU-a,8192,30", "is malformed"),
        ('{"x":' + "[" * 100_000, "is malformed"),
        (VERSION_1.replace("8192", "-1"), "is malformed"),
        (VERSION_1.replace("8192", "9" * 30), "is malformed"),
        (VERSION_1.replace('"v":1', '"v":2'), "is malformed"),
        (VERSION_1.replace('"p"', '"other"'), "copied from another pod"),
        (VERSION_1.replace("main", "ghost"), "container that the pod does not have"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_annotation_is_refused(annotation, problem):
    with pytest.raises(InvalidError, match=f"{problem}.*recreate the pod"):
        read(annotation)
