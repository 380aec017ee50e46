"""The designer's part of the tutorial works, and prints what it shows."""

from support.command_line.tutorial import follow_tutorial


def test_a_designer_gets_a_result_from_verilog(tmp_path):
    follow_tutorial("From Verilog to a result", tmp_path)
