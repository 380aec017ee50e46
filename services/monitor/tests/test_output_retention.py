"""The rotation, compression and expiry of job output."""

import gzip
import os
import random
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from refab_common.contracts.output import Gap, Piece
from refab_common.errors import BadInput
from refab_common.system.retention import DAY, Retention
from refab_common.units import KIB
from refab_monitor.output import OutputFiles
from refab_monitor.output_cleanup import OutputCleaner

NOISE = random.Random(0).randbytes(400 * KIB)
"""It does not compress, so it takes the disk that its length says."""


@pytest.fixture(autouse=True)
def _time_to_compress(monkeypatch):
    """On a busy disk, a sweep would leave some segments to the next."""
    monkeypatch.setattr("refab_monitor.output_cleanup.COMPRESSING_SECONDS", float("inf"))


class Kept:
    def __init__(self, folder, **rules):
        self.rules = Retention(**{"segment_size": 16 * KIB} | rules)
        self.files = OutputFiles(folder, self.rules.rotate_at)
        self.cleaner = OutputCleaner(self.files, self.rules)

    def write(self, job, data, offset=0, attempt=1, after_gap=False):
        piece = Piece(job=job, attempt=attempt, stream="stdout", offset=offset, size=len(data), after_gap=after_gap)
        return self.files.store([(piece, data)])[0]

    def live(self, job, attempt=1):
        return self.files.path(job, attempt, "stdout")

    def backdate(self, job, seconds, attempt=1):
        """Its files get times that are a second apart, the first `seconds` ago."""
        rotated = self.live(job, attempt).parent.glob(f"{job}-{attempt}.stdout.rotated/*")
        paths = [*sorted(rotated, key=lambda path: int(path.name.partition("-")[0])), self.live(job, attempt)]
        for order, path in enumerate(paths):
            os.utime(path, (0, time.time() - seconds + order))

    def read(self, job, attempt=1):
        """The bytes that are there, and the gaps."""
        offset, data, gaps = 0, b"", []
        while found := self.files.read(self.live(job, attempt), offset, 10_000)[0]:
            if isinstance(found, Gap):
                offset, gaps = found.end, [*gaps, found]
            else:
                offset, data = offset + len(found), data + found
        return data, gaps

    def on_disk(self):
        return sum(path.stat().st_size for path in self.files.folder.rglob("*") if path.is_file())


def test_output_is_rotated_by_size_and_compressed_and_the_live_file_keeps_its_name(tmp_path):
    kept, text = Kept(tmp_path), b"a line\n" * 10_000
    kept.write("1", text)
    kept.cleaner.clean_rotated(time.time())

    segments = sorted(tmp_path.glob("1/1-1.stdout.rotated/*"))
    assert [path.name for path in segments] == [f"{n * 16384}-{n * 16384 + 16384}.gz" for n in range(4)]
    decompressed = b"".join(gzip.decompress(path.read_bytes()) for path in segments)
    assert decompressed + (tmp_path / "1/1-1.stdout").read_bytes() == text
    assert kept.on_disk() < len(text) / 10
    assert kept.read("1") == (text, [])


def test_finished_files_are_not_all_remembered_and_still_rotate_by_age(tmp_path, monkeypatch):
    monkeypatch.setattr("refab_monitor.output_cleanup.REMEMBERED_FILES", 2)
    kept, jobs = Kept(tmp_path), [str(number) for number in range(1, 7)]
    for job in jobs:
        kept.write(job, NOISE[:5000])
        kept.backdate(job, DAY - 1000)

    kept.cleaner.clean_all(time.time())
    assert len(kept.cleaner._first_seen) == 2

    kept.cleaner.clean_all(time.time() + 2000)
    assert [kept.live(job).stat().st_size for job in jobs] == [0] * 6


def test_a_trickle_is_rotated_by_the_age_of_its_first_bytes(tmp_path):
    kept = Kept(tmp_path)
    kept.write("1", NOISE[:5000])
    kept.backdate("1", DAY - 100)
    kept.cleaner.clean_all(time.time())
    kept.write("1", NOISE[5000:6000], 5000)
    assert kept.live("1").stat().st_size == 6000

    kept.cleaner.clean_all(time.time() + 101)
    assert kept.live("1").read_bytes() == b""
    kept.write("1", NOISE[6000:6010], 6000)
    assert kept.live("1").read_bytes() == NOISE[6000:6010]
    assert kept.read("1") == (NOISE[:6010], [])


