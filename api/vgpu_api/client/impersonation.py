"""Acts as another user where a kubeconfig says so, and so with only that user's rights."""

import urllib.parse
from collections.abc import Iterator

import msgspec


class Impersonation(msgspec.Struct, frozen=True, kw_only=True):
    """The fields of a kubeconfig's user that begin with `as`."""

    user: str | None = msgspec.field(default=None, name="as")
    uid: str | None = msgspec.field(default=None, name="as-uid")
    groups: list[str] | None = msgspec.field(default=None, name="as-groups")
    extra: dict[str, list[str]] | None = msgspec.field(default=None, name="as-user-extra")

    def headers(self) -> Iterator[tuple[str, str]]:
        if self.user:
            yield "Impersonate-User", self.user
        if self.uid:
            yield "Impersonate-Uid", self.uid
        yield from (("Impersonate-Group", group) for group in self.groups or ())
        for key, values in (self.extra or {}).items():
            name = f"Impersonate-Extra-{urllib.parse.quote(key, safe='')}"
            yield from ((name, value) for value in values)
