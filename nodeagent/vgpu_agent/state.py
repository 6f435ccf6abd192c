"""What the agent keeps on disk, to outlive its own restart."""

import logging
import os
import shutil
import types
from collections.abc import Container
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from vgpu_api.errors import SetupError

log = logging.getLogger(__name__)

T = TypeVar("T")

_VERSION = 1


class _Envelope(msgspec.Struct):
    """The content of a state file, with the version of its format."""

    v: int
    items: msgspec.Raw


class StateFile(Generic[T]):
    """A list of records in a JSON file, which is replaced atomically."""

    def __init__(self, path: Path, kind: type[T]) -> None:
        self._path = path
        self._list: Any = types.GenericAlias(list, kind)
        self._unsaved: list[T] | None = None

    def load(self) -> list[T]:
        try:
            envelope = msgspec.json.decode(self._path.read_bytes(), type=_Envelope)
            if envelope.v > _VERSION:
                raise SetupError(f"{self._path} comes from a newer agent; run that version again")
            return list(msgspec.json.decode(envelope.items, type=self._list))
        except FileNotFoundError:
            return []
        except (ValueError, RecursionError) as error:
            kept = self._path.replace(self._path.with_suffix(".damaged"))
            log.warning(
                "starting without %s, which is damaged (%s); kept as %s", self._path, error, kept
            )
            return []

    def save(self, items: list[T]) -> None:
        """A full disk must not fail pods, so the state then lives in memory until `retry` works."""
        content = msgspec.json.encode({"v": _VERSION, "items": items})
        try:
            write_atomically(self._path, content)
        except OSError as error:
            if self._unsaved is None:
                log.error("cannot save %s, which a restart would lose: %s", self._path, error)
            self._unsaved = items
        else:
            self._unsaved = None

    def retry(self) -> None:
        if self._unsaved is not None:
            self.save(self._unsaved)


def write_atomically(path: Path, content: bytes, mode: int = 0o644, *, sync: bool = True) -> None:
    """Replaces the file. Whoever has the old one open or mounted goes on seeing that."""
    draft = path.with_name(f".{path.name}.draft")
    with draft.open("wb") as file:
        file.write(content)
        if sync:
            file.flush()
            os.fsync(file.fileno())
    draft.chmod(mode)
    draft.replace(path)


def keep_only(folder: Path, names: Container[str]) -> None:
    """Removes the other subfolders."""
    for each in folder.glob("*"):
        if each.name not in names:
            shutil.rmtree(each, ignore_errors=True)
