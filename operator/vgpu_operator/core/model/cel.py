"""Evaluates the selectors of claims and classes, as Kubernetes does.

The library takes about 60 MB, so it is loaded only when the first selector is compiled.
"""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

from vgpu_api.errors import InvalidError, UnsupportedError
from vgpu_api.k8s import quantity
from vgpu_api.k8s.resource_claims import Attribute, Device

Value = Mapping[str, str]
"""A quantity or a version, as a map with one key, on which `==` does the right thing."""

_SCALE = 1000
_NUMBER = "(0|[1-9][0-9]*)"
_VERSION = re.compile(rf"{_NUMBER}\.{_NUMBER}\.{_NUMBER}(?:-([0-9A-Za-z.-]+))?(\+[0-9A-Za-z.-]+)?")
_INDEXED = re.compile(r"""\[\s*["']([^"']+)["']\s*\]""")
_LOOKED_FOR = re.compile(r"""["']([^"']+)["']\s*in\s+device\.""")
_LONGEST_ERROR = 160


class Selector:
    """One compiled expression."""

    def __init__(self, expression: str) -> None:
        try:
            self._program = _environment().compile(expression)
        except RuntimeError as error:
            raise UnsupportedError(
                f"selector {expression[:80]!r} is not supported ({_brief(error)}); rewrite it"
            ) from None
        # In Kubernetes an unknown domain is an empty map, which a plain dict cannot imitate.
        self._domains = set(_INDEXED.findall(expression)) - set(_LOOKED_FOR.findall(expression))

    def accepts(self, driver: str, device: Device) -> bool:
        """Raises InvalidError where the expression fails on this device."""
        attributes = {name: _of_attribute(each) for name, each in device.attributes.items()}
        capacity = {name: _quantity(each.value) for name, each in device.capacity.items()}
        shown = {
            "driver": driver,
            "attributes": self._by_domain(driver, attributes),
            "capacity": self._by_domain(driver, capacity),
            "allowMultipleAllocations": device.allow_multiple_allocations,
        }
        try:
            verdict = self._program.eval(data={"device": shown}).value()
        except RuntimeError as error:
            verdict = error
        if not isinstance(verdict, bool):  # Most errors come back as values.
            raise InvalidError(_brief(verdict))
        return verdict

    def _by_domain(self, driver: str, values: Mapping[str, object]) -> dict[str, dict[str, object]]:
        domains: dict[str, dict[str, object]] = {domain: {} for domain in self._domains}
        for qualified, value in values.items():
            domain, _, name = qualified.rpartition("/")
            domains.setdefault(domain or driver, {})[name] = value
        return domains


@functools.lru_cache(maxsize=1024)
def compiled(expression: str) -> Selector:
    """Raises UnsupportedError for an expression that uses a function which we lack."""
    return Selector(expression)


def _brief(error: object) -> str:
    first = str(error).partition("\n")[0]
    return re.sub(r"^([A-Z_]+: )*(<input>:[0-9:]+ )?", "", first)[:_LONGEST_ERROR]


def _of_attribute(attribute: Attribute) -> object:
    if attribute.version is not None:
        return _semver(attribute.version)
    given = attribute.number, attribute.flag, attribute.string
    return next((each for each in given if each is not None), None)


def _quantity(text: str | float) -> Value:
    whole, scaled = quantity.parse(text), quantity.parse(text, scale=_SCALE)
    return {"quantity": str(scaled if abs(scaled) < quantity.LARGEST else whole * _SCALE)}


def _amount(value: Value | int) -> int:
    return value * _SCALE if isinstance(value, int) else int(value["quantity"])


def _integer(value: Value) -> int:
    if _amount(value) % _SCALE:
        raise InvalidError("the quantity is no integer")
    return _amount(value) // _SCALE


def _semver(text: str, normalize: bool = False) -> Value:
    if normalize and (parts := re.fullmatch(r"v?([0-9]+(?:\.[0-9]+){0,2})(.*)", text)):
        numbers = [*map(int, parts[1].split(".")), 0, 0][:3]
        text = ".".join(map(str, numbers)) + parts[2]
    if not _VERSION.fullmatch(text):
        raise InvalidError(f"{text[:40]!r} is no semantic version")
    return {"semver": text.partition("+")[0]}  # The build takes no part in comparisons.


def _precedence(value: Value) -> tuple[Any, ...]:
    release, _, early = value["semver"].partition("-")
    parts = [(0, int(each)) if each.isdecimal() else (1, each) for each in early.split(".")]
    return *map(int, release.split(".")), not early, parts


def _compare(one: Value, other: Value) -> int:
    rank: Callable[[Value], Any] = _amount if "quantity" in one else _precedence
    return int(rank(one) > rank(other)) - int(rank(one) < rank(other))


def _succeeds(read: Callable[..., object], *arguments: object) -> bool:
    try:
        read(*arguments)
    except InvalidError:
        return False
    return True


@functools.cache
def _environment() -> Any:
    from cel_expr_python import cel
    from cel_expr_python.ext import ext_bindings, ext_lists, ext_optional, ext_strings

    kind = cel.Type
    text, number, flag, value = kind.STRING, kind.INT, kind.BOOL, kind.Map(kind.STRING, kind.DYN)
    # Each row has a name, the types of the parameters and of the result, and the code.
    functions: list[tuple[str, list[Any], Any, Callable[..., object]]] = [
        ("quantity", [text], value, _quantity),
        ("isQuantity", [text], flag, functools.partial(_succeeds, _quantity)),
        ("semver", [text], value, _semver),
        ("semver", [text, flag], value, _semver),
        ("isSemver", [text], flag, functools.partial(_succeeds, _semver)),
        ("isSemver", [text, flag], flag, functools.partial(_succeeds, _semver)),
        (".compareTo", [value, value], number, _compare),
        (".isGreaterThan", [value, value], flag, lambda a, b: _compare(a, b) > 0),
        (".isLessThan", [value, value], flag, lambda a, b: _compare(a, b) < 0),
        (".isInteger", [value], flag, functools.partial(_succeeds, _integer)),
        (".asInteger", [value], number, _integer),
        (".asApproximateFloat", [value], kind.DOUBLE, lambda a: _amount(a) / _SCALE),
        (".major", [value], number, lambda a: _precedence(a)[0]),
        (".minor", [value], number, lambda a: _precedence(a)[1]),
        (".patch", [value], number, lambda a: _precedence(a)[2]),
    ]
    for other in value, number:
        functions += [
            (
                ".add",
                [value, other],
                value,
                lambda a, b: {"quantity": str(_amount(a) + _amount(b))},
            ),
            (
                ".sub",
                [value, other],
                value,
                lambda a, b: {"quantity": str(_amount(a) - _amount(b))},
            ),
        ]
    overloads: dict[str, list[Any]] = {}
    for row, (name, parameters, result, code) in enumerate(functions):
        overload = cel.Overload(f"vgpu_{row}", result, parameters, name.startswith("."), code)
        overloads.setdefault(name.removeprefix("."), []).append(overload)
    return cel.NewEnv(
        variables={"device": value},
        functions=[cel.FunctionDecl(name, each) for name, each in overloads.items()],
        extensions=[
            ext_bindings.ExtBindings(),
            ext_lists.ExtLists(),
            ext_optional.ExtOptional(),
            ext_strings.ExtStrings(),
        ],
    )
