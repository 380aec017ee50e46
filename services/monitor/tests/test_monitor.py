from hypothesis import given, settings
from hypothesis import strategies as st

from refab_common.contracts.events import JobUsageSampled
from refab_common.contracts.output import Piece
from refab_common.core import Input, Tick
from refab_monitor.domain.core import MonitorCore, MonitorSettings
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


def sample(memory, **more):
    fields = {"job": "1", "attempt": 1, "node": "n1", "at": 0, "memory_bytes": memory, "peak_memory_bytes": memory}
    return [Input(JobUsageSampled(**fields | more))]


def test_a_peak_never_falls_and_is_archived_at_the_end():
    core = MonitorCore(MonitorSettings())
    core.restore({})
    core.step(0, sample(50) + sample(20) + sample(90, attempt=2))
    assert (core.peak("1", 1), core.peak("1", 2)) == (50, 90)

    assert core.step(1, sample(0, final=True)).rows == {"peaks": [{"job": "1", "attempt": 1, "memory_bytes": 50}]}
    assert core.step(core.next_deadline(), [Input(Tick())]).rows["peaks"][0]["memory_bytes"] == 90
    assert (core.snapshot(), core.next_deadline()) == ({}, None)
