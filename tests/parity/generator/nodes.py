"""Nodes, and the rules by which pods choose among them."""

HOSTNAME = "kubernetes.io/hostname"
ZONE = "topology.kubernetes.io/zone"
REGION = "topology.kubernetes.io/region"
BETA_ZONE = "failure-domain.beta.kubernetes.io/zone"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"

LABELS = {
    ZONE: ("a", "b", "c"),
    REGION: ("east", "west"),
    "rack": ("r1", "r2", "r3", "r4", ""),
    "disk": ("ssd", "hdd"),
    "generation": ("1", "2", "03", "10", "new", "9" * 19),
}
_TAINT_KEYS = ("dedicated", "draining")
_TAINT_VALUES = ("", "ml", "web")
_EFFECTS = ("NoSchedule", "NoExecute", "PreferNoSchedule")


def add_node(dice, scenario, name, allocatable):
    labels = {key: dice.choice(values) for key, values in LABELS.items() if dice.chance(0.85)}
    if dice.chance(0.1):
        labels = {key: value for key, value in labels.items() if key not in (ZONE, REGION)}
    if dice.chance(0.2):
        labels[BETA_ZONE] = dice.choice(LABELS[ZONE])
    labels[HOSTNAME] = name if dice.chance(0.9) else f"{name}.internal"
    spec = {"unschedulable": dice.chance(0.06), "taints": _taints(dice) * dice.chance(0.25)}
    status = {"capacity": allocatable, "allocatable": allocatable}
    scenario.add("nodes", name, {"labels": labels}, spec=spec, status=status)


def node_selector(dice, scenario, pod):
    keys = dice.some(LABELS, 1, dice.pick(1, 1, 2))
    pod.body["spec"]["nodeSelector"] = {key: dice.choice(LABELS[key]) for key in keys}


def node_affinity(dice, scenario, pod):
    terms = dice.several(lambda: node_term(dice, scenario), 1, 3)
    affinity_of(pod, "nodeAffinity")[REQUIRED] = {"nodeSelectorTerms": terms}


def preferred_nodes(dice, scenario, pod):
    term = {"weight": dice.randint(1, 100), "preference": node_term(dice, scenario)}
    affinity_of(pod, "nodeAffinity")[PREFERRED] = [term]


def tolerations(dice, scenario, pod):
    pod.body["spec"]["tolerations"] = dice.several(lambda: _toleration(dice), 1, 4)


def affinity_of(pod, kind):
    return pod.body["spec"].setdefault("affinity", {}).setdefault(kind, {})


def node_term(dice, scenario):
    if dice.chance(0.1):
        return {}
    fields = [_name_requirement(dice, scenario)] * dice.chance(0.3)
    expressions = dice.several(lambda: label_requirement(dice), 0 if fields else 1, 2)
    return {"matchExpressions": expressions, "matchFields": fields}


def label_requirement(dice):
    operator = dice.pick("In", "In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt")
    if operator in ("Gt", "Lt"):
        bound = dice.pick("1", "2", "3", "10", "new")
        return {"key": "generation", "operator": operator, "values": [bound]}
    key = dice.choice(list(LABELS))
    values = dice.some(LABELS[key]) if operator in ("In", "NotIn") else []
    return {"key": key, "operator": operator, "values": values}


def _name_requirement(dice, scenario):
    name = dice.choice([*scenario.names("nodes"), "absent"])
    return {"key": "metadata.name", "operator": dice.pick("In", "NotIn"), "values": [name]}


def _taints(dice):
    return [
        {"key": key, "value": dice.choice(_TAINT_VALUES), "effect": dice.choice(_EFFECTS)}
        for key in dice.some(_TAINT_KEYS)
    ]


def _toleration(dice):
    effect = dice.maybe(0.5, effect=dice.choice(_EFFECTS))
    if dice.chance(0.15):
        return {"operator": "Exists", **effect}
    key = dice.pick(*_TAINT_KEYS, *_TAINT_KEYS, "node.kubernetes.io/unschedulable")
    if dice.chance(0.4):
        return {"key": key, "operator": "Exists", **effect}
    operator = dice.maybe(0.5, operator="Equal")
    return {"key": key, "value": dice.choice(_TAINT_VALUES), **operator, **effect}
