"""Why a gang's pods cannot be tried yet."""

from collections.abc import Collection, Sequence

from vgpu_api import names, text
from vgpu_operator.core.cache.queue_usage import QueueUsage
from vgpu_operator.core.model.allocations import Allocation
from vgpu_operator.core.model.gangs import MAX_GANG, Minimum
from vgpu_operator.core.model.pods import GangTopology, PendingPod
from vgpu_operator.core.model.reasons import Code, Diagnosis


def diagnose(
    usage: QueueUsage, minimum: Minimum, waiting: Sequence[PendingPod], placed: Sequence[Allocation]
) -> Diagnosis | None:
    key, size = waiting[0].membership.group, minimum.size
    if (group := usage.groups.get(key)) and (problem := group.problem_for(waiting)):
        return Diagnosis(Code.INVALID, f"Cannot be placed as written: {key}: {problem}.")
    if not size:
        cure = f"create {key}" if key else f"set the annotation {names.GANG_MIN}"
        return Diagnosis(Code.GROUP_MISSING, f"Waiting to learn the size of its gang: {cure}.")
    if size > MAX_GANG:
        message = f"Its gang needs {size} pods; lower that to {MAX_GANG} at most."
        return Diagnosis(Code.INVALID, message)
    if len(waiting) + len(placed) < size:
        message = f"Waiting for its gang: it needs {size} pods, and not all of them are here."
        return Diagnosis(Code.GANG_INCOMPLETE, message)
    if lacking := minimum.lacking_roles([*waiting, *placed]):
        role = min(lacking)
        count = text.count(dict(minimum.roles)[role], "pod")
        message = f"Waiting for its gang: it needs {count} of role {role[:63]}, and has fewer."
        return Diagnosis(Code.GANG_INCOMPLETE, message)
    return None


def agreed_topology(topologies: Collection[GangTopology]) -> GangTopology | Diagnosis | None:
    """A member that names no label follows those that do."""
    required = sorted({each.required for each in topologies} - {""})
    preferred = sorted({each.preferred for each in topologies} - {""})
    for key, named in (names.GANG_TOPOLOGY, required), (names.GANG_TOPOLOGY_PREFERRED, preferred):
        if len(named) > 1:
            message = (
                f"The members of its gang disagree on {key}: some have {named[0]}, and some "
                f"{named[1]}. Give them all the same."
            )
            return Diagnosis(Code.INVALID, message)
    if not topologies:
        return None
    must, wish = "".join(required), "".join(preferred)
    caveat = max(each.caveat for each in topologies)
    return GangTopology(required=must, preferred="" if wish == must else wish, caveat=caveat)
