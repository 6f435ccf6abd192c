"""NVIDIA's resources for MIG instances, such as nvidia.com/mig-1g.10gb. KAI's pods use them too."""

from collections.abc import Mapping, Sequence

import msgspec

from vgpu_api import mig, names
from vgpu_api.errors import InvalidError
from vgpu_api.k8s import pods, quantity
from vgpu_api.k8s.objects import Body
from vgpu_operator.parsing.dialects import reading
from vgpu_operator.parsing.dialects.containers import Outcome
from vgpu_operator.parsing.dialects.reading import Annotations, Dialect, Given, Limits


def _limits_of(given: Given) -> Limits:
    return reading.limits(sum(given.count(name) for name in given), cores=100)


def translate_profile(
    containers: Sequence[Body], outcomes: Mapping[str, Outcome], pod: Annotations
) -> None:
    """Our annotation is for the whole pod, so all its containers with GPUs must ask alike."""
    theirs = {name for name, each in outcomes.items() if each.dialect == DIALECT.name}
    foreign = (item for name in theirs for item in outcomes[name].foreign.items())
    resources = sorted({key for key, n in foreign if DIALECT.has(key) and quantity.parse(n)})
    if not resources:
        return
    if len(resources) > 1:
        raise reading.unsupported(
            " beside ".join(resources[:2]), "two profiles in one pod", "keep one"
        )
    for each in (msgspec.convert(body, pods.Container) for body in containers):
        has_gpus = any(quantity.parse(each.requests.get(name, 0)) for name in names.RESOURCES)
        if has_gpus and each.name not in theirs:
            what = f"{resources[0]} beside container {each.name}"
            raise reading.unsupported(what, "MIG and other GPUs in one pod", "split the pod")
    if not (profile := mig.profile_in(resources[0].removeprefix(mig.NVIDIA_RESOURCE))):
        example = f"{mig.NVIDIA_RESOURCE}1g.10gb"
        raise InvalidError(f"{resources[0][:80]} names no MIG profile; write it like {example}")
    pod.put(names.MIG, profile)


DIALECT = Dialect("nvidia-mig", (), _limits_of, lambda pod: None, prefix=mig.NVIDIA_RESOURCE)
