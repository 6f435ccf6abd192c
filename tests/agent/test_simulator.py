import pytest

from vgpu_agent.simulator import spec
from vgpu_agent.simulator.machine import Machine
from vgpu_api.errors import InvalidError


def machine_of(source, folder, node="n"):
    return Machine(str(source), node=node, state_file=folder / "state.json")


def models_of(machine):
    return [gpu.model.name for gpu in machine.gpus]


@pytest.mark.parametrize("text", ["2xT4,1xA10", "2 X tesla t4; a10,", "t4+T4+NVIDIA A10"])
def test_a_list_reads_as_people_type_it(tmp_path, text):
    assert models_of(machine_of(text, tmp_path)) == ["Tesla T4", "Tesla T4", "NVIDIA A10"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("8xA100", "not one of A100-40GB, A100-80GB"),
        ("8xB900", "not one of T4, "),
        ("0xT4", "1 to 64 GPUs"),
        ("999999999xT4", "1 to 64 GPUs"),
        ("missing.yaml", "No such file"),
    ],
)
def test_a_bad_list_names_the_choices(tmp_path, text, words):
    with pytest.raises(InvalidError, match=words):
        machine_of(text, tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_as_editors_save_it(tmp_path, encoding):
    entry = "{model: rtx 4090, registerEvents: nvml_error_not_supported, xids: ['13']}"
    text = f"# mine\r\n\r\ngpus:\r\n- {entry}\r\n"
    (file := tmp_path / "gpus.yaml").write_bytes(text.encode(encoding))
    [gpu] = spec.from_file(file).gpus
    assert (spec.code_of(gpu.register_events), gpu.xids) == (3, (13,))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "Write it like"),
        ("gpus: [{model: T4, xid: [79]}]", "unknown field `xid`"),
        ("gpus: [{model: T4, registerEvents: NOPE}]", "not an NVML return code"),
        ("gpus: [{model: T4", "line 1"),
    ],
)
def test_a_bad_file_names_the_cause_and_a_bad_edit_changes_nothing(tmp_path, caplog, text, words):
    (file := tmp_path / "gpus.yaml").write_text("gpus: [{model: L4}]")
    machine = machine_of(file, tmp_path)
    file.write_text(text)
    machine.refresh()
    assert models_of(machine) == ["NVIDIA L4"]
    assert words in caplog.text


def test_uuids_last_and_differ_between_nodes(tmp_path):
    first, again, other = (
        [gpu.history.uuid for gpu in machine_of("2xT4", tmp_path, node).gpus] for node in "aab"
    )
    assert first == again
    assert len({*first, *other}) == 4
