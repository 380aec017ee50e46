"""Advance reservations in exports."""

import re

import pytest

from refab_replay.redaction import redact
from refab_replay.testing import replayed
from support.fixtures import fpga
from support.in_memory.recording import RecordedCluster, write_export


@pytest.mark.parametrize("redacted", [False, True])
def test_the_life_of_reservations_replays_and_a_redacted_export_names_no_user(tmp_path, redacted):
    cluster = RecordedCluster()
    cluster.add_image("zip", {"gzip": 1})
    cluster.add_node("n1", devices=[fpga(f"fpga{number}", load_time=1) for number in range(3)])
    cluster.submit(device_type="emu", array="1-3")
    cluster.add_reservation("class", 100.1234567, 100, device_type="emu", count=2, image="zip", users=["ann", "bob"])
    cluster.add_reservation("unused", 300, 100, nodes=["n1"], release_after=10)
    own = cluster.submit(functions={"gzip": 1}, reservation="class", owner="ann")
    cluster.advance(120)
    cluster.take_snapshots()
    cluster.change_regions("drain", "n1/fpga1")
    cluster.restart("scheduler")
    cluster.advance(400)
    assert [one.state for one in cluster.reservations().values()] == ["ended", "released"]

    export = write_export(tmp_path / "export", redact(cluster.stream) if redacted else cluster.stream)

    assert bool(re.search(r"\b(ann|bob)\b", export.read_text())) != redacted
    job = replayed(export).job(own)
    assert (job.reason.code, job.attempts[0].started_at) == ("reservation-ended", pytest.approx(100.1234567))
