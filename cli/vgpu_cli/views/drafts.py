"""What the planner would make of manifests that have not been submitted."""

from collections.abc import Iterable, Iterator

import msgspec

from vgpu_api import names
from vgpu_api.client import events
from vgpu_api.errors import InvalidError
from vgpu_api.k8s import pods
from vgpu_cli import manifests
from vgpu_cli.check.claims import ClaimSpecs
from vgpu_cli.check.drafts import Draft
from vgpu_cli.check.files import Manifest
from vgpu_cli.views.snapshot import Snapshot
from vgpu_cli.views.verdicts import Explanation, of_pods
from vgpu_operator.core.model.reasons import Code
from vgpu_operator.parsing import declarations


def explain(
    cluster: Snapshot, written: list[Draft], inputs: Iterable[Manifest] = ()
) -> list[Explanation]:
    """Manifests first go through the webhook's code, as they would on being submitted.

    Each is judged against the cluster as it is, but those of one gang are judged together.
    The `inputs` may have their claims and templates.
    """
    if (claims := _claim_specs(cluster, inputs)).errors:
        raise InvalidError(claims.errors[0])
    drafts = [_admitted(cluster, claims, each, number) for number, each in enumerate(written)]
    admitted = [draft[0] for draft in drafts if not isinstance(draft, Explanation)]
    submitted = {}
    for pod in [*admitted, *_replicas(admitted)]:
        submitted[pod.metadata.uid], made = claims.made_for(pod)
        for claim in made:
            if claim.key not in cluster.handlers.claims.items:
                cluster.handlers.claims.claim_seen(claim)
        cluster.handlers.pending_pod(submitted[pod.metadata.uid])
    reports = of_pods(cluster, (submitted[pod.metadata.uid] for pod in admitted))
    return [
        draft
        if isinstance(draft, Explanation)
        else msgspec.structs.replace(next(reports), warnings=draft[1])
        for draft in drafts
    ]


def refused(cluster: Snapshot, written: list[Draft]) -> list[Explanation]:
    """Explains only those that the webhook would refuse, which takes no view of the cluster."""
    claims = _claim_specs(cluster, ())
    drafts = (_admitted(cluster, claims, each, number) for number, each in enumerate(written))
    return [draft for draft in drafts if isinstance(draft, Explanation)]


def _claim_specs(cluster: Snapshot, inputs: Iterable[Manifest]) -> ClaimSpecs:
    known = cluster.handlers.claims
    stored = *known.items.values(), *cluster.claim_templates
    return ClaimSpecs(inputs, cluster.namespace, stored, known.classes.values())


def _admitted(
    cluster: Snapshot, claims: ClaimSpecs, draft: Draft, number: int
) -> tuple[pods.Pod, list[str]] | Explanation:
    body = draft.body
    own = {"uid": f"draft-{number}", "creationTimestamp": events.now()}
    body["metadata"] = {"name": "unnamed", "namespace": cluster.namespace} | body["metadata"] | own
    try:
        draft.check_fields()
        warnings = manifests.admit(
            body, cluster.handlers.dialects, cluster.handlers.schedulers, claims
        )
        if names.ASKED in body["metadata"].get("annotations", ()):
            warnings.append("it was translated, as it would be only in a namespace that is adopted")
        if cluster.is_whole and (named := body["spec"].get("priorityClassName")):
            body["spec"] |= cluster.priority_of(named)
    except InvalidError as error:
        key = "{namespace}/{name}".format_map(body["metadata"])
        return Explanation(pod=key, result=Code.INVALID, message=f"Would be refused: {error}")
    return msgspec.convert(body, pods.Pod), warnings


def _replicas(drafts: list[pods.Pod]) -> Iterator[pods.Pod]:
    """A template stands for many pods, so a gang is filled up with copies of its last one."""
    gangs: dict[str, list[pods.Pod]] = {}
    for pod in drafts:
        gangs.setdefault(declarations.membership_of(pod, strict=False).gang, []).append(pod)
    for *others, last in (members for gang, members in gangs.items() if gang):
        for number in range(
            len(others) + 1, declarations.membership_of(last, strict=False).gang_min
        ):
            own = {"name": f"{last.metadata.name}-{number}", "uid": f"{last.metadata.uid}-{number}"}
            yield msgspec.structs.replace(
                last, metadata=msgspec.structs.replace(last.metadata, **own)
            )
