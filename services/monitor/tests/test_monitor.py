"""Output that arrives in pieces, some of them twice, is stored whole."""

from hypothesis import given, settings
from hypothesis import strategies as st

from refab_common.contracts.output import Piece
from refab_monitor.output import OutputFiles

WHOLE = bytes(range(100))


@settings(deadline=None)
@given(st.lists(st.tuples(st.integers(0, 99), st.integers(1, 40))), st.integers(1, 30))
def test_repeated_overlapping_and_early_pieces_never_damage_a_stream(tmp_path_factory, cuts, segment_bytes):
    files, length = OutputFiles(tmp_path_factory.mktemp("output"), segment_bytes), 0
    for offset, size in cuts:
        data = WHOLE[offset : offset + size]
        length = max(length, offset + len(data)) if offset <= length else length
        assert files.store([(Piece(job="4.2", attempt=1, stream="stdout", offset=offset, size=size), data)]) == [length]

    read = b""
    while chunk := files.read(files.path("4.2", 1, "stdout"), len(read), 7)[0]:
        read += chunk
    assert read == WHOLE[:length]
