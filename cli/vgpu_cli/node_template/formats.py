"""Writes a template as each cloud's autoscaler reads it, and as the chart does."""

import re
from collections.abc import Mapping, Sequence

import msgspec
import yaml

from vgpu_api import autoscaling
from vgpu_api.autoscaling import Autoscaler, NodeTemplate

Labels = Mapping[str, str]

_TAGS = "k8s.io/cluster-autoscaler/node-template"
_TAINT = f"{autoscaling.STARTING.key}=true:{autoscaling.STARTING.effect}"


def for_readers(readers: Sequence[str], template: NodeTemplate, labels: Labels) -> str:
    writers = {"aws": aws, "azure": azure, "gce": gce, "karpenter": karpenter}
    is_karpenter = writers.keys() & readers == {"karpenter"}
    autoscaler = Autoscaler.KARPENTER if is_karpenter else Autoscaler.CLUSTER_AUTOSCALER
    return "---\n".join(
        writers[each](template, labels) if each in writers else chart(template, autoscaler)
        for each in readers
    )


def chart(template: NodeTemplate, autoscaler: Autoscaler) -> str:
    steering = msgspec.to_builtins({"autoscaler": autoscaler, "nodeTemplates": [template]})
    return "# Add this to the chart's values.\n" + _yaml({"autoscaling": steering})


def aws(template: NodeTemplate, labels: Labels) -> str:
    heading = "# Tags of the Auto Scaling group.\n"
    return heading + _yaml(_tags(template, labels)) + _for_the_kubelet(template, labels)


def azure(template: NodeTemplate, labels: Labels) -> str:
    """A tag's name cannot have a slash there, and an underscore stands for one."""
    tags = {
        key.replace("_", "~2").replace("/", "_"): value
        for key, value in _tags(template, labels).items()
    }
    return "# Tags of the scale set.\n" + _yaml(tags) + _for_the_kubelet(template, labels)


def gce(template: NodeTemplate, labels: Labels) -> str:
    variables = (
        f"node_labels={_pairs(_labels(template, labels))};"
        f"extended_resources={_pairs(template.capacity)}"
    )
    heading = "# Add these to the variable in the instance template's kube-env.\n"
    return heading + _yaml({"AUTOSCALER_ENV_VARS": variables}) + _for_the_kubelet(template, labels)


def karpenter(template: NodeTemplate, labels: Labels) -> str:
    requirement = {"key": autoscaling.TEMPLATE, "operator": "In", "values": [template.name]}
    overlay = {
        "apiVersion": "karpenter.sh/v1alpha1",
        "kind": "NodeOverlay",
        "metadata": {"name": f"vgpu-{re.sub('[^a-z0-9]+', '-', template.name.lower())}"},
        "spec": {"requirements": [requirement], "capacity": template.capacity},
    }
    of_pool = {
        "metadata": {"labels": _labels(template, labels)},
        "spec": {"startupTaints": [msgspec.to_builtins(autoscaling.STARTING)]},
    }
    note = "Give a NodePool, whose instance types all have these GPUs, this spec.template:\n"
    comment = "".join(f"# {line}\n" for line in (note + _yaml(of_pool)).splitlines())
    return _yaml(overlay) + comment


def _labels(template: NodeTemplate, labels: Labels) -> dict[str, str]:
    return {**labels, autoscaling.TEMPLATE: template.name}


def _tags(template: NodeTemplate, labels: Labels) -> dict[str, str]:
    parts = {"label": _labels(template, labels), "resources": template.capacity}
    return {
        f"{_TAGS}/{part}/{key}": value
        for part, values in parts.items()
        for key, value in values.items()
    }


def _for_the_kubelet(template: NodeTemplate, labels: Labels) -> str:
    return (
        "# Give the nodes themselves these labels and this taint, as with the kubelet's flags:\n"
        f"#   --node-labels={_pairs(_labels(template, labels))}\n"
        f"#   --register-with-taints={_TAINT}\n"
    )


def _pairs(values: Labels) -> str:
    return ",".join(f"{key}={value}" for key, value in values.items())


def _yaml(value: object) -> str:
    return yaml.safe_dump(value, sort_keys=False, width=10_000)
