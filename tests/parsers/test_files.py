"""Whatever a file holds, it is read as meant or refused by name."""

import csv
import io

import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.parsers import strategies
from vgpu_agent.simulator import spec
from vgpu_agent.slices.checkpoint import Checkpoint
from vgpu_api.errors import InvalidError
from vgpu_cli.check import files
from vgpu_cli.replay import traces
from vgpu_cli.views import requests
from vgpu_operator.parsing.dialects.options import DEFAULT

COLUMNS = ["name", "cpu_milli", "memory_mib", "num_gpu", "gpu_milli"]
rows = st.lists(
    st.tuples(
        st.text("ab,;\t\"'=é\x0c\u2028 ", max_size=6).map(lambda middle: f"p{middle}q"),
        st.integers(1, 10**6),
        st.integers(1, 10**6),
        st.integers(1, 8),
        st.integers(1, 1000),
    ),
    min_size=1,
    max_size=5,
)


@given(
    rows,
    st.permutations(range(5)),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["", "\ufeff", "Pods of March\n\n"]),
    st.sampled_from([str.lower, str.upper, str.title]),
)
def test_a_trace_is_the_same_however_it_is_saved(
    tmp_path, rows, order, separator, line_end, opening, case
):
    saved = io.StringIO()
    writer = csv.writer(saved, delimiter=separator, lineterminator=line_end)
    for row in [list(map(case, COLUMNS)), *rows, [""] * 5]:
        writer.writerow(row[at] for at in order)
    (path := tmp_path / "pods.csv").write_bytes((opening + saved.getvalue()).encode())
    read = [
        (pod.name, cpu, ram // 2**20, ask.gpus, ask.memory_mib)
        for pod in traces.read_pods(path)
        for (_, cpu), (_, ram) in [pod.shape.footprint.resources]
        for ask in pod.shape.asks
    ]
    assert read == rows


@given(st.lists(strategies.texts | st.binary(max_size=4).map(repr), min_size=4, max_size=6))
def test_a_bad_trace_is_refused_by_its_name(tmp_path, cells):
    (path := tmp_path / "pods.csv").write_text(f"{','.join(COLUMNS)}\np,{','.join(cells)}\n")
    try:
        outcome = traces.read_pods(path)[0].name
    except InvalidError as error:
        outcome = str(error)
    assert outcome == "p" or str(path) in outcome


@st.composite
def damaged_pods(draw):
    """One value, at any depth, is replaced by something else."""
    pod = parent = draw(strategies.pods())
    while True:
        key = draw(
            st.sampled_from(list(parent if isinstance(parent, dict) else range(len(parent))))
        )
        if not (isinstance(parent[key], dict | list) and parent[key] and draw(st.integers(0, 3))):
            parent[key] = draw(strategies.documents)
            return pod
        parent = parent[key]


@settings(max_examples=400)
@given(
    (strategies.documents | damaged_pods()).map(lambda each: yaml.dump(each).encode()) | st.binary()
)
def test_check_prints_only_text_for_any_file(content):
    try:
        inputs, errors = files.read(io.BytesIO(content)), []
    except InvalidError as error:
        inputs, errors = [], [str(error)]
    check = requests.check(inputs, errors, DEFAULT, ["vgpu"])
    assert all(line.isprintable() for line in requests.draw(check))


@given(
    st.lists(
        st.tuples(st.integers(1, 8), st.sampled_from(["T4", "a100-80gb"])), min_size=1, max_size=8
    )
)
def test_a_list_of_simulated_gpus_has_as_many_as_it_says(parts):
    written = ", ".join(f"{count} x {model}" for count, model in parts)
    assert len(spec.from_list(written).gpus) == sum(count for count, _ in parts)


@given(
    st.binary()
    | st.binary(max_size=4).map(lambda junk: b'{"v":1,"items":[{"uid":"%b' % junk + b'"}]}')
)
def test_a_damaged_state_file_is_set_aside_whole(tmp_path, content):
    (path := tmp_path / "grants.json").write_bytes(content)
    assert Checkpoint(path).all() == []
    assert path.with_suffix(".damaged").read_bytes() == content
