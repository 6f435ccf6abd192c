"""Tells what a new pod's author wrote from what a LimitRange or a webhook added.

The API server fills in `managedFields` before admission, so they list only the author's fields.
"""

from vgpu_api.k8s.objects import Body


class Authorship:
    """The fields that a pod's author wrote. Without `managedFields`, that is all of them."""

    def __init__(self, pod: Body) -> None:
        entries = pod["metadata"].get("managedFields")
        listed = entries if isinstance(entries, list) else ()
        self._fields = [fields for each in listed if (fields := _under(each, "fieldsV1"))]

    def wrote_annotation(self, key: str) -> bool:
        return self._wrote("f:metadata", "f:annotations", f"f:{key}")

    def wrote_container(self, container: str) -> bool:
        return self._wrote_in(container)

    def wrote_limit(self, container: str, resource: str) -> bool:
        return self._wrote_in(container, "f:resources", "f:limits", f"f:{resource}")

    def wrote_variable(self, container: str, variable: str) -> bool:
        return self._wrote_in(container, "f:env", _named(variable))

    def first_container(self, containers: list[str]) -> str:
        """Returns the author's first, which is not one that a webhook put before it."""
        return next(filter(self.wrote_container, containers), containers[0] if containers else "")

    def _wrote_in(self, container: str, *path: str) -> bool:
        kinds = "f:containers", "f:initContainers"
        return any(self._wrote("f:spec", kind, _named(container), *path) for kind in kinds)

    def _wrote(self, *path: str) -> bool:
        return not self._fields or any(_under(each, *path) is not None for each in self._fields)


def _named(name: str) -> str:
    return f'k:{{"name":"{name}"}}'


def _under(tree: object, *path: str) -> object:
    for key in path:
        tree = tree.get(key) if isinstance(tree, dict) else None
    return tree
