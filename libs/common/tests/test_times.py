"""The ways in which people write a time."""

import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

import pytest

from refab_common.errors import BadInput
from refab_common.units import format_time, parse_time


@pytest.fixture(autouse=True)
def central_european_time() -> Iterator[None]:
    """In 2027 its clocks skip from 2:00 to 3:00 on 28 March, and go back from 3:00 to 2:00 on 31 October."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("now", "written", "expected"),
    [
        ("2027-01-05T10:00:00Z", "now", "2027-01-05T10:00:00Z"),
        ("2027-01-05T10:00:00Z", "+90s", "2027-01-05T10:01:30Z"),
        ("2027-01-05T10:00:00Z", "+1-00:00:00", "2027-01-06T10:00:00Z"),
        ("2027-01-05T10:00:00Z", timedelta(hours=2), "2027-01-05T12:00:00Z"),
        ("2027-01-05T10:00:00Z", "14:00", "2027-01-05T13:00:00Z"),
        ("2027-01-05T10:00:00Z", "9:30:15", "2027-01-06T08:30:15Z"),
        ("2027-01-05T10:00:00Z", "2027-07-01 14:00", "2027-07-01T12:00:00Z"),
        ("2027-01-05T10:00:00Z", "2027-02-01", "2027-01-31T23:00:00Z"),
        ("2027-01-05T10:00:00Z", "2027-07-01t14:00:00z", "2027-07-01T14:00:00Z"),
        ("2027-01-05T10:00:00Z", "2027-07-01T14:00:00-05:00", "2027-07-01T19:00:00Z"),
        ("2027-01-05T10:00:00Z", datetime(2027, 7, 1, 14, tzinfo=UTC), "2027-07-01T14:00:00Z"),
        ("2027-03-27T14:00:00Z", "14:00", "2027-03-28T12:00:00Z"),
        ("2027-03-27T14:00:00Z", "2:30", "2027-03-29T00:30:00Z"),
        ("2027-10-30T14:00:00Z", "2:30", "2027-10-31T00:30:00Z"),
        ("2027-10-31T00:45:00Z", "2:30", "2027-10-31T01:30:00Z"),
    ],
)
def test_a_time_is_read_in_the_local_zone(now: str, written: str | datetime | timedelta, expected: str) -> None:
    assert format_time(parse_time(written, parse_time(now))) == expected


@pytest.mark.parametrize("written", ["", "90s", "1400", "20270105", "24:00", "14:60", "+", "+soon", "2027-02-30", True])
def test_other_text_is_refused_with_examples(written: str) -> None:
    with pytest.raises(BadInput, match="is not a time; write it like 14:00"):
        parse_time(written)


@pytest.mark.parametrize("written", ["+99999999d", "1900-01-01T00:00:00Z", float("nan")])
def test_a_time_that_could_not_be_stored_is_refused(written: str | float) -> None:
    with pytest.raises(BadInput, match="too far from now"):
        parse_time(written)


def test_a_time_that_daylight_saving_skips_is_refused() -> None:
    with pytest.raises(BadInput, match="does not exist in your time zone"):
        parse_time("2027-03-28 02:30")
