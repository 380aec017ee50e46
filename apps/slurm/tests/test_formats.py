"""Slurm's forms of ids, times, sizes and lists of hosts."""

import time
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from refab_common.errors import BadInput
from refab_common.slurm.lists import expand_hosts
from refab_jobfiles.sbatch.moments import parse_past_moment
from refab_slurm.formats.values import (
    compress_hosts,
    format_cpu_time,
    format_memory,
    format_short_duration,
)
from refab_slurm.jobs.selection import parse_job_ids


def test_ids_are_read_in_all_of_slurms_forms():
    ids = parse_job_ids(["41,42_7 43_[1-2,5%2]", "44.batch,45_*,41"])

    assert [id.job for id in ids] == ["41", "42_7", "43_1", "43_2", "43_5", "44", "45"]
    assert ids[5].step == "batch"


@pytest.mark.parametrize("text", ["x", "4_", "4_[2-1]", "4_[1-9", "-1", "4_[0-2000000000]"])
def test_a_bad_id_is_refused(text):
    with pytest.raises(BadInput):
        parse_job_ids([text])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2027-01-05", "2027-01-05T00:00"),
        ("2027-01-05T14:30", "2027-01-05T14:30"),
        ("2027-01-05T14:30:09", "2027-01-05T14:30:09"),
        ("01/05/27-14:30", "2027-01-05T14:30"),
        ("010527", "2027-01-05T00:00"),
        ("0105", "%Y-01-05T00:00"),
        ("1105", "%Y-11-05T00:00"),
        ("11/05", "%Y-11-05T00:00"),
        ("2:30PM", "%Y-%m-%dT14:30"),
        ("noon", "%Y-%m-%dT12:00"),
        ("today", "%Y-%m-%dT00:00"),
    ],
)
def test_times_are_read_in_all_of_slurms_forms(text, expected):
    assert parse_past_moment(text) == datetime.fromisoformat(time.strftime(expected)).timestamp()


def test_a_time_can_be_relative():
    assert parse_past_moment("now-2days") == pytest.approx(time.time() - 172_800, abs=60)


@pytest.mark.parametrize("text", ["", "soon", "now-2moons", "25:00", "2027-13-01"])
def test_a_bad_time_is_refused(text):
    with pytest.raises(BadInput, match="Invalid time"):
        parse_past_moment(text)


def test_durations_and_sizes_are_written_as_slurm_writes_them():
    assert list(map(format_short_duration, (0, 605, 3600, 36000, 90000))) == [
        "0:00",
        "10:05",
        "1:00:00",
        "10:00:00",
        "1-01:00:00",
    ]
    assert list(map(format_cpu_time, (0, 61.25, 3600))) == ["00:00:00", "01:01.250", "01:00:00"]
    assert [format_memory(mib * 2**20) for mib in (100, 2048, 2148)] == ["100M", "2G", "2148M"]


@given(
    st.lists(st.sampled_from(["n", "n0", "n1", "n2", "n02", "n09", "n9", "n10", "n010", "r1n2", "r1n3"]), max_size=12)
)
def test_a_compressed_list_of_hosts_expands_to_the_same_names(names):
    assert list(expand_hosts(compress_hosts(names))) == names
