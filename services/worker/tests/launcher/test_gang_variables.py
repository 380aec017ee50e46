"""The port that a gang's members are given for PyTorch."""

import socket

import pytest

from refab.environment import make_environment
from refab_worker.launcher.gang_variables import torch_variables
from refab_worker.launcher.program import CannotStart


def port_of(rank, attempt, environment):
    variables = {b"REFAB_JOB_ID": b"7.%d" % rank, b"REFAB_ATTEMPT": b"%d" % attempt, b"REFAB_GANG_RANK": b"%d" % rank}
    variables |= {b"REFAB_GANG_SIZE": b"2", b"REFAB_GANG_PEERS": b"127.0.0.1,127.0.0.1"}
    return int(torch_variables(variables, environment)[b"MASTER_PORT"])


def test_an_attempt_whose_port_is_in_use_is_lost_and_the_next_has_another(tmp_path):
    port = port_of(1, 1, environment := f"/files/{tmp_path.parent.name}")
    with socket.create_server(("127.0.0.1", port)), pytest.raises(CannotStart) as refusal:
        port_of(0, 1, environment)
    assert refusal.value.args == ("lost", None, f"its MASTER_PORT, {port}, was in use")
    assert port_of(0, 1, environment) == port != port_of(1, 2, environment)


def test_a_job_that_a_member_submits_does_not_inherit_them(monkeypatch):
    monkeypatch.setenv("MASTER_PORT", "1234")
    assert make_environment(None, "all")["MASTER_PORT"] == "1234"
    monkeypatch.setenv("REFAB_GANG_RANK", "0")
    assert "MASTER_PORT" not in make_environment(None, "all")
