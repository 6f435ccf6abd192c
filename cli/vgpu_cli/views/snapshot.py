"""Reads a cluster once, into the planner that the operator uses."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from vgpu_api.client import paths, preflight
from vgpu_api.errors import InvalidError, SetupError
from vgpu_api.k8s.objects import Object
from vgpu_api.k8s.resource_claims import ResourceClaimTemplate
from vgpu_cli.views import reader
from vgpu_cli.views.reader import Reader
from vgpu_operator.core.placement.packing.policy import BEST_FIT
from vgpu_operator.core.planner import Planner
from vgpu_operator.parsing.dialects.options import DEFAULT, DialectOptions
from vgpu_operator.watch.event_handlers import EventHandlers
from vgpu_operator.watch.informers import Informers
from vgpu_operator.watch.policy_informers import PolicyInformers


class Snapshot(NamedTuple):
    """A cluster as it was at one moment, in a planner of its own."""

    handlers: EventHandlers
    namespace: str
    policies: PolicyInformers
    is_whole: bool = True  # Otherwise it has only one namespace's pods, and can plan nothing.
    unread: frozenset[str] = frozenset()
    claim_templates: Sequence[ResourceClaimTemplate] = ()
    is_for_text: bool = False  # Then only the nodes that a table has room for are described.

    def priority_of(self, name: str) -> dict[str, object]:
        """What the API server would fill in for a priorityClassName."""
        if (found := self.policies.classes.items.get(name)) is None:
            raise InvalidError(f"there is no PriorityClass {name}")
        return {"priority": found.value, "preemptionPolicy": found.preemption_policy}

    def require_whole(self, what: str, instead: str) -> None:
        if not self.is_whole:
            raise SetupError(
                f"{what} needs the right to list nodes, vgpunodes and all pods; {instead}"
            )


async def take(
    kube: Reader,
    namespace: str,
    aliases: Iterable[str] = (),
    dialects: DialectOptions = DEFAULT,
    *,
    will_plan: bool = True,
) -> Snapshot:
    """Reads the whole cluster where it may, and otherwise the namespace."""
    # The default policy learns from every pod, which is worth it only for a plan.
    planner = Planner(None if will_plan else BEST_FIT, server_clock=kube.clock.now)
    handlers = EventHandlers(planner, aliases, dialects)
    read = _whole if await kube.sees_the_cluster() else _confined
    return await read(kube, handlers, namespace)


async def _whole(kube: Reader, handlers: EventHandlers, namespace: str) -> Snapshot:
    await preflight.check(kube)
    await (informers := Informers(kube, handlers)).load()
    handlers.begin_term()
    templates = await reader.if_allowed(kube.list(paths.CLAIM_TEMPLATES, ResourceClaimTemplate))
    return Snapshot(handlers, namespace, informers.policies, claim_templates=templates or ())


async def _confined(kube: Reader, handlers: EventHandlers, namespace: str) -> Snapshot:
    kube.confined_to = namespace
    if own := await reader.if_allowed(kube.get(reader.path_of("/api/v1", namespace), Object)):
        handlers.namespace(own)
    await (informers := Informers(kube, handlers)).load()
    if paths.PODS in kube.unread:
        raise SetupError(f"you may not list pods in namespace {namespace}; choose yours with -n")
    return Snapshot(handlers, namespace, informers.policies, is_whole=False, unread=kube.unread)
