"""What `vgpu check` makes of claims, and what the chart installs for them."""

import json

import pytest
import yaml

from tests.cli.test_check import check
from tests.support import builders, chart, dra
from tests.support.dra import devices, gpus, naming, nics
from tests.support.webhook import PLAIN


def checked(spec):
    pod = naming(builders.pod("p", spec=PLAIN), "t", source="resourceClaimTemplateName")
    code, output = check("-o", "json", stdin=yaml.dump_all([pod, dra.template("t", spec)]))
    return code, json.loads(output)


def test_check_shows_what_a_claim_would_get():
    code, report = checked(devices(gpus(count=2, capacity={"requests": {"memory": "8Gi"}})))
    [pod] = report["pods"]
    assert (code, pod["scheduler"], pod["warnings"]) == (0, "vgpu", [])
    assert (pod["containers"][0]["gpus"], pod["containers"][0]["memoryMiB"]) == (2, 8192)


@pytest.mark.parametrize(
    ("spec", "code", "words"),
    [
        (devices(nics(of="gpu.nvidia.com")), 0, "gpu.nvidia.com, which vgpu does not translate"),
        (devices(nics(of="hami-core-gpu.project-hami.io")), 0, "does not translate"),
        (devices(gpus(capacity={"requests": {"cores": 5}}), memory="1Gi"), 0, "several places"),
        (devices(gpus(), memory="8"), 1, "8 means bytes"),
        (devices(gpus(adminAccess=True)), 1, "adminAccess is not supported"),
        ("nonsense", 1, "ResourceClaimTemplate/t is not valid"),
    ],
)
def test_check_says_what_a_claim_would_not_get(spec, code, words):
    found, report = checked(spec)
    assert (found, words in json.dumps(report)) == (code, True)


@pytest.mark.parametrize(("version", "names"), [("1.33.0", []), ("1.34.0", ["gpu.vgpu.io"])])
async def test_the_chart_has_a_device_class_only_where_kubernetes_has_dra(version, names):
    classes = await chart.objects("DeviceClass", f"--kube-version={version}")
    assert [each["metadata"]["name"] for each in classes] == names
