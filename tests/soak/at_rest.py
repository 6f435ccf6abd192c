"""The auditor's checks for when the faults have stopped. Each yields what is wrong."""

import collections
import statistics

from tests.soak import neighbours
from tests.soak.records import CPUS, NICS, POOL, excess, load_of, mib_of, slices_in

MIB = 2**20
MOST_NEW_TASKS = 3  # A scrape, or a sweep that happens to be under way.
MOST_GROWTH_MIB = 10


def unplaced(auditor):
    """Each request for which first fit finds room. A better search could only find more."""
    for pods in _requests(auditor):
        # A shared claim ties its pods to one node, and a fence does not say which card it keeps.
        if any(
            pod.claim and (pod.claim.shared or (pod.has_nic and auditor.fences)) for pod in pods
        ):
            continue
        if any(_fits(auditor, pods, nodes) for nodes in _domains(auditor, pods[0])):
            yield f"left waiting: there is room for {', '.join(pod.name for pod in pods)}"


def ungrown(auditor):
    """Each growth for which there is room."""
    rules = auditor.rules
    for pod in auditor.pods.values():
        if pod.waits_to_grow and auditor.resizes.is_resizable(pod):
            wanted = [each._replace(mib=pod.wanted_mib) for each in pod.slices["main"]]
            now, grown = pod.load(pod.slices), pod.load(pod.slices | {"main": wanted})
            kept = (each.load for each in auditor.fences if each.owner is not pod)
            taken = sum(kept, auditor.booked) + grown - now
            has_room = not any(excess(taken, gpu, rules.gpus[gpu]) for gpu, _, _ in wanted)
            if has_room and _is_allowed(auditor, pod, [grown], instead_of=now):
                yield f"left waiting: there is room for {pod.name} to grow"


def misbooked(auditor, samples):
    """Compares the leader's metrics, as (name, labels, value), with a recount of the pods."""
    reported = {
        (name, labels.get("gpu") or labels.get("queue")): value for name, labels, value in samples
    }
    due = {("vgpu_holds", None): 0, ("vgpu_fences", None): _count_fences(auditor)}
    for uuid in auditor.rules.gpus:
        due["vgpu_gpu_booked_memory_bytes", uuid] = auditor.booked[uuid, "mib"] * MIB
        due["vgpu_gpu_booked_cores", uuid] = auditor.booked[uuid, "cores"]
    for queue in auditor.rules.queues:
        due["vgpu_queue_used_gpus", queue] = auditor.queues[queue] / 1000
    for key, value in due.items():
        if reported.get(key) != value:
            yield f"misbooked: the leader has {key} at {reported.get(key)}, and the pods at {value}"


def wrong_grants(auditor, node, grants):
    """Compares what an agent holds the containers to with what their pods have booked."""
    for grant in grants:
        if (pod := auditor.pods.get(uid := grant["uid"])) and pod.holds:
            name = grant["container"]
            if (held := slices_in({"containers": {name: grant["slices"]}}))[name] != pod.slices[
                name
            ]:
                yield f"wrong slice: {pod.name} has {pod.slices}, but its agent holds it to {held}"
        elif uid not in auditor.claims.allocated:
            yield f"misbooked: the agent on {node} keeps a grant for {uid}, which is gone"


def new_tasks(name, before, after):
    if after > before + MOST_NEW_TASKS:
        yield f"leak: {name} had {before:g} tasks when idle, and now has {after:g}"


