"""`vgpu check` reads what the real kubectl reads, with the same values."""

import io
import json
import os
import random
import subprocess

import pytest

from vgpu_api.errors import InvalidError
from vgpu_cli.check import files, kubectl_yaml
from vgpu_cli.local import programs

HEAD = "apiVersion: example.com/v1\nkind: Thing\nmetadata: {name: a}\n"
JSON = '{"apiVersion": "example.com/v1", "kind": "Thing", "metadata": {"name": "a"}, "v": %s}'
WORDS = r"""
    y Y n N yes Yes YES yEs no on On OFF off true TRUE tRUE ~ null Null nULL none
    0 -0 +1 007 010 08 0o17 0O17 0x1F 0X1f -0x10 0b101 -0b11 1_000 1__0 _1 0_ 0x_f 0b 0x 1e3 1E+3
    1e-3 1. .5 -.5 +.5e1 ._5 .5_5 1.0 1.10 1_0.5 1.2.3 1e e1 1e999 12345678901234567890
    9223372036854775807 -9223372036854775809 1:30 190:20:30 1:30.5 2027-01-02 2027-13-45
    2027-01-02T03:04:05Z 2027-1-2t3:4:5.6+07:00 = == << <<< 8Gi 500m 0.5 a:b a#b http://a/b?c --x
    . .. +.nan .Inf2 + é 😀 '010' "y" "\U0001F600" "\x41" "\e" 'it''s'
"""
SCALARS = WORDS.split()
SAME = {
    "scalars": HEAD + "v:\n" + "".join(f"- {each}\n" for each in SCALARS),
    "keys": HEAD + "v: {y: a, off: b, 010: c, 1.50: d, 1e3: e, 2027-01-02: f, =: g, '<<': h}",
    "flow": HEAD + "v: [=, a=b, http://a:80/b, {a: b, c}, 1:30, -x, ]",
    "tags": HEAD
    + "v: [!!str 1, !!int '010', !!float 1, !!bool 'y', !!binary aGk=, !Ref 1, !A [y]]",
    "other tags": HEAD + "v: [!!set {a}, !!omap [a: 1], !!timestamp 2027-01-02, !!null '']",
    "an escaped apostrophe": HEAD + r"""v: [é😀, "echo \'a\' \\'", a\'b]""",
    "a colon that ends an item": HEAD + "v: [é😀, localhost:, a b:]",
    "merges": HEAD + "a: &a {p: 1, q: 1}\nb: &b {q: 2, r: 2}\nv: {p: 0, <<: [*a, *b], r: 3}",
    "two merges": HEAD + "a: &a {p: 1}\nv: {<<: *a, <<: {p: 2}}",
    "an anchor given again": HEAD + "v: [&a 1, *a, &a 2, *a, &a [&a 3, *a], *a]",
    "duplicate keys": HEAD + "v: {a: 1, b: {c: 1}, a: 2, b: {d: 2}}",
    "a block without a last newline": HEAD + "v: |\n  a\n  b",
    "folded": HEAD + "v: >+\n  a\n\n   b\n\n---\n" + HEAD,
    "tabs": HEAD + "v:\t[a,\tb]\t# c\n",
    "empty documents": f"---\n---\n# c\n--- # c\n{HEAD}...\n---\nnull\n---\n{HEAD}---",
    "CRLF": (HEAD + "v: |\n  a\n  b\n---\n" + HEAD).replace("\n", "\r\n"),
    "CR": (HEAD + "v: 1\n").replace("\n", "\r"),
    "a BOM": f"\ufeff{HEAD}",
    "a BOM in each document": f"\ufeff{HEAD}---\n\ufeff{HEAD}",
    "UTF-16": f"{HEAD}v: é😀\n---\n{HEAD}".encode("utf-16"),
    "UTF-16, big-endian JSON": ("\ufeff" + JSON % '"é"' * 2).encode("utf-16-be"),
    "Latin-1": f"# café\n{HEAD}v: café au lait".encode("latin-1"),
    "JSON with tabs": json.dumps(json.loads(JSON % "[1, 2]"), indent="\t"),
    "JSON with emoji": JSON % r'["\ud83d\ude00", "\ud83d", "\u0000", "\/", "😀", "\u0085"]',
    "JSON numbers": JSON % "[1.0, 1e3, 1E-2, -0, 0.5]",
    "JSON with duplicate keys": JSON % '{"a": 1, "a": 2}',
    "JSON with a long key": JSON % f'{{"{"k" * 2000}": 1}}',
    "JSON with a BOM": "\ufeff" + JSON % 1,
    "concatenated JSON": JSON % 1 + JSON % 2 + "\n\n" + JSON % 3,
    "JSON, then YAML": f"{JSON % 1}\n---\n{HEAD}---\n{JSON % 2}",
    "YAML that looks like JSON": JSON % "[y, NaN, 010, ]" + " # c",
    "a List": f'{{"apiVersion": "v1", "kind": "List", "items": [{JSON % 1}, {JSON % 2}]}}',
    "a typed list": "{apiVersion: a.b/v1, kind: ThingList, items: [{metadata: {name: a}}]}",
    "deep": HEAD + "v: " + "[" * 100 + "]" * 100,
}
REFUSED = {
    "infinity": HEAD + "v: .inf",
    "an indenting tab": HEAD + "v:\n\ta: 1",
    "a template": HEAD + "v: {{ .Values.gpus }}",
    "a null key": HEAD + "v: {~: 1}",
    "a merge of text": HEAD + "v: {<<: a}",
    "an anchor of another document": f"{HEAD}v: &a 1\n---\n{HEAD}v: *a",
    "an anchor in itself": HEAD + "v: &a [*a]",
    "a control character": HEAD + "v: a\x01",
    "a third value that is no JSON": JSON % 1 + JSON % 2 + JSON % "y",
}


