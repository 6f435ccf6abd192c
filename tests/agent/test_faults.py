"""When a GPU may return, on virtual time."""

from vgpu_agent.gpus.cards import Card, Reading
from vgpu_agent.gpus.faults import Faults
from vgpu_agent.gpus.sensor import Survey

CARD = Card(uuid="GPU-a", index=0, model="T4", memory_mib=1000)


def faults_in(folder, boot="first"):
    return Faults(folder / "faults.json", boot_id=boot, quiet_s=300, on_change=lambda *_: None)


def is_out_after(faults, *times, **reading):
    for now in times:
        faults.review(Survey(cards=(CARD,), readings={CARD.uuid: Reading(**reading)}), now)
    return CARD.uuid in faults.by_gpu


def test_five_quiet_minutes_start_again_with_each_sign_of_trouble(tmp_path):
    faults = faults_in(tmp_path)
    faults.record(CARD, "XID 48", needs_reset=True)
    assert is_out_after(faults, 0, 299, needs_no_recovery=True)
    faults.record(CARD, "XID 48", needs_reset=True)
    assert is_out_after(faults, 300, 599, needs_no_recovery=True)
    assert not is_out_after(faults, 600, needs_no_recovery=True)


def test_without_the_drivers_word_a_fatal_xid_needs_a_reboot(tmp_path):
    faults_in(tmp_path).record(CARD, "XID 48", needs_reset=True)
    assert is_out_after(faults_in(tmp_path), 0, 10_000)
    assert is_out_after(faults_in(tmp_path, "second"), 0, 299)
    assert not is_out_after(faults_in(tmp_path, "second"), 0, 300)


def test_a_faulty_gpu_that_was_taken_out_is_forgotten(tmp_path):
    faults_in(tmp_path).record(CARD, "XID 79", needs_reset=True)
    faults_in(tmp_path, "second").review(Survey(unreadable={0: "lost"}), 0)
    assert faults_in(tmp_path).by_gpu
    faults_in(tmp_path, "second").review(Survey(), 0)
    assert not faults_in(tmp_path).by_gpu
