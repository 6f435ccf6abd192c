"""The ResourceClaims and templates that a draft names, among the inputs or in a cluster."""

from collections.abc import Iterable, Iterator, Mapping

import msgspec

from vgpu_api import claims
from vgpu_api.errors import InvalidError
from vgpu_api.k8s.objects import Object, Owner
from vgpu_api.k8s.pods import Pod, PodClaim
from vgpu_api.k8s.resource_claims import (
    ClaimMetadata,
    DeviceClaim,
    DeviceClass,
    ResourceClaim,
    ResourceClaimSpec,
    ResourceClaimTemplate,
)
from vgpu_cli.check.files import Manifest
from vgpu_operator.parsing import claim_specs
from vgpu_operator.parsing.claim_specs import Claimed
from vgpu_operator.webhook import claim_defaulting

_CLAIM, _TEMPLATE = "ResourceClaim", "ResourceClaimTemplate"
_OTHER_GPU_CLASSES = ("gpu.nvidia.com", "mig.nvidia.com", "hami-core-gpu.project-hami.io")


class ClaimSpecs:
    """Has what each claim and template asks for, as the webhook would leave it."""

    def __init__(
        self,
        inputs: Iterable[Manifest],
        namespace: str,
        stored: Iterable[Object] = (),
        classes: Iterable[DeviceClass] = (),
    ) -> None:
        """The inputs come on top of what a cluster has `stored`."""
        self.errors: list[str] = []
        self.classes = {each.key: each for each in classes}
        self._specs: dict[tuple[str, str], DeviceClaim] = {}
        self._warnings: dict[tuple[str, str], list[str]] = {}
        for each in stored:
            self._add(each.key, each)
        for manifest in (each for each in inputs if each.group == "resource.k8s.io"):
            try:
                self._read(manifest, namespace)
            except (InvalidError, msgspec.ValidationError, AttributeError) as error:
                title = f"{manifest.kind}/{manifest.name}"
                self.errors.append(f"{manifest.file}: {title} is not valid: {error}")

    def claimed_by(self, pod: Pod) -> Claimed | None:
        return claim_specs.claimed_by(pod, self._of(pod), self.classes)

    def warnings(self, pod: Pod) -> Iterator[str]:
        for entry in pod.spec.resource_claims:
            yield from self._warnings.get(_source_of(pod, entry), ())
        for own, devices in self._of(pod).items():
            for name in sorted(claim_specs.class_names(devices).intersection(_OTHER_GPU_CLASSES)):
                yield (
                    f"claim {own} is for the class {name}, which vgpu does not translate; for a "
                    f"slice, write deviceClassName: {claims.DEVICE_CLASS}"
                )

    def made_for(self, pod: Pod) -> tuple[Pod, list[ResourceClaim]]:
        """The pod as the controller manager would leave it, and the claims that it names."""
        specs, statuses, made = self._of(pod), [], []
        for entry in (each for each in pod.spec.resource_claims if each.name in specs):
            name = entry.resource_claim_name or f"{pod.metadata.name}-{entry.name}"
            metadata = ClaimMetadata(
                name=name,
                namespace=pod.metadata.namespace,
                resource_version="0",
                owner_references=(Owner(pod.metadata.uid, controller=True),),
            )
            made.append(ResourceClaim(metadata, ResourceClaimSpec(specs[entry.name])))
            statuses.append(PodClaim(entry.name, name))
        status = msgspec.structs.replace(pod.status, resource_claim_statuses=tuple(statuses))
        return msgspec.structs.replace(pod, status=status), made

    def _of(self, pod: Pod) -> Mapping[str, DeviceClaim]:
        sources = ((each.name, _source_of(pod, each)) for each in pod.spec.resource_claims)
        return {own: self._specs[source] for own, source in sources if source in self._specs}

    def _read(self, manifest: Manifest, namespace: str) -> None:
        if manifest.kind == "DeviceClass":
            self.classes[manifest.name] = msgspec.convert(manifest.body, DeviceClass)
        elif manifest.kind in (_CLAIM, _TEMPLATE):
            if not (version := manifest.body["apiVersion"]).endswith("/v1"):
                raise InvalidError(f"vgpu does not read {version}; write resource.k8s.io/v1")
            warnings = claim_defaulting.admit(manifest.body)
            model = ResourceClaim if manifest.kind == _CLAIM else ResourceClaimTemplate
            source = msgspec.convert(manifest.body, model)
            key = f"{source.metadata.namespace or namespace}/{manifest.name}"
            self._add(key, source)
            self._warnings[manifest.kind, key] = warnings

    def _add(self, key: str, source: Object) -> None:
        if isinstance(source, ResourceClaim):
            self._specs[_CLAIM, key] = source.spec.devices
        elif isinstance(source, ResourceClaimTemplate):
            self._specs[_TEMPLATE, key] = source.spec.spec.devices


def _source_of(pod: Pod, entry: PodClaim) -> tuple[str, str]:
    name = entry.resource_claim_name or entry.resource_claim_template_name
    return _CLAIM if entry.resource_claim_name else _TEMPLATE, f"{pod.metadata.namespace}/{name}"
