"""The claims that pods mount."""

from tests.parity.generator import volumes
from vgpu_api.k8s.storage import BIND_COMPLETED, SELECTED_NODE

_BETA_CLASS = "volume.beta.kubernetes.io/storage-class"


def running_claims(dice, scenario, pod):
    for _ in range(dice.randint(1, 2)):
        others = [c for c in _mounted_by_running_pods(scenario, pod) if c not in _of(scenario, pod)]
        if others and dice.chance(0.25):
            _mount(pod, dice.choice(others).name)
        elif dice.chance(0.2):
            _add_claim(dice, scenario, pod, dice.pick("zonal", "pooled", "built-in"))
        else:
            claim, volume = _add_bound_claim(dice, scenario, pod)
            if dice.chance(0.2):
                claim.body["spec"]["accessModes"] = ["ReadWriteOncePod"]
            if dice.chance(0.5):
                node = dice.pick(pod.body["spec"]["nodeName"], dice.choice(scenario.names("nodes")))
                volumes.add_attachment(scenario, volume, node)


def bound_claims(dice, scenario, pod):
    for _ in range(dice.pick(1, 1, 2)):
        claim, volume = _add_bound_claim(dice, scenario, pod)
        if dice.chance(0.4):
            volumes.confine(dice, scenario, volume)
        if dice.chance(0.5):
            volumes.label_with_zones(dice, volume)
        if dice.chance(0.2):
            claim.body["spec"]["accessModes"] = ["ReadWriteOncePod"]


def shared_claims(dice, scenario, pod):
    for claim in dice.some(_mounted_by_running_pods(scenario, pod)):
        _mount(pod, claim.name)


def provisioned_claims(dice, scenario, pod):
    for _ in range(dice.pick(1, 1, 2)):
        claim = _add_claim(dice, scenario, pod, dice.pick("zonal", "pooled", "pooled", "built-in"))
        if dice.chance(0.2):
            node = dice.choice(scenario.names("nodes"))
            claim.body["metadata"]["annotations"][SELECTED_NODE] = node


def claims_on_free_volumes(dice, scenario, pod):
    for _ in range(dice.pick(1, 1, 2, 2, 3)):
        claim = _add_claim(dice, scenario, pod, "local")
        claim.body["spec"] |= dice.maybe(0.25, selector={"matchLabels": {"speed": "fast"}})
        claim.body["spec"] |= dice.maybe(0.05, volumeMode="Block", volumeAttributesClassName="gold")


def claim_with_reserved_volume(dice, scenario, pod):
    kind = dice.pick("local", "local", "zonal")
    claim = _add_claim(dice, scenario, pod, kind)
    owner = {"namespace": claim.namespace, "name": claim.name}
    owner |= dice.pick({}, {"uid": claim.uid}, {"uid": "of-an-earlier-claim"})
    size_gib = dice.randint(4, 20)
    volume = volumes.add_volume(dice, scenario, size_gib, storageClassName=kind, claimRef=owner)
    volumes.confine(dice, scenario, volume)
    volume.status = dice.maybe(0.5, phase="Available")


def ephemeral_volume(dice, scenario, pod):
    """Mostly with the claim that the ephemeral volume controller would make."""
    template = {"spec": _claim_spec(dice, dice.choice(list(volumes.WAITING_CLASSES)))}
    name = scenario.fresh_name("scratch")
    _volumes_of(pod).append({"name": name, "ephemeral": {"volumeClaimTemplate": template}})
    running = "nodeName" in pod.body["spec"]
    if dice.chance(0.1):
        return
    owner = {"apiVersion": "v1", "kind": "Pod", "name": pod.name, "uid": pod.uid}
    owner["controller"] = True
    if not running and dice.chance(0.25):
        owner |= dice.pick({"uid": "of-an-earlier-pod"}, {"controller": False})
    metadata = {"namespace": pod.namespace, "ownerReferences": [owner]}
    scenario.add("persistentvolumeclaims", f"{pod.name}-{name}", metadata, **template)


def unusable_claim(dice, scenario, pod):
    match dice.pick("missing", "immediate", "deleting", "lost", "half bound", "without volume"):
        case "missing":
            _mount(pod, "absent")
        case "immediate":
            _add_claim(dice, scenario, pod, dice.pick("immediate", "absent", ""))
        case "deleting":
            _add_bound_claim(dice, scenario, pod)[0].deleting = True
        case "lost":
            _add_bound_claim(dice, scenario, pod)[0].status = {"phase": "Lost"}
        case "half bound":
            claim, _ = _add_bound_claim(dice, scenario, pod)
            del claim.body["metadata"]["annotations"][BIND_COMPLETED]
        case "without volume":
            _add_bound_claim(dice, scenario, pod)[0].body["spec"]["volumeName"] = "absent"


def _add_claim(dice, scenario, pod, kind):
    spec, annotations = _claim_spec(dice, kind), {}
    if dice.chance(0.1):
        annotations[_BETA_CLASS] = spec.pop("storageClassName")
    metadata = {"namespace": pod.namespace, "annotations": annotations}
    name = scenario.fresh_name("claim")
    _mount(pod, name)
    return scenario.add("persistentvolumeclaims", name, metadata, spec=spec)


def _add_bound_claim(dice, scenario, pod):
    kind = dice.pick("immediate", "zonal", "local")
    claim = _add_claim(dice, scenario, pod, kind)
    owner = {"namespace": claim.namespace, "name": claim.name, "uid": claim.uid}
    volume = volumes.add_volume(dice, scenario, storageClassName=kind, claimRef=owner)
    claim.body["spec"]["volumeName"] = volume.name
    claim.body["metadata"]["annotations"][BIND_COMPLETED] = "yes"
    return claim, volume


def _claim_spec(dice, kind):
    return {
        "storageClassName": kind,
        "accessModes": dice.some(volumes.ACCESS_MODES, 1, dice.pick(1, 1, 2)),
        "resources": {"requests": {"storage": f"{dice.randint(1, 12)}Gi"}},
    }


def _mounted_by_running_pods(scenario, neighbour):
    running = (pod for pod in scenario.all("pods") if "nodeName" in pod.body["spec"])
    pods = (pod for pod in running if pod.namespace == neighbour.namespace)
    return list({claim.name: claim for pod in pods for claim in _of(scenario, pod)}.values())


def _of(scenario, pod):
    names = {volume["name"] for volume in _volumes_of(pod)}
    return [claim for claim in scenario.all("persistentvolumeclaims") if claim.name in names]


def _mount(pod, claim_name):
    volume = {"name": claim_name, "persistentVolumeClaim": {"claimName": claim_name}}
    _volumes_of(pod).append(volume)


def _volumes_of(pod):
    return pod.body["spec"].setdefault("volumes", [])
