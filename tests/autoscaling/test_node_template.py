"""`vgpu node-template`."""

import msgspec
import pytest
import yaml

from tests.support import builders
from vgpu_api import autoscaling
from vgpu_api.errors import InvalidError
from vgpu_api.vgpunodes import VGPUNode
from vgpu_cli.node_template import formats, sources

EIGHT_A100 = {
    "vgpu.io/gpu": "160",
    "vgpu.io/memory": "651200Mi",
    "vgpu.io/memory-percent": "800",
    "vgpu.io/cores": "800",
}


async def printed(cluster, *arguments):
    code, output = await cluster.vgpu("node-template", *arguments)
    assert code == 0, output
    return list(yaml.safe_load_all(output))


async def test_a_model_and_a_count_give_what_each_reader_needs(cluster):
    aws, azure, gce, overlay, values = await printed(cluster, "--model=a100-80gb", "--count=8")
    name, tags = "8xa100-sxm4-80gb", "k8s.io/cluster-autoscaler/node-template"
    assert aws == {
        f"{tags}/label/vgpu.io/enabled": "true",
        f"{tags}/label/vgpu.io/node-template": name,
        **{f"{tags}/resources/{key}": value for key, value in EIGHT_A100.items()},
    }
    assert azure["k8s.io_cluster-autoscaler_node-template_resources_vgpu.io_cores"] == "800"
    assert ";extended_resources=vgpu.io/gpu=160," in gce["AUTOSCALER_ENV_VARS"]
    assert overlay["spec"]["capacity"] == EIGHT_A100
    [template] = autoscaling.parse(yaml.safe_dump(values["autoscaling"])).node_templates
    assert (template.name, template.capacity) == (name, EIGHT_A100)


async def test_a_live_node_gives_its_pool_its_cost_and_its_name(cluster):
    cards = builders.gpus("n", 20_000, 19_000, model="Odd GPU", slots=4, cost=0.5)
    cards[1]["foreignMiB"] = 1000
    labels = {autoscaling.TEMPLATE: "mine"}
    await cluster.add_node("n", cards=cards, status={"pool": "odd"}, labels=labels)
    [values] = await printed(cluster, "n", "--for=chart")
    own = {"name": "mine", "model": "Odd GPU", "gpus": 2, "memoryMiB": 20_000}
    assert values["autoscaling"]["nodeTemplates"] == [
        own | {"slots": 4, "cost": 0.5, "pool": "odd"}
    ]


@pytest.mark.parametrize(("reader", "steered"), [("karpenter",) * 2, ("aws", "cluster-autoscaler")])
def test_the_charts_value_steers_the_autoscaler_that_is_printed_for(reader, steered):
    text = formats.for_readers([reader, "chart"], sources.of_model("T4", 1, "", ""), {})
    assert autoscaling.parse(text.partition("---")[2]).autoscaler == steered


def test_the_same_gpus_in_a_pool_get_another_name():
    assert len({sources.of_model("T4", 1, pool, "").name for pool in ("", "t4")}) == 2


def test_scaled_memory_counts_in_the_totals_but_not_in_one_slice():
    cards = builders.gpus("n", 15_000, maxSliceMiB=10_000)
    template = sources.of_node(msgspec.convert(builders.vgpunode("n", cards), VGPUNode), "")
    assert (template.size_mib, template.capacity["vgpu.io/memory-percent"]) == (10_000, "150")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: sources.of_model("A100", 1, "", ""), "A100-40GB, A100-80GB; for another"),
        (lambda: sources.of_model("GB10", 1, "", ""), "name a live node"),
        (lambda: sources.of_model("T4", 1, "", "no good"), "give a --name"),
        (lambda: sources.labels_in(["a=b;c"]), "is no label"),
        (lambda: autoscaling.parse("{autoscaler: other}"), "vgpu node-template --for chart"),
        (lambda: autoscaling.parse("nodeTemplates: [{name: a}]"), "model"),
    ],
)
def test_bad_input_gets_its_cause_and_its_cure(call, words):
    with pytest.raises(InvalidError, match=words):
        call()
