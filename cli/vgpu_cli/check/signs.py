"""Signs that a part of an object asks for GPUs, where it is neither a pod nor a container."""

import re
from collections.abc import Iterator

_RESOURCE = re.compile(
    r"(?:vgpu\.io/(?:gpu|memory|memory-percent|cores)|nvidia\.com/mig-[\w.]+"
    r"|(?:nvidia|amd|aliyun)\.com/v?gpu(?:[\w-]*|\.shared)|(?:volcano|koordinator)\.sh/v?gpu[\w.-]*)"
)
_ANNOTATION = re.compile(r"(.*[./])?gpu-(fraction|memory)(\.(request|limit))?")
_IN_TEXT = re.compile(
    rf"""(?:{_RESOURCE.pattern}|gpu-fraction)\\?["']?\s*[:=]\s*\\?["']?[0.]*[1-9{{$]"""
)
_WORD = re.compile(r"gpu|accelerator", re.IGNORECASE)
_AMOUNT = re.compile(r"[0.]*[1-9][0-9.]*([kMGT]i?)?|.*(\{\{|\$[{(]).*")
# These choose nodes or describe the object, and ask for nothing.
_INERT = frozenset(
    ["affinity", "labels", "managedFields", "nodeSelector", "selector", "tolerations"]
)


def is_resource(name: str) -> bool:
    """Says whether a container's resource is a GPU of any vendor, or a part of one."""
    return bool(_RESOURCE.fullmatch(name)) or ("/" in name and "gpu" in name.casefold())


def names_a_resource(value: object) -> bool:
    return any(certain for _, certain in find(value, ""))


def find(value: object, path: str, *, about_gpus: bool = False) -> Iterator[tuple[str, bool]]:
    """Yields the path of each sign, and whether it is certain: the very name of a resource.

    The others are amounts in or below a field such as `numGpus`.
    """
    if isinstance(value, dict):
        for key, item in value.items():
            at = f"{path}.{key}" if path else key
            if key == "annotations" and isinstance(item, dict):
                yield from ((f"{at}.{each}", True) for each in item if _ANNOTATION.fullmatch(each))
            elif _RESOURCE.fullmatch(key) and not isinstance(item, dict | list):
                yield from [(at, True)] if str(item) != "0" else ()
            elif key not in _INERT:
                yield from find(item, at, about_gpus=about_gpus or bool(_WORD.search(key)))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from find(item, f"{path}[{index}]", about_gpus=about_gpus)
    elif isinstance(value, str) and _IN_TEXT.search(value):
        yield path, True
    elif (about_gpus and _AMOUNT.fullmatch(str(value)[:100])) or _RESOURCE.fullmatch(str(value)):
        yield path, False