def test_a_job_over_its_limit_loses_its_oldest_output_and_no_other_job_does(tmp_path, caplog):
    kept = Kept(tmp_path, job_size=100 * KIB)
    for job, attempt, size, age in (("1.1", 1, 80, 900), ("1.2", 1, 32, 600), ("1.2", 2, 160, 300)):
        kept.write(job, NOISE[: size * KIB], attempt=attempt)
        kept.backdate(job, age, attempt)
    caplog.set_level("INFO")
    kept.cleaner.clean_rotated(time.time())

    cause = "expired, being over the limit of 100 KiB for one job"
    assert kept.read("1.1") == (NOISE[: 80 * KIB], [])
    assert kept.read("1.2") == (b"", [Gap(start=0, end=32 * KIB, cause=cause)])
    assert kept.read("1.2", 2) == (NOISE[80 * KIB : 160 * KIB], [Gap(start=0, end=80 * KIB, cause=cause)])
    assert [record.dropped_bytes for record in caplog.records] == [112 * KIB]


def test_old_output_expires_and_a_job_that_still_runs_writes_on(tmp_path):
    kept = Kept(tmp_path)
    kept.write("1", b"old")
    kept.write("2", b"new")
    kept.backdate("1", 31 * DAY)
    kept.cleaner.clean_all(time.time())
    assert (kept.on_disk(), kept.cleaner.clean_all(time.time())) == (3, [1])

    assert kept.write("1", b"old, and more") == 13
    assert kept.read("1") == (b", and more", [Gap(start=0, end=3, cause="expired, being older than 30d")])
    assert kept.read("2") == (b"new", [])


def test_the_oldest_output_of_all_goes_when_the_disk_limit_is_passed(tmp_path):
    kept = Kept(tmp_path, total_size=300 * KIB)
    for job in "123":
        assert not kept.cleaner.is_over_limit
        kept.write(job, NOISE[: 128 * KIB])
        kept.backdate(job, 1000 - 100 * int(job))
    assert kept.cleaner.is_over_limit
    kept.cleaner.clean_all(time.time())

    assert not kept.cleaner.is_over_limit
    assert 200 * KIB < kept.on_disk() <= 300 * KIB
    assert kept.read("1")[1][0].cause == "expired, being over the limit of 300 KiB for all logs"
    assert kept.read("3") == (NOISE[: 128 * KIB], [])


def test_discarded_output_stays_gone_when_its_bytes_arrive_late(tmp_path):
    kept = Kept(tmp_path)
    kept.write("1", b"first")
    kept.files.discard(kept.live("1"), 11, "deleted")
    assert kept.write("1", b" later", 5) == 11
    assert (kept.read("1"), kept.on_disk()) == ((b"", [Gap(start=0, end=11, cause="deleted")]), 0)


def test_a_segment_that_was_removed_or_damaged_by_hand_costs_only_itself(tmp_path):
    kept = Kept(tmp_path)
    kept.write("1", NOISE[: 50 * KIB])
    kept.cleaner.clean_all(time.time())
    (tmp_path / "1/1-1.stdout.rotated/0-16384.gz").unlink()
    os.truncate(tmp_path / "1/1-1.stdout.rotated/16384-32768.gz", 100)

    data, gaps = kept.read("1")
    assert (data, [gap.end for gap in gaps]) == (NOISE[32 * KIB : 50 * KIB], [16 * KIB, 32 * KIB])


@settings(deadline=None, max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 20)), max_size=8), st.integers(5, 30))
def test_every_byte_is_either_there_or_counted(tmp_path_factory, runs, segment_size):
    kept, offset, sent = Kept(tmp_path_factory.mktemp("output"), segment_size=segment_size), 0, b""
    for skipped, size in runs:
        offset += skipped
        sent += (data := NOISE[offset : offset + size])
        for _ in range(2):
            assert kept.write("1", data, offset, after_gap=True) == offset + size
        offset += size

    data, gaps = kept.read("1")
    assert (data, sum(gap.end - gap.start for gap in gaps)) == (sent, offset - len(sent))


@pytest.mark.parametrize("value", ["soon", "0", "-1"])
def test_a_bad_rule_is_named(monkeypatch, value):
    monkeypatch.setenv("REFAB_LOG_RETENTION", value)
    with pytest.raises(BadInput, match="REFAB_LOG_RETENTION"):
        Retention.from_environment()
