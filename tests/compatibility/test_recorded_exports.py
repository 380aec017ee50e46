"""Today's code makes the same decisions as the code that recorded the exports in `recorded`, if there are any."""

import pytest
from compatibility import record_exports
from typer.testing import CliRunner

from refab_cli.main import app


def verify(export, *options):
    return CliRunner().invoke(app, ["events", "replay", str(export), "--verify", *options], catch_exceptions=False)


if record_exports.FOLDER.exists():

    @pytest.mark.parametrize("export", sorted(record_exports.FOLDER.glob("*.jsonl.gz")), ids=lambda path: path.name)
    def test_a_recorded_export_verifies(export):
        result = verify(export)
        assert result.exit_code == 0, result.output


def test_a_fresh_recording_verifies_and_other_decisions_do_not(tmp_path):
    export = record_exports.record("evictions", tmp_path)
    assert verify(export).exit_code == 0
    assert verify(export, "--policy", "fifo").exit_code == 1
