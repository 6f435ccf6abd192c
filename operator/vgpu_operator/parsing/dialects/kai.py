"""KAI: the request is in annotations, for the pod or by container. It books no compute."""

import re
from collections.abc import Collection

from vgpu_api.errors import InvalidError
from vgpu_api.k8s import quantity
from vgpu_operator.parsing.dialects import reading, verdicts
from vgpu_operator.parsing.dialects.reading import Annotations, Dialect, Given, Limits

_FRACTION, _FRACTION_LIMIT = "gpu-fraction", "gpu-fraction.limit"
_MEMORY, _MEMORY_LIMIT = "gpu-memory", "gpu-memory.limit"
_REQUEST = "gpu-memory.request"
_COUNT = "gpu-fraction-num-devices"
_CONTAINER = "gpu-fraction-container-name"
_OF_THE_POD = (_FRACTION, _FRACTION_LIMIT, _MEMORY, _MEMORY_LIMIT)

_BY_CONTAINER = re.compile(r"(nvidia\.com|kai\.scheduler)/container\.([^.]*)\.(.*)")
_SHORT_NAMES = {
    ("nvidia.com", _REQUEST): _REQUEST,
    ("nvidia.com", _MEMORY_LIMIT): _MEMORY_LIMIT,
    ("kai.scheduler", "gpu-memory.portion.limit"): _FRACTION_LIMIT,
}
_OF_FRACTIONS = (
    "nvidia.com/container.",
    "kai.scheduler/container.",
    "gpu-memory.",
    "gpu-fraction.",
)
_ONE = 10**9


def take_request(pod: Annotations, first: str, containers: Collection[str]) -> dict[str, Limits]:
    """Takes KAI's annotations, and returns them as the resources of the containers they are for."""
    # A pod whose only request is misspelt would otherwise never become ours, and run without a GPU.
    fractions = {key: value for key, value in pod.kept.items() if key.startswith(_OF_FRACTIONS)}
    if why := verdicts.first_refusal({}, fractions):
        raise InvalidError(why)
    requests = _take_by_container(pod, containers)
    shared = {key: pod.take(key) for key in _OF_THE_POD if key in pod.kept}
    if not (requests or shared or _COUNT in pod.kept):
        return {}
    named = pod.take(_CONTAINER) or (next(iter(requests)) if len(requests) == 1 else first)
    if named not in containers:
        raise InvalidError(f"annotation {_CONTAINER} is {named[:63]!r}; name one of its containers")
    if shared or not requests or _CONTAINER in pod.taken:
        request = requests.setdefault(named, {})
        for key, value in shared.items():
            if request.setdefault(key, value) != value:
                raise InvalidError(f"annotation {key} disagrees with container {named}'s; keep one")
    count = {_COUNT: pod.take(_COUNT)} if _COUNT in pod.kept else {}
    if not all(requests.values()) and not count:
        raise InvalidError(
            f"annotation {_CONTAINER} names a container without a request; remove it"
        )
    return {name: request | count for name, request in requests.items()}


def _take_by_container(pod: Annotations, containers: Collection[str]) -> dict[str, Limits]:
    requests: dict[str, Limits] = {}
    for key in sorted(pod.kept):
        match = _BY_CONTAINER.fullmatch(key)
        if match and (short := _SHORT_NAMES.get((match[1], match[3]))):
            if match[2] not in containers:
                raise InvalidError(f"annotation {key[:120]} is for no container; name one of them")
            requests.setdefault(match[2], {})[short] = pod.take(key)
    return requests


def _limits_of(given: Given) -> Limits:
    if _FRACTION_LIMIT in given and _FRACTION not in given:
        raise given.error(_FRACTION_LIMIT, f"is a limit for {_FRACTION}; set that too")
    has_size = any(key in given for key in (_MEMORY, _REQUEST, _MEMORY_LIMIT))
    if _MEMORY in given if _FRACTION in given else not has_size:
        raise InvalidError(f"set exactly one of the annotations {_FRACTION} and {_MEMORY}")
    for key in _MEMORY, _COUNT:
        if key in given and not given.number(key):
            raise given.error(key, "asks for nothing; write 1 or more")
    gpus = given.count(_COUNT)
    if _FRACTION not in given:
        return reading.limits(gpus, mib=_mib(given))
    # KAI's binder adds the sizes to a pod that has a fraction, so a copy of that pod has both.
    if _REQUEST in given and _FRACTION_LIMIT not in given:
        given.warn(f"as in KAI, {_FRACTION} has no effect beside {_REQUEST}")
        return reading.limits(gpus, mib=_mib(given))
    if _MEMORY_LIMIT in given and _FRACTION_LIMIT not in given:
        raise given.error(_MEMORY_LIMIT, f"is no limit for {_FRACTION}; write {_FRACTION_LIMIT}")
    return reading.limits(gpus, percent=_percent(given))


def _mib(given: Given) -> int:
    sizes = {key: _bytes(given, key) for key in (_REQUEST, _MEMORY_LIMIT) if key in given}
    if _MEMORY in given:
        sizes[_MEMORY] = given.mib(_MEMORY, 1) * quantity.MIB
        if sizes.get(_REQUEST, sizes[_MEMORY]) != sizes[_MEMORY]:
            raise given.error(_REQUEST, f"disagrees with {_MEMORY}; keep one")
    return -(-sizes[_key_to_book(given, sizes, _MEMORY_LIMIT)] // quantity.MIB)


def _bytes(given: Given, key: str) -> int:
    if (size := quantity.parse(given.text(key))) < quantity.MIB:
        raise given.error(key, "is under a MiB; write a size with its unit, such as 8Gi")
    return size


def _percent(given: Given) -> int:
    keys = (key for key in (_FRACTION, _FRACTION_LIMIT) if key in given)
    parts = {key: quantity.parse(given.text(key), scale=_ONE) for key in keys}
    for key, part in parts.items():
        if not 0 < part < _ONE:
            raise given.error(key, "is not a part of a GPU; write a number between 0 and 1")
    key = _key_to_book(given, parts, _FRACTION_LIMIT)
    percent = quantity.parse(given.text(key), scale=100)
    if parts[key] * 100 != percent * _ONE:
        given.warn(f"{key} is rounded up to {percent} percent")
    return percent


def _key_to_book(given: Given, amounts: dict[str, int], limit: str) -> str:
    """The limit is booked, because memory that is only lent could fail its owner's allocation."""
    if limit not in amounts:
        return next(iter(amounts))
    if amounts[limit] < max(amounts.values()):
        raise given.error(limit, "is less than the request; raise it")
    if amounts[limit] > min(amounts.values()):
        given.warn(f"all of {limit} is booked, and counts for the queue, not only the request")
    return limit


def _translate_placement(pod: Annotations) -> None:
    if pod.take("mps").strip().casefold() == "true":
        raise reading.unsupported("annotation mps", "MPS")


DIALECT = Dialect("kai", (*_OF_THE_POD, _REQUEST, _COUNT), _limits_of, _translate_placement)
