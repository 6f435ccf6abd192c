"""The settings of other projects that change what a manifest means."""

from typing import Annotated

import msgspec

from vgpu_api import yaml_values
from vgpu_api.errors import InvalidError

_Factor = Annotated[int, msgspec.Meta(ge=1, le=1024)]
_Amount = Annotated[int, msgspec.Meta(ge=0)]


class DialectOptions(msgspec.Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    """The settings of the stack that we replace. The chart's `dialects` value describes each."""

    resource_aliases: dict[str, str] = {}
    schedulers: tuple[str, ...] = ("hami-scheduler", "volcano", "koord-scheduler", "kai-scheduler")
    volcano_memory_factor: _Factor = 1
    hami_memory_factor: _Factor = 1
    hami_default_memory: _Amount = 0
    hami_default_cores: _Amount = 0
    remove_foreign_resources: bool = False

    def usual_name(self, resource: str) -> str:
        return self.resource_aliases.get(resource, resource)


DEFAULT = DialectOptions()


def parse(text: str) -> DialectOptions:
    try:
        return yaml_values.read(text, DialectOptions)
    except InvalidError as error:
        raise InvalidError(
            f"cannot use --dialects: {error}. Write it like '{{volcanoMemoryFactor: 10}}'"
        ) from None
