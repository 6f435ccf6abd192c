"""Writes a report as PyYAML would, but quicker: a large cluster's has a million values."""

import functools
from collections.abc import Iterator

import msgspec
import yaml

_RULES = yaml.SafeDumper(None)  # type: ignore[arg-type]  # It is only asked, and never writes.
_MAPPING = yaml.MappingStartEvent(None, None, True, flow_style=False), yaml.MappingEndEvent()
_LIST = yaml.SequenceStartEvent(None, None, True, flow_style=False), yaml.SequenceEndEvent()


def encode(report: object) -> str:
    events = (
        yaml.StreamStartEvent(),
        yaml.DocumentStartEvent(),
        *_events(msgspec.to_builtins(report)),
        yaml.DocumentEndEvent(),
        yaml.StreamEndEvent(),
    )
    written: str = yaml.emit(events, Dumper=yaml.CSafeDumper, allow_unicode=True)
    return written


def _events(value: object) -> Iterator[yaml.Event]:
    if isinstance(value, dict):
        yield _MAPPING[0]
        for key, item in value.items():
            yield _scalar(key)
            yield from _events(item)
        yield _MAPPING[1]
    elif isinstance(value, (list, tuple)):
        yield _LIST[0]
        for item in value:
            yield from _events(item)
        yield _LIST[1]
    else:
        yield _scalar(value)


@functools.lru_cache(maxsize=4096, typed=True)
def _scalar(value: object) -> yaml.Event:
    """Text that would be read as something else, such as `true`, gets quotes."""
    node = _RULES.represent_data(value)
    is_plain = _RULES.resolve(yaml.ScalarNode, node.value, (True, False)) == node.tag
    return yaml.ScalarEvent(None, node.tag, (is_plain, isinstance(value, str)), node.value)
