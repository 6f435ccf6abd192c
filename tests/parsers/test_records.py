"""What one of our programs records, another reads back. A damaged record counts as none."""

import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.parsers import models
from tests.support.builders import pod
from tests.support.planning import as_pod
from vgpu_api import fences, holds, moves, names, progress, quota_marks, resizes
from vgpu_api.k8s.policies import ResourceQuota
from vgpu_api.vgpunodes import VGPUNode


def of_pod(read, key):
    def reader(document):
        manifest = pod("p", annotations={key: json.dumps(document)})
        manifest["metadata"]["uid"] = "p"
        return read(as_pod(manifest | {"status": {"nominatedNodeName": "n"}}))

    return reader


def of_node(read, key):
    return lambda document: read(msgspec.convert({"status": {"usage": {key: document}}}, VGPUNode))


def of_quota(document):
    body = {"metadata": {"annotations": {names.QUOTA_ORDER: json.dumps(document)}}}
    return quota_marks.of_quota(msgspec.convert(body, ResourceQuota))


RECORDS = {
    "hold": (holds.HoldRecord, of_pod(holds.of_pod, names.HOLD), None),
    "resize": (resizes.Record, of_pod(resizes.record_of, names.RESIZE_RECORD), resizes.Record()),
    "fences": (list[fences.FenceRecord], of_node(fences.on_node, "fences"), []),
    "moves": (dict[str, moves.MoveRecord], of_node(moves.on_node, "moves"), {}),
    "quota order": (list[quota_marks.QuotaMark], of_quota, []),
}


@pytest.mark.parametrize(("model", "read", "none"), RECORDS.values(), ids=RECORDS)
def test_a_record_is_read_whole_or_not_at_all(model, read, none):
    @settings(max_examples=60)
    @given(models.documents(model, uid=st.just("p"), node=st.just("n")) | models.anything)
    def check(document):
        try:
            record = msgspec.convert(document, model)
        except msgspec.ValidationError:
            assert read(document) == none
        else:
            assert read(document) == (record if getattr(record, "uid", "p") == "p" else none)
            assert read(json.loads(msgspec.json.encode(record))) == read(document)

    check()


@given(st.dictionaries(models.words, st.integers(0, 2500), max_size=3), st.sampled_from("pq"))
def test_a_gangs_progress_is_read_only_from_the_pod_that_it_was_written_to(roles, uid):
    read = of_pod(progress.of_pod, names.GANG_SUCCEEDED)(json.loads(progress.encode(uid, roles)))
    assert dict(read) == (roles if uid == "p" else {})
