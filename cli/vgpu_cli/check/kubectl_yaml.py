"""PyYAML, set up to give the values that kubectl gives.

kubectl's YAML is neither 1.1 nor 1.2: `y` and `off` are booleans, `010` and `0o10` are octal, `1e3`
is a number, and `1:30`, `=` and dates are text.
"""

import base64
import json
import math
import re
from collections.abc import Iterator
from typing import Any, NoReturn

import yaml
from yaml.composer import Composer
from yaml.constructor import ConstructorError


def _cases(*words: str) -> list[str]:
    return [form for word in words for form in (word, word.title(), word.upper())]


_TAG = "tag:yaml.org,2002:"
_PLAIN = f"{_TAG}plain"  # An unquoted scalar that may be something other than text.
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
_SURELY_SHALLOW = 8000  # Characters. Each level of nesting takes one at least.
_SEPARATOR = re.compile(r"^---(\s*?(#.*)?\n|[ \t])", re.MULTILINE)


class _Loader(yaml.CBaseLoader):
    """The resolvers and constructors at the end of this file are its own."""


class _CarefulLoader(Composer, _Loader):
    """Composes in Python. That is slower than in C, where deep nesting could end the process."""

    def __init__(self, text: str) -> None:
        _Loader.__init__(self, text)
        Composer.__init__(self)

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        """An anchor's name may be given again, which PyYAML would refuse."""
        if self.anchors and not self.check_event(yaml.AliasEvent):
            self.anchors.pop(getattr(self.peek_event(), "anchor", ""), None)
        return super().compose_node(parent, index)


class _Dumper(yaml.SafeDumper):
    """Also quotes the text that only kubectl would take for something else, such as `y`."""


def dump(values: list[Any]) -> str:
    return yaml.dump_all(values, Dumper=_Dumper, sort_keys=False)


def documents(text: str) -> Iterator[Any]:
    """Like kubectl, it cuts the text at each `---`, and reads one value from each part."""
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
    loader = _CarefulLoader if "&" in part or len(part) > _SURELY_SHALLOW else _Loader
    for _ in range(_MOST_REWRITES):
        try:
            return next(yaml.load_all(part, loader), None)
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
    return next(yaml.load_all(part, loader), None)


def _line(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _plain(loader: _Loader, node: yaml.Node) -> object:
    if not isinstance(text := node.value, str):
        return _any(loader, node)
    if text in _WORDS:
        return _WORDS[text]
    if text[0] == "_" or (text[0] == "." and not _FRACTION.fullmatch(text)):
        return text
    digits = re.sub("^0b([-+])", r"\g<1>0b", text.replace("_", ""))
    if (integer := _INTEGER.fullmatch(digits)) and len(digits) < 100:
        number = int(digits, 8 if integer[1] else 0)
        if -(2**63) <= number < (2**63 if digits[0] == "+" else 2**64):
            return number
    return float(digits) if _FLOAT.fullmatch(digits) and math.isfinite(float(digits)) else text


def _any(loader: _Loader, node: yaml.Node) -> object:
    """Reads text, a list or a mapping. kubectl ignores a tag that it does not know."""
    if isinstance(node, yaml.ScalarNode):
        return node.value
    if isinstance(node, yaml.SequenceNode):
        return [loader.construct_object(item) for item in node.value]
    mapping: dict[str, object] = {}
    for key, item in node.value:
        value = loader.construct_object(item)
        if key.tag != f"{_TAG}merge":
            mapping[_key(loader, key)] = value
            continue
        # A merge overrides the keys above it. Within a list, the first mapping wins.
        for merged in reversed(value) if isinstance(item, yaml.SequenceNode) else [value]:
            mapping |= merged if isinstance(merged, dict) else _refuse(item, "<< needs a mapping")
    return mapping


def _key(loader: _Loader, node: yaml.Node) -> str:
    key = loader.construct_object(node)
    if not isinstance(key, str | int | float):
        _refuse(node, "this cannot be a key; if it is a template's {{ }}, render that first")
    if isinstance(key, float):
        return f"{key:g}"
    return key if isinstance(key, str) else str(key).lower()


def _binary(loader: _Loader, node: yaml.Node) -> str:
    return base64.b64decode(str(node.value)).decode(errors="replace")


def _refuse(node: yaml.Node, problem: str) -> NoReturn:
    raise ConstructorError(problem=problem, problem_mark=node.start_mark)


_Loader.add_implicit_resolver(_PLAIN, re.compile(".{0,5}$"), ["", *"~yYnNtTfFoO"])
_Loader.add_implicit_resolver(_PLAIN, re.compile(""), [*"+-.0123456789"])
_Dumper.add_implicit_resolver(_PLAIN, re.compile("[yYnN]$|[0-9]"), [*"yYnN0123456789"])
_Loader.add_implicit_resolver(f"{_TAG}merge", re.compile("<<$"), ["<"])
for _name in "plain", "bool", "int", "float", "null":
    _Loader.add_constructor(_TAG + _name, _plain)
_Loader.add_constructor(f"{_TAG}binary", _binary)
_Loader.add_constructor(None, _any)
