"""Rules about other pods: affinity, anti-affinity and topology spread."""

from tests.parity.generator.nodes import HOSTNAME, PREFERRED, REGION, REQUIRED, ZONE, affinity_of
from tests.parity.scenario import NAMESPACES

_LABELS = {"app": ("web", "db", "cache"), "tier": ("front", "back")}
_REVISION = "revision"  # The API refuses a key that is in both a selector and matchLabelKeys.
_NAMESPACE_LABELS = {"team": ("red", "blue"), "stage": ("live", "test")}
_ANY_APP = {"matchExpressions": [{"key": "app", "operator": "Exists"}]}
_TOPOLOGY_KEYS = (HOSTNAME, ZONE, "rack", REGION)


def namespace(dice):
    return dice.pick("default", "default", "default", *NAMESPACES)


def labels(dice):
    known = _LABELS | {_REVISION: ("1", "2")}
    return {key: dice.choice(values) for key, values in known.items() if dice.chance(0.85)}


def pod_affinity(dice, scenario, pod):
    terms = dice.several(lambda: _term(dice), 1, dice.pick(1, 1, 2, 3))
    affinity_of(pod, "podAffinity")[REQUIRED] = terms


def self_affinity(dice, scenario, pod):
    """The pod may be the first of its group, or join others."""
    own = pod.body["metadata"]["labels"]
    own.update(dice.maybe(0.5, app="first"))
    affinity_of(pod, "podAffinity")[REQUIRED] = [
        {"topologyKey": key, "labelSelector": {"matchLabels": dict(own)}}
        for key in dice.some(_TOPOLOGY_KEYS)
    ]


def pod_anti_affinity(dice, scenario, pod):
    terms = dice.several(lambda: _term(dice, (HOSTNAME, HOSTNAME, "rack", ZONE)))
    affinity_of(pod, "podAntiAffinity")[REQUIRED] = terms


def preferred_neighbours(dice, scenario, pod):
    for kind in dice.some(("podAffinity", "podAntiAffinity")):
        term = {"weight": dice.randint(1, 100), "podAffinityTerm": _term(dice)}
        affinity_of(pod, kind)[PREFERRED] = [term]


def topology_spread(dice, scenario, pod):
    keys = dice.some(_TOPOLOGY_KEYS, 1, dice.pick(1, 2, 3))
    pod.body["spec"]["topologySpreadConstraints"] = [_constraint(dice, key) for key in keys]


def spread_over_chosen_nodes(dice, scenario, pod):
    """Its node affinity leaves some domains out, so the inclusion policies decide the skew."""
    hosts = dice.some(scenario.names("nodes"), 3, 5)
    term = {"matchExpressions": [{"key": HOSTNAME, "operator": "In", "values": hosts}]}
    affinity_of(pod, "nodeAffinity")[REQUIRED] = {"nodeSelectorTerms": [term]}
    constraint = _constraint(dice, dice.choice(_TOPOLOGY_KEYS)) | {"labelSelector": _ANY_APP}
    constraint["nodeAffinityPolicy"] = dice.pick("Honor", "Ignore")
    pod.body["spec"]["topologySpreadConstraints"] = [constraint]


def spread_over_few_domains(dice, scenario, pod):
    """minDomains matters only where every domain already has pods."""
    constraint = {
        "topologyKey": dice.pick(ZONE, REGION),
        "labelSelector": _ANY_APP,
        "maxSkew": dice.randint(1, 5),
        "minDomains": dice.randint(2, 4),
        "whenUnsatisfiable": "DoNotSchedule",
    }
    pod.body["spec"]["topologySpreadConstraints"] = [constraint]


def _term(dice, topology_keys=_TOPOLOGY_KEYS):
    term = {"topologyKey": dice.choice(topology_keys)}
    if dice.chance(0.93):
        term["labelSelector"] = _selector(dice, _LABELS)
        if dice.chance(0.3):
            term[dice.pick("matchLabelKeys", "mismatchLabelKeys")] = [_REVISION]
    return term | dice.maybe(
        0.3, namespaces=dice.some(NAMESPACES), namespaceSelector=_namespace_selector(dice)
    )


def _namespace_selector(dice):
    if selector := _selector(dice, _NAMESPACE_LABELS):
        # True of every namespace. Without it, kube-scheduler 1.34 misreads NotIn and DoesNotExist.
        named = {"key": "kubernetes.io/metadata.name", "operator": "Exists"}
        selector.setdefault("matchExpressions", []).append(named)
    return selector


def _constraint(dice, key):
    constraint = {"topologyKey": key, "maxSkew": dice.pick(1, 1, 2, 3)}
    if dice.chance(0.95):
        constraint["labelSelector"] = dice.pick(_ANY_APP, _selector(dice, _LABELS))
        constraint |= dice.maybe(0.3, matchLabelKeys=[_REVISION])
    constraint |= dice.maybe(
        0.6,
        nodeAffinityPolicy=dice.pick("Honor", "Ignore"),
        nodeTaintsPolicy=dice.pick("Honor", "Honor", "Ignore"),
    )
    if dice.chance(0.15):
        return constraint | {"whenUnsatisfiable": "ScheduleAnyway"}
    constraint |= dice.maybe(0.35, minDomains=dice.randint(2, 5))
    return constraint | {"whenUnsatisfiable": "DoNotSchedule"}


def _selector(dice, known):
    def requirement():
        key = dice.choice(list(known))
        operator = dice.pick("In", "In", "NotIn", "Exists", "DoesNotExist")
        values = dice.some(known[key]) if operator in ("In", "NotIn") else []
        return {"key": key, "operator": operator, "values": values}

    if dice.chance(0.15):
        return {}
    if dice.chance(0.5):
        return {"matchExpressions": dice.several(requirement)}
    key = dice.choice(list(known))
    selector = {"matchLabels": {key: dice.choice(known[key])}}
    return selector | dice.maybe(0.2, matchExpressions=[requirement()])
