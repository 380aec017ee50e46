"""Advance reservations on a real cluster: the guide's commands, and what each role may do."""

import json
from pathlib import Path

import pytest

from refab import Client
from refab_common.errors import Forbidden, Refused
from refab_gateway.events.event_text import describe_event
from support.cluster import LocalCluster
from support.command_line.tutorial import follow_tutorial

GUIDE = Path(__file__).parents[3] / "docs/guides/reservations.md"


@pytest.mark.heavy
def test_a_class_books_four_cards_while_batch_jobs_use_them_before_and_after(tmp_path, monkeypatch):
    monkeypatch.setenv("REFAB_RESERVATION_GRACE", "2s")
    short_times = {"--start 14:00": "--start +30s", "3h ": "15s ", "--time 10m": "--time 5s"}
    follow_tutorial("A class books four cards", tmp_path, GUIDE, short_times)


def test_roles_and_limits_decide_who_books_uses_and_removes_a_reservation(tmp_path):
    with LocalCluster(tmp_path, "nodes: [{name: n1, cpus: 2, memory: 1G}]") as local:
        operator = local.client
        clients = {}
        for name, role in (("ann", "user"), ("bob", "user"), ("vic", "viewer")):
            operator.add_user(name, role=role, unix_user=operator.whoami().user.unix_user)
            clients[name] = Client(operator.url, operator.create_token(name).token)
        ann, bob, vic = clients.values()
        wanted = {"start": "now", "duration": "1h", "nodes": "n1"}

        with pytest.raises(Forbidden, match="only operators"):
            ann.add_reservation("mine", **wanted)
        limits = ("--max-reservation-duration", "1h", "--max-reservation-ahead", "1d")
        assert "of up to 1h, up to 1d ahead" in local.refab("namespaces", "set", "default", *limits).stdout
        operator.set_namespace("course", max_reservation_duration="9h")
        with pytest.raises(Forbidden, match="not to course"):
            ann.add_reservation("mine", **wanted, namespace="course")
        with pytest.raises(Refused, match="up to 1d ahead"):
            ann.add_reservation("mine", **wanted | {"start": "+2d"})
        with pytest.raises(Forbidden, match="vic is a viewer"):
            vic.add_reservation("mine", **wanted)
        assert ann.add_reservation("mine", **wanted).state == "active"

        local.kill("scheduler")
        assert [one.owner for one in vic.reservations()] == ["ann"]
        with pytest.raises(Refused, match="for other users"):
            bob.submit(["true"], reservation="mine")
        with pytest.raises(Forbidden, match="belongs to ann"):
            bob.remove_reservation("mine")
        job = ann.submit(["true"], reservation="mine", hold=True).id
        assert ann.remove_reservation("mine").state == "removed"

        assert (local.json("reservations"), operator.job(job).reason.code) == ([], "reservation-ended")
        refusal = local.refab("rescue", job, check=False)
        assert (refusal.returncode, "mine was removed" in refusal.stderr) == (1, True)
        assert local.refab("rescue", job, "--reset", "reservation").returncode == 0

        exported = map(json.loads, local.refab("events", "export", "--node", "n1").stdout.splitlines())
        assert [describe_event(event) for event in exported if event["type"].startswith("reservation-")] == [
            "reservation mine is booked",
            "reservation mine: it has started",
            "reservation mine is over",
        ]