@pytest.fixture(scope="module")
async def kubectl():
    program = await programs.fetch(*programs.CONTROL_PLANE) / "kubectl"

    def read(content):
        """Returns the objects as kubectl would send them, or None if it refuses."""
        command = [program, f"--kubeconfig={os.devnull}", "label", "--local", "-f-", "-ojson", "x-"]
        result = subprocess.run(command, input=content, capture_output=True)
        if result.returncode:
            return None
        objects = result.stdout.replace(b"\n}\n{", b"},{")
        return json.loads(b"[%b]" % objects, object_hook=as_written)

    return read


def as_written(fields):
    """`kubectl label` leaves empty labels behind, and keeps the nulls that `apply` drops."""
    return {key: value for key, value in fields.items() if value is not None and key != "labels"}


def ours(content):
    try:
        return [each.body for each in files.read(io.BytesIO(content))]
    except InvalidError:
        return None


def exactly(value):
    """True is not 1 here. Like kubectl, it rounds what does not fit 64 bits."""
    number = lambda text: int(text) if abs(int(text)) < 2**63 else float(text)  # noqa: E731
    return json.dumps(json.loads(json.dumps(value), parse_int=number), sort_keys=True, indent=0)


@pytest.mark.parametrize("name", [*SAME, *REFUSED])
def test_a_file_has_the_values_that_kubectl_gives_it(kubectl, name):
    content = (SAME | REFUSED)[name]
    content = content.encode() if isinstance(content, str) else content
    theirs = kubectl(content)
    assert (theirs is None) == (name in REFUSED)
    assert exactly(ours(content)) == exactly(theirs)


def test_random_scalars_have_the_values_that_kubectl_gives_them(kubectl):
    rng = random.Random(1)
    count = int(os.environ.get("VGPU_TEST_SCALARS", 3000))
    words = (
        "".join(rng.choices("000118_.eExXoObB+-:afny", k=rng.randint(1, 6))) for _ in range(count)
    )
    lines = (f"- {word}\n" for word in words if word != "-" and not word.endswith(":"))
    content = f"{HEAD}v:\n{''.join(lines)}".encode()
    assert exactly(ours(content)).splitlines() == exactly(kubectl(content)).splitlines()


def test_text_that_we_write_is_still_text_to_kubectl(kubectl):
    thing = json.loads(JSON % json.dumps(SCALARS))
    names = thing | {"v": [each for each in SCALARS if each[0].isalnum()]}
    assert kubectl(kubectl_yaml.dump([names]).encode()) == [names]


def test_an_error_names_its_line_in_the_whole_file():
    with pytest.raises(InvalidError, match="line 9: "):
        files.read(io.BytesIO(f"{HEAD}---\n{HEAD}v:\n\ta: 1".encode()))


def test_line_ends_that_hide_documents_from_kubectl_are_refused(kubectl):
    content = f"{HEAD}---\n{HEAD}".replace("\n", "\r").encode()
    assert len(kubectl(content)) == 1
    with pytest.raises(InvalidError, match="save the file with LF or CRLF"):
        files.read(io.BytesIO(content))
