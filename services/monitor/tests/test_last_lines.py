"""The last line of a stream is printable text, whatever the job wrote."""

import pytest

from refab_common.contracts.output import Piece
from refab_common.contracts.requests.monitor import StreamEnd
from refab_monitor.last_lines import read_last_line
from refab_monitor.output import OutputFiles


@pytest.fixture
def files(tmp_path):
    return OutputFiles(tmp_path, segment_bytes=50_000)


def store(files, data, offset=0):
    piece = Piece(job="1", attempt=1, stream="stderr", offset=offset, size=len(data), after_gap=offset > 0)
    files.store([(piece, data)])


def last_line(files, length=None):
    return read_last_line(files, StreamEnd(job="1", attempt=1, stream="stderr", length=length))


CASES = {
    "blank lines after it": (b"first\nlast\n\n  \n", "last"),
    "no newline": (b"first\nlast", "last"),
    "Windows": (b"first\r\nlast\r\n", "last"),
    "progress bar": (b" 10%\r 20%\r 30%\r", "30%"),
    "colours and a title": (b"\x1b]0;title\x07\x1b[1;31merror\x1b[0m: no\n\x1b[0m\n", "error: no"),
    "control characters": ("a\x00b\x07c\td\x1be\u202ef\x9bg".encode(), "a b c d e f g"),
    "not UTF-8": (b"caf\xe9 \xff", "caf\ufffd \ufffd"),
    "long": (b"first\nError: " + b"x" * 20_000, "Error: " + "x" * 793),
    "longer than is searched": (b"x" * 200_000 + b"end\n", "..." + "x" * 794 + "end"),
    "many blank lines": (b"last" + b"\n" * 10_000, "last"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_line_is_text(files, case):
    data, line = CASES[case]
    store(files, data)
    assert last_line(files, len(data)).text == line


def test_it_says_why_there_is_no_line(files):
    assert last_line(files, 0).no_line_reason == "nothing was written to stderr"
    store(files, b"not the last\n")
    late = last_line(files, 100)
    assert (late.text, late.may_arrive) == (None, True)
    files.discard(files.path("1", 1, "stderr"), 100, "expired")
    assert last_line(files, 100).no_line_reason == "the output is gone: expired"


def test_the_line_after_a_gap_is_found(files):
    store(files, b"first\n")
    store(files, b"cut\nlast\n", offset=100)
    assert last_line(files, 109).text == "last"
