"""Which lines of a failed build's log are shown."""

import pytest

from refab_accelerator.build_results import error_lines

VIVADO = "ERROR: [Synth 8-2715] syntax error near end [/build/src/resize.v:41]"
QUARTUS = 'Error (10170): Verilog HDL syntax error at top.v(12) near text: "end"'


@pytest.mark.parametrize(
    ("stderr", "stdout", "shown"),
    [
        ("make: *** [Makefile:4: top.xclbin] Error 1\n", f"INFO: synthesis\n{VIVADO}\nERROR: failed\n", VIVADO),
        ("", f"Info: top.v(3) is read\n{QUARTUS}\nError: 1 error, 0 warnings\n", QUARTUS),
        ("top.v:2: warning: unused\nERROR: no licence\n", "", "ERROR: no licence"),
        ("sh: 1: vivado: not found\n", "starting\n", "sh: 1: vivado: not found"),
        ("\x1b[01mk.cpp:3:\x1b[m\x1b[K \x1b[31merror:\x1b[m no ;\nERROR: stopped\n", "", "k.cpp:3: error: no ;"),
        ("maker.v:3: syntax error\nERROR: stopped\ngmake[1]: *** [a.mk:4: x] Error 1\n", "", "maker.v:3: syntax error"),
        ("", "", None),
    ],
)
def test_the_tools_own_error_is_chosen(stderr, stdout, shown):
    assert error_lines(stderr, stdout) == shown


def test_a_flood_of_errors_is_cut_to_its_first_lines():
    flood = "".join(f"top.v:{line}: error: {'x' * 1000}\n" for line in range(1, 500))
    lines = error_lines(flood, "").splitlines()
    assert [line.split(":")[1] for line in lines] == list("12345")
    assert max(map(len, lines)) == 300
