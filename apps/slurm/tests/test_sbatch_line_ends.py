"""`sbatch` refuses a script whose line ends would hide its directives or its commands."""

import pytest

from refab_common.errors import BadInput
from refab_slurm.commands import sbatch


@pytest.mark.parametrize(
    "script", [b"#!/bin/sh\r\ntrue\r\n", b"#!/bin/sh\r#SBATCH -n 2\rtrue\r", b"#!/bin/sh\n#SBATCH -n 2\rtrue\r"]
)
def test_line_ends_with_carriage_returns_are_refused(tmp_path, script):
    (tmp_path / "script").write_bytes(script)
    with pytest.raises(BadInput, match="instead of expected UNIX line breaks"):
        sbatch.run([str(tmp_path / "script")])
