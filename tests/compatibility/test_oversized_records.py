"""The first release kept every attempt in a job's record. A home with such records opens, lists and goes on."""

import json
import sqlite3
import urllib.request
from contextlib import closing

import pytest
from compatibility import stored

from refab import Client
from support.cluster import LocalCluster

COUNT = 10_000
FIXTURE = stored.FOLDER / "format-1"
EXPECTED = json.loads((FIXTURE / "expected.json").read_text())
FAILED = "3"
HELD = next(id for id, job in EXPECTED["told"]["jobs"].items() if job["state"] == "held")


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    """A failed job and a held one have each had 10,000 attempts, whose number is also their `ended_at`."""
    home = stored.unpack(FIXTURE / "home", tmp_path_factory.mktemp("oversized") / "home")
    with closing(sqlite3.connect(home / "data/scheduler/state.sqlite")) as database, database:
        (body,) = database.execute("SELECT body FROM jobs WHERE submission = ?", [FAILED]).fetchone()
        record = json.loads(body)
        first = record["attempts"][0]
        record["attempts"] += [first | {"stdout_bytes": 0}] * (COUNT - len(record["attempts"]))
        record["attempts"] = [one | {"ended_at": number} for number, one in enumerate(record["attempts"], 1)]
        database.execute("UPDATE jobs SET body = ? WHERE submission = ?", [json.dumps(record), FAILED])
        silent = [one | {"stdout_bytes": 0} for one in record["attempts"]]
        held = record | {"id": HELD, "submission": int(HELD), "attempts": silent, "failures": 0, "reason": None}
        database.execute("INSERT INTO records VALUES ('tried', ?, ?)", [HELD, json.dumps(held)])
    with LocalCluster(home, env=stored.FOR_GOOD) as cluster:
        yield cluster


def get(local, path):
    headers = {"Authorization": f"Bearer {local.client.token}"}
    with urllib.request.urlopen(urllib.request.Request(f"{local.client.url}/api/v1{path}", headers=headers)) as reply:
        return json.load(reply)


def numbers(attempts):
    return [(one.number, one.ended_at) for one in attempts[:COUNT]]


WHOLE = [(number, number) for number in range(1, COUNT + 1)]


def test_every_user_can_list_and_the_client_has_all_attempts(local):
    jobs = {job.id: job for job in local.client.jobs()}
    assert jobs.keys() >= EXPECTED["told"]["jobs"].keys()
    assert numbers(jobs[FAILED].attempts) == numbers(jobs[HELD].attempts) == WHOLE
    assert numbers(local.client.search(jobs[FAILED].name).jobs[0].attempts) == WHOLE
    assert jobs[FAILED].name in local.refab("jobs").stdout

    with Client(local.client.url, EXPECTED["nekot"][::-1]) as member:
        latest = member.job(FAILED, all_attempts=False)
    assert (latest.earlier_attempts, numbers(latest.attempts)) == (COUNT - 10, WHOLE[-10:])


def test_http_gives_the_latest_attempts_and_pages_of_all(local):
    for query, count in (("", 5000), ("?max_attempts=3", 3), ("?max_attempts=25", 25)):
        job = get(local, f"/jobs/{FAILED}{query}")
        assert job["earlier_attempts"] == COUNT - count
        assert [one["number"] for one in job["attempts"]] == list(range(COUNT - count + 1, COUNT + 1))

    page = get(local, f"/jobs/{FAILED}/attempts?after={COUNT - 15}&limit=10")
    assert ([one["number"] for one in page["attempts"]], page["next"]) == (list(range(9986, 9996)), 9995)
    assert get(local, f"/jobs/{FAILED}/attempts?after={COUNT}") == {"attempts": [], "next": None}

    first = get(local, "/jobs")
    rest = get(local, f"/jobs?after={first['next']}&max_attempts=1")
    listed = [job["id"] for job in first["jobs"] + rest["jobs"]]
    assert listed == [job.id for job in local.client.jobs(all_attempts=False)]


def test_the_output_of_an_early_attempt_is_still_there(local):
    both = local.client.logs(FAILED)
    assert len(both) == 12
    assert local.client.logs(FAILED, attempt=2) == both[6:]
    assert local.client.usage_series(FAILED, attempt=2).attempt == 2


def test_a_new_job_with_more_attempts_than_its_record_keeps_is_whole_everywhere(local):
    client = local.client
    job = client.run("echo try $REFAB_ATTEMPT; false", retries=14, folder="/", timeout=60)
    lines = [f"try {number}\n".encode() for number in range(1, 16)]

    assert [one.number for one in job.attempts] == list(range(1, 16))
    assert list(client.attempts(job.id, after=2)) == list(job.attempts[2:])
    assert client.logs(job.id) == b"".join(client.stream_logs(job.id, follow=True)) == b"".join(lines)
    assert client.logs(job.id, tail=13) == b"".join(lines[2:])


def test_its_owner_can_cancel_the_job_and_rescue_it(local):
    client = local.client
    assert client.cancel(HELD).jobs == 1
    assert client.job(HELD, all_attempts=False).state == "cancelled"

    client.rescue(HELD)

    assert client.wait(HELD, timeout=60).jobs["succeeded"] == 1
    job = client.job(HELD)
    assert (numbers(job.attempts), job.attempts[-1].number) == (WHOLE, COUNT + 1)
    assert client.logs(HELD) == b"released\n"
    assert not any(client.set_aside().events.values())
