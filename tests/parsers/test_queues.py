"""Whatever a queue of ours or of another project says, it is understood or refused in words."""

import json
import re

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.parsers import models, strategies
from vgpu_api.k8s.policies import VGPUQueue
from vgpu_cli.check.files import Manifest
from vgpu_cli.conversion import elastic_quotas, kai, tree, volcano
from vgpu_operator.core.model.queue_tree import QueueTree
from vgpu_operator.parsing import policies
from vgpu_operator.parsing.dialects.options import DEFAULT

KOORDINATORS = "quota.scheduling.koordinator.sh/"
names = st.sampled_from(["a", "b", "c"])
amounts = st.dictionaries(
    st.sampled_from(["nvidia.com/gpu", "volcano.sh/vgpu-number", "koordinator.sh/gpu-core", "cpu"]),
    strategies.amounts | st.floats(),
    max_size=2,
)
shares = st.dictionaries(
    st.sampled_from(["quota", "limit", "overQuotaWeight"]), models.numbers | st.floats()
)
SPECS = {
    "scheduling.volcano.sh/v1beta1 Queue": models.documents(
        volcano._Spec, parent=names, capability=amounts, deserved=amounts, resource=amounts
    ),
    "scheduling.run.ai/v2 Queue": models.documents(
        kai._Spec, "1h", parent_queue=names, resources=st.fixed_dictionaries({"gpu": shares})
    ),
    "scheduling.sigs.k8s.io/v1alpha1 ElasticQuota": models.documents(
        elastic_quotas._Spec, min=amounts, max=amounts
    ),
    "scheduling.x-k8s.io/v1alpha1 ElasticQuota": models.documents(
        elastic_quotas._Spec, min=amounts, max=amounts
    ),
}
keys = st.dictionaries(
    st.sampled_from([KOORDINATORS + key for key in ("parent", "shared-weight", "namespaces")]),
    names | amounts.map(json.dumps) | models.words,
    max_size=1,
)


@st.composite
def foreign_queues(draw):
    kind = draw(st.sampled_from(list(SPECS)))
    metadata = {"name": draw(names), "labels": draw(keys), "annotations": draw(keys)}
    body = dict(zip(("apiVersion", "kind"), kind.split(), strict=True)) | {"metadata": metadata}
    return Manifest("f", body | {"spec": draw(SPECS[kind] | models.anything)})


@settings(max_examples=150)
@given(st.lists(foreign_queues(), max_size=3))
def test_each_foreign_queue_becomes_one_that_we_can_read_or_is_refused_by_name(manifests):
    converted = tree.convert(manifests, DEFAULT)
    assert len(converted.queues) + len(converted.errors) == len(manifests)
    assert all(re.match(r"f: \w+/[abc]: ", error) for error in converted.errors)
    for body in converted.queues:
        queue = policies.queue(msgspec.json.decode(json.dumps(body), type=VGPUQueue))
        assert not queue.problem
        assert 0 < queue.weight <= 10**6
        for amount in body["spec"]["guaranteed"], body["spec"].get("limit", "0"):
            assert re.fullmatch(r"[0-9.]{1,20}", amount)  # As the CRD demands.


@given(
    st.lists(
        models.documents(
            VGPUQueue,
            *("a", "b", "h100", "1", "2", "1h"),
            metadata=st.fixed_dictionaries({"name": names}),
            weight=st.floats(0, 10**6, exclude_min=True),
        ),
        max_size=3,
        unique_by=lambda each: each["metadata"]["name"],
    )
)
def test_any_queues_with_pools_and_durations_make_a_tree_that_says_which_are_invalid(documents):
    queues = [policies.queue(msgspec.convert(each, VGPUQueue)) for each in documents]
    found = QueueTree(queues)
    for queue in queues:
        assert found.is_valid(queue.name) != bool(found.problems.get(queue.name))
        assert not (queue.problem and found.is_valid(queue.name))
