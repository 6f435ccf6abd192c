"""The objects in the recipe for Kueue, as the docs give them."""

import re
import textwrap

import yaml

from tests.support.chart import REPO


def of_kind(kind):
    blocks = re.findall(r"```yaml\n(.*?)```", (REPO / "docs/kueue.md").read_text(), re.DOTALL)
    objects = (each for block in blocks for each in yaml.safe_load_all(textwrap.dedent(block)))
    [found] = (each for each in objects if each["kind"] == kind)
    return found


def queues():
    return [of_kind(kind) for kind in ("ResourceFlavor", "ClusterQueue", "LocalQueue")]


def policies():
    return list(yaml.safe_load_all((REPO / "manifests/kueue.yaml").read_text()))
