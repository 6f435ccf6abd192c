"""Looks up other projects' keys in the table, and words the refusals and the warnings."""

import difflib
import fnmatch
import itertools
import re
from collections.abc import Collection, Iterator, Mapping

from vgpu_api import names
from vgpu_api.errors import InvalidError
from vgpu_api.k8s.objects import Body
from vgpu_operator.parsing import container_env
from vgpu_operator.parsing.dialects import reading
from vgpu_operator.parsing.dialects.key_table import ROWS, THEIR_PREFIXES, Fate, Kind, Row

_METADATA: Kind = "label or annotation"
_LONGEST_KEY = 317  # The API server refuses a longer one, but only after it has asked us.
_MOST_WARNINGS = 16

_MATCHERS = [(re.compile("|".join(map(fnmatch.translate, row.keys))), row) for row in ROWS]
_VARIABLES = {key: row for row in ROWS if row.kind == "variable" for key in row.keys}
_SPELT_OUT = dict.fromkeys(
    key for row in ROWS if row.kind == _METADATA for key in row.keys if "*" not in key
)
_THEIRS = re.compile(THEIR_PREFIXES, re.IGNORECASE)


def row_of(kind: Kind, key: str, value: str = "") -> Row | None:
    for keys, row in _MATCHERS:
        if row.kind == kind and keys.match(key) and re.search(row.values, value, re.IGNORECASE):
            return row
    return None


def first_refusal(labels: Mapping[str, str], annotations: Mapping[str, str]) -> str:
    """Says why a pod, its owner or its PodGroup cannot be served as it is written, or nothing."""
    for what, _, value, row in _their_keys(labels, annotations):
        if row and row.fate is Fate.REFUSED and value:
            return str(refusal(what, row))
    return ""


def warnings(
    labels: Mapping[str, str], annotations: Mapping[str, str], translated: Collection[str] = ()
) -> list[str]:
    """Names the keys that have no effect. `translated` has the annotations that a dialect read."""
    found = _warnings(labels, annotations, {f"annotation {key}" for key in translated})
    return list(itertools.islice(found, _MOST_WARNINGS))


def check_pod(body: Body, translated: Collection[str] = ()) -> list[str]:
    """Returns the warnings for a pod that we schedule, or raises InvalidError."""
    labels, annotations = (body["metadata"].get(key) or {} for key in ("labels", "annotations"))
    if labels.get(names.ADOPT) == "false":
        return []
    if why := first_refusal(labels, annotations):
        raise InvalidError(why)
    return warnings(labels, annotations, translated) + [
        warning(f"variable {name}", _VARIABLES[name])
        for name in sorted(container_env.variables_of(body["spec"]) & _VARIABLES.keys())
    ]


def refusal(what: str, row: Row) -> InvalidError:
    return reading.unsupported(what, row.reason, row.cure)


def warning(what: str, row: Row) -> str:
    return f"{what} has no effect in vgpu: {row.reason}"


def _their_keys(
    labels: Mapping[str, str], annotations: Mapping[str, str]
) -> Iterator[tuple[str, str, str, Row | None]]:
    """Yields a title for each key of another project, the key, its value, and its row if any."""
    for noun, given in ("label", labels), ("annotation", annotations):
        for written, text in given.items():
            key = written[:_LONGEST_KEY]
            if key in _SPELT_OUT or _THEIRS.match(key):
                value = text.strip()
                yield f"{noun} {key}", key, value, row_of(_METADATA, key, value)


def _warnings(
    labels: Mapping[str, str], annotations: Mapping[str, str], translated: Collection[str]
) -> Iterator[str]:
    for what, key, value, row in _their_keys(labels, annotations):
        if row is None and key in _SPELT_OUT:
            yield f"{what} has no effect in vgpu: its value {value[:40]!r} is unknown"
        elif row is None:
            yield f"{what} is unknown to vgpu, and has no effect; {_advice(key)}"
        elif row.fate is Fate.WARNED:
            yield warning(what, row)
        elif row.fate is Fate.TRANSLATED and what not in translated:
            yield (
                f"{what} has no effect here: it is read only as an annotation, beside its own "
                "project's GPU request, in an adopted namespace"
            )


def _advice(key: str) -> str:
    """Compares the names alone, because a long prefix makes any two keys look alike."""
    prefix, _, name = key.rpartition("/")
    same_prefix_last = sorted(_SPELT_OUT, key=lambda each: each.startswith(prefix))
    known = {each.rpartition("/")[2]: each for each in same_prefix_last}
    close = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
    return f"did you mean {known[close[0]]}?" if close else "remove it if no other program reads it"
