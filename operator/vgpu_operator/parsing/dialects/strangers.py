"""Resources that look like a dialect's, but that no dialect translates."""

import difflib
import re
from collections.abc import Iterable

from vgpu_api import names
from vgpu_api.errors import InvalidError
from vgpu_api.k8s import pods
from vgpu_operator.parsing.dialects import verdicts
from vgpu_operator.parsing.dialects.key_table import Fate

_OF_GPUS = re.compile(r"(nvidia[.]com|volcano[.]sh|koordinator[.]sh)/v?gpu")
_OTHER_VENDORS = (
    "amd.com/",
    "aws.amazon.com/neuron",
    "cambricon.com/",
    "enflame.com/",
    "huawei.com/",
    "hygon.com/",
    "iluvatar.ai/",
    "kunlunxin.com/",
    "metax-tech.com/",
    "mthreads.com/",
)


def check(resource: str, known: Iterable[str]) -> None:
    """Refuses a resource that we do not translate. It would keep the pod off all our nodes."""
    if "/" not in resource:
        return
    if (row := verdicts.row_of("resource", resource)) and row.fate is Fate.REFUSED:
        raise verdicts.refusal(resource, row)
    if _OF_GPUS.match(resource):
        (meant,) = difflib.get_close_matches(resource, known, n=1, cutoff=0)
        raise InvalidError(
            f"{resource} is unknown; did you mean {meant}? If it is a name of your own, add it to "
            f"dialects.resourceAliases, or label the pod {names.ADOPT}=false"
        )


def other_vendors_device(spec: pods.PodSpec) -> str:
    """Returns a device of another vendor that the pod asks for. Only its old stack assigns one."""
    asked = (name for container in spec.all_containers for name in container.requests)
    return next((name for name in asked if name.startswith(_OTHER_VENDORS)), "")
