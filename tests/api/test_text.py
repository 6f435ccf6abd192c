from vgpu_api import text


def test_line_breaks_and_terminal_controls_stay_text():
    assert text.printable("a\nERROR \x1b[31mß") == "a\\nERROR \\x1b[31mß"
