"""An empty job id, which an unset variable in a script gives, must not stand for all jobs."""

from unittest.mock import Mock

import pytest

from refab import BadInput, Client
from refab_cli.commands.events import export, tail
from refab_cli.commands.jobs.control import cancel
from refab_cli.commands.jobs.showing import jobs
from refab_cli.commands.jobs.usage import usage


@pytest.mark.parametrize(
    ("command", "arguments"),
    [
        (jobs, {"id": ""}),
        (usage, {"id": ""}),
        (tail, {"job": ""}),
        (export, {"job": ""}),
        (cancel, {"ids": [""], "user": "ann"}),
    ],
)
def test_an_empty_id_is_refused_before_anything_is_sent_or_printed(monkeypatch, capsys, command, arguments):
    send = Mock(side_effect=AssertionError("a request was sent"))
    monkeypatch.setattr(Client, "_new_transport", lambda *_: Mock(call=send, lines=send))
    monkeypatch.setenv("REFAB_URL", "http://gateway.invalid")
    monkeypatch.setenv("REFAB_TOKEN", "token")
    with pytest.raises(BadInput, match="is not a job id"):
        command(**arguments)
    assert capsys.readouterr().out == ""
