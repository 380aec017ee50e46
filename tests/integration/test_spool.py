"""A launcher's pipe, the worker's spool and the monitor's files, joined without a bus."""

import os

import pytest

from refab_common.contracts.output import Gap
from refab_common.units import KIB, MIB
from refab_monitor.output import NO_ROOM, OutputFiles
from refab_worker.launcher.output import Output
from refab_worker.spool import Spool, SpoolSettings

BLOCKS = [b"%04d" % number * 1024 for number in range(100)]
"""Of 4 KiB each, as are the segments of a spool of 64 KiB."""


class Route:
    def __init__(self, folder, patience):
        self.spool = Spool(folder / "spool", "n1", SpoolSettings(spool_size="64K", spool_patience=patience))
        self.files = OutputFiles(folder / "output", MIB)
        self.output = Output(f"{self.spool.folder}/1-1.stdout")

    def print(self, block):
        """False if the job is held up."""
        before = self.output.length
        os.write(self.output.job_end, block)
        self.output.copy()
        return self.output.length > before

    def ship(self):
        while pieces := self.spool.gather()[0]:
            self.spool.confirm([piece for piece, _ in pieces], self.files.store(pieces))

    def finish(self):
        os.close(self.output.job_end)
        self.output.finish(at_end=False)
        self.ship()
        assert self.spool.is_empty()
        offset, parts = 0, []
        while part := self.files.read(self.files.path("1", 1, "stdout"), offset, MIB)[0]:
            offset = part.end if isinstance(part, Gap) else offset + len(part)
            parts.append(part)
        assert offset == self.output.length
        return parts

    @property
    def held(self):
        return sum(path.stat().st_size for path in self.spool.folder.iterdir())


def test_a_full_spool_holds_the_job_up_and_loses_nothing(tmp_path):
    route, waits = Route(tmp_path, "1h"), 0
    for block in BLOCKS:
        if not route.print(block):
            assert 64 * KIB <= route.held <= 72 * KIB
            waits, before = waits + 1, route.output.length
            route.ship()
            while route.output.length == before:
                route.output.copy()
    assert waits >= 5
    assert route.finish() == [b"".join(BLOCKS)]


def test_a_spool_that_does_not_drain_stays_bounded_and_counts_what_it_drops(tmp_path):
    route = Route(tmp_path, 0)
    assert all(map(route.print, BLOCKS))
    assert 64 * KIB <= (held := route.held) <= 72 * KIB
    assert route.finish() == [b"".join(BLOCKS)[:held], Gap(start=held, end=400 * KIB, cause=NO_ROOM)]


@pytest.mark.parametrize("patience", [0, "1h"])
def test_a_full_disk_delays_bytes_or_counts_them(tmp_path, patience):
    route = Route(tmp_path, patience)
    (full := route.spool.folder / "1-1.stdout.4096").symlink_to("/dev/full")
    route.print(BLOCKS[0])
    route.print(BLOCKS[1])
    assert route.print(BLOCKS[2]) == (not patience)
    full.unlink()
    if patience:
        route.output._spooled._begin(4096)  # The file is now on a disk with room.
        assert route.finish() == [b"".join(BLOCKS[:3])]
    else:
        first, gap, *rest = route.finish()
        assert (first, gap.start, gap.cause) == (BLOCKS[0], 4 * KIB, NO_ROOM)
        assert b"".join(rest) == b"".join(BLOCKS[:3])[gap.end :]


def test_a_restarted_worker_sends_nothing_twice_and_sees_no_gap(tmp_path):
    route = Route(tmp_path, "1h")
    for block in BLOCKS[:9]:
        route.print(block)
        route.ship()
        route.spool = Spool(route.spool.folder, "n1", SpoolSettings())
    assert route.held == 4 * KIB
    assert route.finish() == [b"".join(BLOCKS[:9])]
