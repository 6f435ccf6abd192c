"""Reads files and folders into objects, as `kubectl apply -R -f` does."""

import contextlib
import itertools
import json
import math
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from vgpu_api.errors import InvalidError
from vgpu_api.k8s.objects import Body
from vgpu_cli.check import kubectl_yaml

STDIN = Path("-")
_SUFFIXES = (".json", ".yaml", ".yml")
_LARGEST_MIB = 256
_MOST_COPIED_VALUES = 2_000_000
_DEEPEST = 128
_BLANKS = re.compile(r"[ \t\r\n]*")


class Manifest(NamedTuple):
    """An object, with the name of the file that it is in."""

    file: str
    body: Body

    @property
    def kind(self) -> str:
        return str(self.body.get("kind", ""))

    @property
    def name(self) -> str:
        metadata = self.body.get("metadata")
        return str(metadata.get("name", "")) if isinstance(metadata, dict) else ""

    @property
    def group(self) -> str:
        return str(self.body.get("apiVersion", "")).rpartition("/")[0]


def read_all(paths: list[Path]) -> tuple[list[Manifest], list[str]]:
    """Returns the objects, and an error for each file or folder that could not be read."""
    found: list[Manifest] = []
    errors: list[str] = []
    for path in (file for given in paths for file in _files_in(given, errors)):
        try:
            with (
                contextlib.nullcontext(sys.stdin.buffer)
                if path == STDIN
                else path.open("rb") as file
            ):
                found += read(file)
        except OSError as error:
            errors.append(_unreadable(error))
        except InvalidError as error:
            errors.append(str(error))
    return found, errors


def read(file: IO[bytes]) -> list[Manifest]:
    name, content = str(getattr(file, "name", "<stdin>")), file.read(_LARGEST_MIB * 2**20 + 1)
    if len(content) > _LARGEST_MIB * 2**20:
        raise InvalidError(f"{name} is over {_LARGEST_MIB} MiB; split it")
    text = content.decode(json.detect_encoding(content), errors="replace")
    # A file has fewer values than characters, unless its anchors multiply them.
    budget = itertools.repeat(True, len(text) + _MOST_COPIED_VALUES)
    try:
        documents = [_as_sent(each, budget) for each in _documents(text)]
    except RecursionError:
        raise InvalidError(f"{name} is nested over {_DEEPEST} deep") from None
    except ValueError as error:
        raise InvalidError(f"{name} is not YAML or JSON that kubectl reads: {error}") from None
    if not all(isinstance(each, dict | list | None) for each in documents):
        raise InvalidError(f"{name} holds plain text; give manifests, as for kubectl apply")
    return [Manifest(name, body) for body in _objects(documents)]


def _files_in(given: Path, errors: list[str]) -> list[Path]:
    if given == STDIN or not given.is_dir():
        return [given]
    walk = os.walk(given, onerror=lambda error: errors.append(_unreadable(error)))
    found = [Path(at, name) for at, _, names in walk for name in names if name.endswith(_SUFFIXES)]
    if not found:
        errors.append(f"{given} holds no file that ends in {', '.join(_SUFFIXES)}; name the files")
    return sorted(found)


def _unreadable(error: OSError) -> str:
    return f"cannot read {error.filename}: {error.strerror}"


def _documents(text: str) -> Iterator[Any]:
    """Like kubectl, it reads JSON values for as long as it can, and the rest as YAML."""
    done = count = 0
    if text.lstrip().startswith("{"):
        decoder = json.JSONDecoder(parse_constant=int)  # NaN is no JSON, so `int` refuses it.
        while (start := _after_blanks(text, done)) < len(text):
            try:
                value, done = decoder.raw_decode(text, start)
            except ValueError:
                if count > 1:
                    raise
                break
            count += 1
            yield value
        else:
            return
    rest = "\n" * text.count("\n", 0, done) + text[done:]  # Errors keep their line numbers.
    yield from kubectl_yaml.documents(rest if rest.endswith("\n") else f"{rest}\n")


def _after_blanks(text: str, start: int) -> int:
    blanks = _BLANKS.match(text, start)
    return blanks.end() if blanks else start


def _as_sent(value: Any, budget: Iterator[bool], depth: int = 0) -> Any:
    """Returns the value as kubectl sends it: JSON, with each anchor copied and no null field."""
    if not next(budget, False):
        raise ValueError(f"its anchors expand to over {_MOST_COPIED_VALUES} values")
    if depth > _DEEPEST:
        raise RecursionError
    if isinstance(value, str):
        return _whole_characters(value)
    if isinstance(value, dict):
        return {
            _whole_characters(key): _as_sent(item, budget, depth + 1)
            for key, item in value.items()
            if item is not None
        }
    if isinstance(value, list):
        return [_as_sent(item, budget, depth + 1) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"JSON has no {value}; put the value in quotes")
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _whole_characters(text: str) -> str:
    """JSON can escape half of an emoji, which could not be printed."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _objects(values: list[Any], defaults: Body | None = None) -> Iterator[Body]:
    """Unpacks lists. The items of a PodList, for one, take their kind from it."""
    for value in values:
        if isinstance(value, list):
            yield from _objects(value)
        elif isinstance(value, dict) and isinstance(value.get("items"), list):
            kind = str(value.get("kind", "")).removesuffix("List")
            typed = {"apiVersion": value.get("apiVersion", ""), "kind": kind} if kind else None
            yield from _objects(value["items"], typed)
        elif isinstance(value, dict):
            yield defaults | value if defaults else value
