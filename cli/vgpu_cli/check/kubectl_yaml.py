"""PyYAML, set up to give the values that kubectl gives.

kubectl's YAML is neither 1.1 nor 1.2: `y` and `off` are booleans, `010` and `0o10` are octal, `1e3`
is a number, and `1:30`, `=` and dates are text.
"""

import base64
import functools
import json
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import yaml
from yaml.constructor import ConstructorError


def _cases(*words: str) -> list[str]:
    return [form for word in words for form in (word, word.title(), word.upper())]


_TAG = "tag:yaml.org,2002:"
_TYPED = {_TAG + name for name in ("bool", "int", "float", "null")}
_WORDS: dict[str, object] = {
    **dict.fromkeys(_cases("y", "yes", "true", "on"), True),
    **dict.fromkeys(_cases("n", "no", "false", "off"), False),
    **dict.fromkeys(_cases("", "~", "null")),
    **dict.fromkeys((".nan", ".NaN", ".NAN"), math.nan),
    **{f"{s}.{w}": float(f"{s}inf") for s in ("", "+", "-") for w in ("inf", "Inf", "INF")},
}
_INTEGER = re.compile(r"[-+]?(?:0[xX][0-9a-fA-F]+|0[bB][01]+|0[oO][0-7]+|(0[0-7]*)|[1-9][0-9]*)")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_FRACTION = re.compile(r"\.[0-9]+(_[0-9]+)*([eE][-+]?[0-9]+(_[0-9]+)*)?")
_MOST_REWRITES = 200
_SEPARATOR = re.compile(r"^---(\s*?(#.*)?\n|[ \t])", re.MULTILINE)


class _Dumper(yaml.CSafeDumper):
    """Also quotes the text that only kubectl would take for something else, such as `y`."""


def dump(values: list[Any]) -> str:
    return yaml.dump_all(values, Dumper=_Dumper, sort_keys=False)


def documents(text: str) -> Iterator[Any]:
    """Like kubectl, it cuts the text at each `---`, and reads one value from each part."""
    if "\r---" in text:
        raise ValueError(
            "lines end in a carriage return alone, so kubectl would skip all documents but the "
            "first; save the file with LF or CRLF"
        )
    start = 0
    for separator in [*_SEPARATOR.finditer(text), None]:
        part = text[start : separator.start() if separator else None]
        try:
            yield _first_value(part.removeprefix("\ufeff"))
        except yaml.MarkedYAMLError as error:
            within = error.problem_mark.line if error.problem_mark else 0
            raise ValueError(f"line {_line(text, start) + within}: {error.problem}") from None
        except yaml.reader.ReaderError as error:
            within = part.encode()[: error.position].count(b"\n")
            raise ValueError(f"line {_line(text, start) + within}: {error.reason}") from None
        start = separator.end() if separator else start


def _first_value(part: str) -> Any:
    r"""Rewrites the two forms that kubectl takes and libyaml does not: "\'" and [a:]."""
    for _ in range(_MOST_REWRITES):
        try:
            return _Reader(part).first_value()
        except yaml.scanner.ScannerError as error:
            start, at = (
                mark.index if mark else 0 for mark in (error.context_mark, error.problem_mark)
            )
            if error.problem == "found unknown escape character" and part.startswith("\\'", at):
                part = part[:at] + part[at + 1 :]
            elif error.problem == "found unexpected ':'" and part[at + 1] in ",]}":
                part = (
                    part[:start]
                    + json.dumps(part[start : at + 1], ensure_ascii=False)
                    + part[at + 1 :]
                )
            elif error.problem == "found character that cannot start any token":
                error.problem = f"{part[at]!r} cannot come here; indent with spaces, and quote text"
                raise
            else:
                raise
    return _Reader(part).first_value()


def _line(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


class _Reader:
    """Makes values straight from libyaml's events.

    PyYAML's own loaders take four times as long, and deep nesting ends the process in the C ones.
    """

    def __init__(self, text: str) -> None:
        self._next: Callable[[], Any] = yaml.CBaseLoader(text).get_event
        self._anchors: dict[str, object] = {}

    def first_value(self) -> object:
        _, start = self._next(), self._next()
        if isinstance(start, yaml.StreamEndEvent):
            return None
        value, _ = self._value(self._next()), self._next()
        return value

    def _value(self, event: Any) -> object:
        """kubectl ignores a tag that it does not know, and lets an anchor's name be given again."""
        kind, anchor = type(event), event.anchor
        if kind is yaml.AliasEvent:
            if anchor not in self._anchors:
                _refuse(event, f"found undefined or recursive alias {anchor!r}")
            return self._anchors[anchor]
        if anchor:
            self._anchors.pop(anchor, None)  # Nothing can contain itself.
        value: object
        if kind is not yaml.ScalarEvent:
            value = self._mapping() if kind is yaml.MappingStartEvent else self._list()
        elif event.implicit[0] or event.tag in _TYPED:
            value = _plain(event.value)
        elif event.tag == f"{_TAG}binary":
            value = base64.b64decode(event.value).decode(errors="replace")
        else:
            value = event.value
        if anchor:
            self._anchors.setdefault(anchor, value)
        return value

    def _list(self) -> list[object]:
        items = []
        while type(event := self._next()) is not yaml.SequenceEndEvent:
            items.append(self._value(event))
        return items

    def _mapping(self) -> dict[str, object]:
        mapping: dict[str, object] = {}
        while type(event := self._next()) is not yaml.MappingEndEvent:
            key, value = self._value(event), self._value(item := self._next())
            if key != "<<" or not _is_merge(event):
                mapping[key if type(key) is str else _key(key, event)] = value
                continue
            # A merge overrides the keys above it. Within a list, the first mapping wins.
            for each in reversed(value) if isinstance(value, list) else [value]:
                mapping |= each if isinstance(each, dict) else _refuse(item, "<< needs a mapping")
        return mapping


@functools.lru_cache(maxsize=4096)
def _plain(text: str) -> object:
    """An unquoted scalar may be something other than text."""
    if text in _WORDS:
        return _WORDS[text]
    if text[0] not in "+-0123456789" and not _FRACTION.fullmatch(text):
        return text
    digits = re.sub("^0b([-+])", r"\g<1>0b", text.replace("_", ""))
    if (integer := _INTEGER.fullmatch(digits)) and len(digits) < 100:
        number = int(digits, 8 if integer[1] else 0)
        if -(2**63) <= number < (2**63 if digits[0] == "+" else 2**64):
            return number
    return float(digits) if _FLOAT.fullmatch(digits) and math.isfinite(float(digits)) else text


def _is_merge(key: yaml.Event) -> bool:
    return isinstance(key, yaml.ScalarEvent) and (key.implicit[0] or key.tag == f"{_TAG}merge")


def _key(key: object, event: yaml.Event) -> str:
    if not isinstance(key, int | float):
        _refuse(event, "this cannot be a key; if it is a template's {{ }}, render that first")
    return f"{key:g}" if isinstance(key, float) else str(key).lower()


def _refuse(event: Any, problem: str) -> NoReturn:
    raise ConstructorError(problem=problem, problem_mark=event.start_mark)


_Dumper.add_implicit_resolver(f"{_TAG}plain", re.compile("[yYnN]$|[0-9]"), [*"yYnN0123456789"])
