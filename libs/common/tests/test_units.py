from contextlib import suppress
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from refab_common.contracts.base import rfc3339
from refab_common.errors import BadInput
from refab_common.units import GIB, KIB, MIB, TIB, format_duration, format_size, parse_duration, parse_size, plural


@pytest.mark.parametrize(
    ("size", "spellings"),
    [
        (2 * GIB, ["2G", "2GB", "2GiB", "2gi", " 2 g ", "2048", 2048]),
        (3 * GIB // 2, ["1.5 g", "1536M"]),
        (512 * KIB, ["512k", ".5", 0.5]),
        (TIB, ["1T"]),
        (100, ["100B"]),
    ],
)
def test_sizes_are_powers_of_1024_and_a_bare_number_is_mebibytes(size: int, spellings: list[str | float]) -> None:
    assert {parse_size(spelling) for spelling in spellings} == {size}


@pytest.mark.parametrize("text", ["", "G", "-1G", "1,5G", "2X", "1e3", "nan", "2 G B"])
def test_what_is_not_a_size(text: str) -> None:
    with pytest.raises(BadInput, match="is not a size"):
        parse_size(text)


@pytest.mark.parametrize(
    ("seconds", "spellings"),
    [
        (0.2, ["200ms", "0.2s", 0.2]),
        (1e-5, ["0.01ms", 1e-5]),
        (8.64e21, ["100000000000000000d", 8.64e21]),
        (90, ["90s", "90", "1m30s", "1.5M"]),
        (5400, ["1h30m", "1h 30m", "01:30:00", "1:30:00"]),
        (172_800, ["2-00:00:00", "2d", "48:00:00"]),
    ],
)
def test_durations(seconds: float, spellings: list[str | float]) -> None:
    assert {parse_duration(spelling) for spelling in spellings} == {seconds}


@pytest.mark.parametrize("text", ["", "soon", "-5s", "1:30", "00:61:00", "1h30", "inf"])
def test_what_is_not_a_duration(text: str) -> None:
    with pytest.raises(BadInput, match="is not a duration"):
        parse_duration(text)


def test_formatting() -> None:
    sizes = [0, 1023, 1536, 300 * MIB, 5 * GIB // 4]
    assert [format_size(size) for size in sizes] == ["0 B", "1023 B", "1.5 KiB", "300 MiB", "1.25 GiB"]
    assert [format_duration(seconds) for seconds in (0.2, 1.54, 90, 86_401)] == ["200ms", "1.5s", "1m30s", "1d1s"]
    assert [plural(count, "CPU") for count in (1, 0.5, 1_000_000)] == ["1 CPU", "0.5 CPUs", "1000000 CPUs"]


@given(st.integers(0, 2**55))
def test_a_formatted_size_reads_back_closely(size: int) -> None:
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.05)


@given(st.integers(0, 10**9))
def test_whole_seconds_read_back_exactly(seconds: int) -> None:
    assert parse_duration(format_duration(seconds)) == seconds


@given(st.text("0123456789.:- dhmskgib"))
def test_any_text_is_an_amount_or_bad_input(text: str) -> None:
    for parse in (parse_size, parse_duration):
        with suppress(BadInput):
            assert parse(text) >= 0


@given(st.floats(-1e9, 1e11) | st.sampled_from([0.9999996, 1.0000005, -0.5]))
def test_times_are_written_as_datetime_writes_them(seconds):
    assert rfc3339(seconds) == datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