def memory_mib(samples):
    """In the second and in the last quarter of a run. The first is for warming up."""
    quarter = max(1, len(samples) // 4)
    return [
        statistics.median(part) / MIB for part in (samples[quarter:][:quarter], samples[-quarter:])
    ]


def new_memory(name, samples):
    early, late = memory_mib(samples)
    if late > early + MOST_GROWTH_MIB:
        yield f"leak: {name} grew from {early:.0f} to {late:.0f} MiB"


def _count_fences(auditor):
    """A top-level queue may have one fence in each pool, and a gang's can lie in several."""
    rules, pools = auditor.rules, collections.defaultdict(set)
    growths = [each for each in auditor.fences if each.owner.node]
    for owner, _, load in (each for each in auditor.fences if not each.owner.node):
        request = rules.path(owner.queue)[-1], owner.gang or owner.uid
        pools[request].update(rules.gpus[uuid].pool for uuid, _ in load)
    return len({(top, frozenset(its)) for (top, _), its in pools.items()}) + len(growths)


def _requests(auditor):
    def ungated(pods):
        return [pod for pod in pods.values() if pod.waits and not (pod.gated or pod.is_foreign)]

    yield from ([pod] for pod in ungated(auditor.pods) if not pod.gang)
    for gang in auditor.gangs.values():
        waiting, needed = sorted(ungated(gang.pods), key=lambda p: p.name), max(1, gang.missing)
        if len(waiting) >= needed:
            yield waiting[:needed]


def _domains(auditor, pod):
    """The sets of nodes, one of which must hold the whole request."""
    if not pod.topology:
        return [list(auditor.rules.nodes)]
    values = {name: labels[pod.topology] for name, labels in auditor.rules.nodes.items()}
    taken = {values[each.node] for each in auditor.gangs[pod.gang].pods.values() if each.holds}
    return [[n for n in values if values[n] == value] for value in taken or set(values.values())]


def _fits(auditor, pods, nodes):
    rules, added = auditor.rules, []
    bound = [(pod, pod.node) for pod in auditor.pods.values() if pod.holds]
    around = neighbours.Surroundings(bound, bound, set(rules.nodes))
    fences = [each for each in auditor.fences if not _may_pass(pods[0], each.owner)]
    kept = [(fence.owner, fence.node) for fence in fences if fence.owner.waits]
    for pod in pods:
        taken = sum(added + [fence.load for fence in fences], auditor.booked)
        for node in nodes:
            cpus = sum(other.cpus for other, at in bound + kept if at == node)
            has_cpus = not pod.cpus or cpus + pod.cpus <= CPUS
            nics = auditor.nics[node] + sum(p.has_nic for p, at in bound if at == node and p.waits)
            load = has_cpus and nics + pod.has_nic <= NICS and _load_on(rules, taken, pod, node)
            is_welcome = load and not any(neighbours.unmet(rules, pod, node, around))
            if is_welcome and _is_allowed(auditor, pod, [*added, load]):
                added.append(load)
                bound.append((pod, node))
                break
        else:
            return False
    return True


def _may_pass(pod, owner):
    """Where a pod of the owner's kind would fit behind a fence, so would the owner."""
    is_own = pod is owner or (pod.gang and pod.gang == owner.gang and owner.waits)
    return is_own or (pod.queue == owner.queue and pod.priority > owner.priority)


def _load_on(rules, taken, pod, node):
    """As if its init containers ran beside the others, which can only take more."""
    own = collections.Counter()
    for ask in pod.asks.values():
        loads = [
            load
            for uuid, gpu in rules.gpus.items()
            if pod.pool in (None, gpu.pool) and ask.may_have(gpu)
            if gpu.node == node and taken[uuid, "cores"] + own[uuid, "cores"] < 100
            if not excess(taken + own + (load := load_of([ask.slice_on(uuid, gpu)])), uuid, gpu)
        ]
        if len(loads) < ask.count:
            return None
        own = sum(loads[: ask.count], own)
    return own


def _is_allowed(auditor, pod, loads, instead_of=None):
    def more(measure):
        return sum(map(measure, loads)) - measure(instead_of or {})

    rules = auditor.rules
    charge, quota = more(rules.charge), rules.quotas_mib.get(pod.namespace)
    if quota is not None and auditor.namespaces[pod.namespace] + more(mib_of) > quota:
        return False
    in_pool = more(lambda load: rules.charge(load, POOL))
    for name in rules.path(pod.queue):
        queue = rules.queues[name]
        if queue.limit is not None and auditor.queues[name] + charge > queue.limit:
            return False
        most = queue.pool_limit
        if most is not None and auditor.queues_in_pool[name] + in_pool > most:
            return False
    return True
