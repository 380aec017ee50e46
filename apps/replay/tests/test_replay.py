"""Recorded runs of the in-memory cluster, replayed."""

import asyncio
import copy
import gzip
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from refab_cli.main import app
from refab_common.contracts import catalogue
from refab_common.contracts.base import Event, Message, WorkerEvent
from refab_common.contracts.files import Results
from refab_common.contracts.jobs import JobSpec
from refab_common.contracts.policy import Policy
from refab_common.contracts.requests.scheduler import ListJobs
from refab_common.core import Input
from refab_common.errors import BadInput
from refab_common.runtime.recording import Recorder
from refab_common.runtime.steps import CommitBuilder
from refab_common.storage.store import Commit
from refab_inventory.domain.core import InventoryCore, WorkerSilent
from refab_replay.cores import CORES, make_core
from refab_replay.engine import Replay
from refab_replay.redaction import redact
from refab_replay.testing import replayed
from refab_scheduler.domain.settings import SchedulerSettings
from refab_scheduler.plugins.presets import BUILT_IN
from refab_simulator.machine import Behaviour
from refab_worker.domain.notices import Exit
from support.fixtures import fpga
from support.in_memory.fault_simulation import FaultSimulation
from support.in_memory.memory_site import MemorySite
from support.in_memory.recording import RecordedCluster, write_export


def run_simulation(seed):
    """Returns the cluster, and where in its stream the second snapshots begin."""
    simulation = FaultSimulation(seed, RecordedCluster)
    cluster = simulation.cluster
    simulation.take_random_actions()
    for job in cluster.views.page(ListJobs(state="pending")).jobs:
        cluster.why(job.id)  # A query must leave no trace in what is decided.
    simulation.take_random_actions()
    middle = len(cluster.stream)
    cluster.take_snapshots()
    simulation.take_random_actions()
    return cluster, middle


def ended(jobs):
    return [job for job in jobs if job.state in ("succeeded", "failed", "cancelled")]


@pytest.mark.heavy
@pytest.mark.parametrize("seed", range(1, 3 * int(os.environ.get("SIMULATION_SEEDS", 4)), 3))
def test_a_fault_simulation_verifies_from_its_start_and_from_a_snapshot(seed, tmp_path):
    cluster, middle = run_simulation(seed)

    whole = replayed(write_export(tmp_path / "whole", cluster.stream))
    late = replayed(write_export(tmp_path / "late", cluster.stream[middle // 2 :]))

    jobs = list(whole.jobs())
    assert [job.state for job in jobs] == [job.state for job in all_jobs(cluster)]
    assert ended(jobs) == ended(all_jobs(cluster))
    assert tuple(whole.devices()) == tuple(late.devices()) == cluster.devices()
    assert whole.state() == {name: decoded(part.core) for name, part in cluster.parts.items()}
    assert late.state().items() <= whole.state().items()


def all_jobs(cluster):
    jobs, after = [], None
    while after := (page := cluster.views.page(ListJobs(after=after))).next:
        jobs += page.jobs
    return [*jobs, *page.jobs]


def decoded(core):
    return {kind: {key: json.loads(body) for key, body in records.items()} for kind, records in core.snapshot().items()}


@pytest.mark.heavy
def test_a_replay_needs_the_steps_that_changed_nothing(tmp_path, monkeypatch):
    stepped = Recorder.stepped

    def only_loud(recorder, now, inputs, step):
        return stepped(recorder, now, inputs, step) if step.events or step.records or step.effects else []

    monkeypatch.setattr(Recorder, "stepped", only_loud)
    with pytest.raises(AssertionError, match="decides otherwise"):  # noqa: PT012
        for seed in range(19, 60):  # Few seeds show the difference, and 19 is one that does.
            replayed(write_export(tmp_path / "loud", run_simulation(seed)[0].stream))


def cluster_with_two_snapshots():
    """Returns the cluster, and where in its stream the second snapshots begin."""
    cluster = RecordedCluster()
    cluster.add_node("n1", cpus=2)
    for _ in range(3):
        cluster.submit(1)
        cluster.advance(5)
    middle = len(cluster.stream)
    cluster.take_snapshots()
    cluster.submit(1)
    cluster.advance(5)
    return cluster, middle


def is_record_of_scheduler(event):
    return event["type"] == "step-recorded" and event["source"].startswith("scheduler/")


def test_step_records_that_a_crash_delayed_still_verify(tmp_path):
    cluster, middle = cluster_with_two_snapshots()
    early, late = cluster.stream[:middle], cluster.stream[middle:]

    outcome = replayed(write_export(tmp_path / "delayed", sorted(early, key=is_record_of_scheduler) + late))

    assert list(outcome.jobs()) == all_jobs(cluster)


@pytest.mark.parametrize(("lost", "skipped"), [(-1, 0), (-3, 2)])
def test_a_service_whose_step_record_is_lost_is_skipped_until_its_next_snapshot(tmp_path, lost, skipped):
    cluster, middle = cluster_with_two_snapshots()
    cluster.stream.remove(list(filter(is_record_of_scheduler, cluster.stream[:middle]))[lost])

    replay = Replay(write_export(tmp_path / "lost", cluster.stream))
    for step in replay.steps():
        replay.run(step)

    assert (replay.difference, replay.skipped["scheduler"]) == (None, skipped)
    assert replay.replicas["scheduler"].core.snapshot() == cluster.parts["scheduler"].core.snapshot()


@pytest.fixture(scope="module")
def run():
    cluster = RecordedCluster()
    cluster.add_image("zip", {"gzip": 1})
    cluster.add_node("n1", cpus=2, devices=[fpga(load_time=2)])
    cluster.add_node("n2", cpus=4)
    cluster.add_node("n3", cpus=8)
    spec = JobSpec(command=("/home/ann/launch", "--password=hunter2"), folder="/home/ann", functions={"gzip": 1})
    for _ in range(3):
        cluster.submit_spec(spec, Behaviour(5), "ann")
    cluster.submit(1, cpus=2, owner="bob")
    cluster.submit(1, cpus=2, owner="bob")
    cluster.change("hold", "3")
    cluster.advance(3)
    cluster.take_snapshots()
    cluster.restart("scheduler")
    cluster.change("release", "3")
    cluster.advance(100)
    return cluster


@pytest.fixture
def export(run, tmp_path):
    return write_export(tmp_path / "events.jsonl", run.stream)


def refab(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False, env={"COLUMNS": "200"})


def line_of(run, kind, **data):
    found = (
        at for at, event in enumerate(run.stream, 1) if event["type"] == kind and data.items() <= event["data"].items()
    )
    return next(found)


def test_it_stops_at_a_line_or_a_time(run, export):
    loaded = line_of(run, "job-finished", job="1")

    assert replayed(export, until=loaded - 1).job("1").state == "running"
    assert replayed(export, until=loaded).job("1").state == "succeeded"
    early = json.loads(refab("events", "replay", export, "--until", "1970-01-01T00:00:01Z", "--json").stdout)
    assert [job["state"] for job in early["jobs"]] == ["pending", "pending", "held", "succeeded", "succeeded"]
    assert early["devices"][0]["regions"][0]["state"] == "loading"


def test_every_services_state_is_printed(run, export):
    state = json.loads(refab("events", "replay", export, "--state").stdout)["state"]

    assert state == {name: decoded(part.core) for name, part in run.parts.items()}


def test_it_steps_with_a_diff_of_the_state(run, export):
    locked = line_of(run, "region-locked")

    shown = refab("events", "replay", export, "--step", "--from", locked, "--until", locked).stdout

    assert "takes  region-lock-requested accelerator/1/" in shown
    assert '~ nodes[n1].devices[0].regions[0].state: "ready" -> "locked"' in shown
    assert "job-submitted" not in shown


def test_it_breaks_into_the_debugger_at_an_event(run, export):
    command = [sys.executable, "-m", "refab_cli", "events", "replay", export, "--break", str(line_of(run, "job-held"))]
    keys = "p core.name, inputs[0].body.action, len(core.store.submissions['3'].held)\nc\n"
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONBREAKPOINT"}

    done = subprocess.run(command, input=keys, env=variables, capture_output=True, text=True, check=True)

    assert "('scheduler', 'hold', 0)" in done.stdout
    assert "5 succeeded" in done.stdout


def test_a_changed_scorer_is_found_at_the_first_decision_that_it_changes(run, export, monkeypatch):
    assert refab("events", "replay", export, "--verify").exit_code == 0
    for scorer in (kind for kind in BUILT_IN.values() if "score" in vars(kind)):
        score = scorer.score
        monkeypatch.setattr(scorer, "score", lambda *given, score=score: None if (s := score(*given)) is None else -s)

    result = refab("events", "replay", export, "--verify", "--json")

    found = json.loads(result.stdout)["difference"]
    assert (result.exit_code, found["service"], found["line"]) == (1, "scheduler", line_of(run, "allocation-requested"))
    assert '~ allocations[0].node: "n2" -> "n1"' in found["changes"]
    assert "warning: from line" in refab("events", "replay", export, "--until", found["line"]).stderr
    with pytest.raises(AssertionError, match=f"line {found['line']}: the scheduler decides otherwise"):
        replayed(export)


def test_settings_and_policy_travel_with_the_export(tmp_path):
    cluster = RecordedCluster(scheduler=SchedulerSettings(linger=7), policy=Policy(plugins={"node-cap": {"jobs": 1}}))
    cluster.add_node("n1")
    cluster.submit(1, array="1-2")
    cluster.advance(100)
    export = write_export(tmp_path / "events", cluster.stream)

    assert replayed(export).job("1.2").attempts[0].started_at == 1
    with pytest.raises(AssertionError, match="decides otherwise"):
        replayed(export, policy="default")


@pytest.mark.parametrize("name", sorted(CORES.keys() - {"scheduler"}))
def test_settings_are_read_back_as_they_were(name):
    core = make_core(name, {"settings": {}}, None)

    assert make_core(name, json.loads(json.dumps(core.configuration)), None).settings == core.settings


def test_every_core_can_be_replayed():
    folders = Path(__file__).parents[3].glob("services/*/*/domain/core.py")

    assert {path.parents[2].name for path in folders} == set(CORES)


def test_a_snapshot_carries_a_record_that_is_larger_than_a_message(tmp_path):
    cluster = RecordedCluster()
    cluster.submit_spec(JobSpec(command=("echo", '"' * 60_000), folder="/"), Behaviour(1))
    before = len(cluster.stream)
    cluster.take_snapshots()

    assert next(e for e in cluster.stream[before:] if e["type"] == "core-restored")["data"]["parts"] > 1
    assert replayed(write_export(tmp_path / "late", cluster.stream[before:])).job("1").spec.command[1] == '"' * 60_000
    assert replayed(write_export(tmp_path / "redacted", redact(cluster.stream[before:]))).job("1").state == "pending"


def test_a_step_that_raised_is_reproduced_until_it_is_mended(tmp_path, monkeypatch):
    cluster = RecordedCluster()
    cluster.add_node("n1")
    core, commit = cluster.parts["inventory"].core, Commit(at=1)
    monkeypatch.setattr(InventoryCore, "_set_state", lambda *given: {}["bug"])
    stored = core.snapshot()
    batch = CommitBuilder(cluster.recorders["inventory"], commit, lambda: asyncio.sleep(0, copy.deepcopy(stored)))
    asyncio.run(batch.take([Input(WorkerSilent(node="n1"))]))
    export = write_export(tmp_path / "events", cluster.stream + [e for p in commit.packets for e in json.loads(p.data)])

    assert replayed(export).state()["inventory"] == decoded(core)
    assert core.set_aside
    monkeypatch.undo()
    with pytest.raises(AssertionError, match=r"recorded  raised KeyError\('bug'\)\n  replayed  no error"):
        replayed(export)


def test_without_a_snapshot_it_says_so(run, tmp_path):
    export = write_export(tmp_path / "late", run.stream[-20:])

    with pytest.raises(BadInput, match=r"late:20: no snapshot of the \w+ leads to this line"):
        refab("events", "replay", export, "--verify")


def test_a_redacted_export_has_no_command_or_user_and_still_verifies(run, tmp_path):
    export = write_export(tmp_path / "redacted", redact(run.stream))

    assert not re.search(r"\b(ann|bob|home|launch|password|hunter2)\b", export.read_text())
    jobs = list(replayed(export).jobs())
    assert [job.attempts for job in jobs] == [job.attempts for job in all_jobs(run)]
    assert [job.owner for job in jobs] == ["user-1"] * 3 + ["user-2"] * 2


def test_redaction_reaches_every_text_of_a_job(tmp_path):
    cluster = RecordedCluster()
    texts = {"name": "secret", "variables": {"SECRET": "secret"}, "stdout": "/secret/{job}.out", "stdin": "secret"}
    texts |= {"inputs": [{"source": "https://secret.example/secret?key=secret"}], "outputs": [{"source": "secret"}]}
    spec = JobSpec.model_validate(texts | {"command": ["secret", "secret"], "folder": "/secret"})
    cluster.submit_spec(spec, Behaviour(1), "secretive")
    cluster.change("hold", "1")
    cluster.take_snapshots()

    export = write_export(tmp_path / "redacted", redact(cluster.stream))

    assert "secret" not in export.read_text().lower()
    assert replayed(export).job("1").state == "held"


def test_redaction_reaches_what_a_launcher_reports(tmp_path):
    cluster = RecordedCluster()
    cluster.add_node("n1", labels={"folder": "shared"})
    machine, launcher = cluster.launcher_of(cluster.submit())
    ended = Exit(launcher.running[0].ticket, 0, "cannot-start", 127, "no secret", results=Results(problem="a secret"))
    machine._report(launcher, exited=[ended])
    cluster.settle()

    export = write_export(tmp_path / "redacted", redact(cluster.stream))

    assert "secret" not in export.read_text()
    assert replayed(export).job("1").reason.code == "cannot-start"


def test_a_redacted_export_hides_how_a_pool_reaches_its_site_and_still_verifies(tmp_path):
    site = MemorySite(cluster := RecordedCluster())
    texts = {"folder": "/secret", "setup": "secret", "refab": "secret", "options": {"account": "secret"}}
    site.add(max_workers=1, addresses=["https://secret.example"], **texts)
    site.stderr, site.ends_at_once = "secret", True
    cluster.submit(1)
    cluster.advance(60)
    assert "secret" in site.view().reason.message
    site.trouble = "error"
    cluster.advance(60)
    cluster.take_snapshots()

    export = write_export(tmp_path / "redacted", redact(cluster.stream))

    assert not re.search(r"secret|\bdown\b", export.read_text())
    assert replayed(export).state()["provisioner"]["pools"]["p"]["spec"]["max_workers"] == 1


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda lines: lines[:50], ":50: the file is cut off after this line"),
        (lambda lines: [*lines[:50], lines[50][:80]], ":51: this line is cut off"),
        (
            lambda lines: [*lines[:49], lines[49].replace(b'"1970', b'"1971', 1), *lines[50:]],
            ":50: this line was edited",
        ),
        (lambda lines: lines[:49] + lines[50:], ":50: this line was edited, or lines before it were removed"),
        (lambda lines: lines[1:], ":1: this line was edited"),
        (lambda lines: [*lines[:49], b"oops\n"], ":50: this line is not JSON"),
        (lambda lines: [*lines[:49], b"[]\n"], ":50: this is not one of Refab's events"),
        (lambda lines: [re.sub(rb',"seal":"\S+"', b"", line) for line in lines], ":1: this event has no seal"),
        (lambda lines: lines * 2, r":\d+: the export ended on the line before"),
        (lambda lines: [], ":1: there are no events"),
    ],
)
def test_a_damaged_file_gets_an_error_with_its_line(export, damage, complaint):
    export.write_bytes(b"".join(damage(export.read_bytes().splitlines(keepends=True))))

    with pytest.raises(BadInput, match=f"events.jsonl{complaint}"):
        refab("events", "replay", export)


def test_the_part_before_the_damage_still_replays(run, export):
    last = line_of(run, "job-held")
    export.write_bytes(b"".join(export.read_bytes().splitlines(keepends=True)[:last]) + b'{"spec')

    assert replayed(export, until=last).job("2").state == "pending"


def test_a_file_that_was_only_saved_otherwise_is_read(export):
    respaced = "\r\n".join(json.dumps(json.loads(line)) for line in export.read_text().splitlines())
    export.write_bytes(gzip.compress(respaced.encode("utf-16")))

    assert replayed(export).job("3").state == "succeeded"


def test_what_if_compares_with_what_was_recorded(export, tmp_path):
    card = {"driver": "emulated", "type": "emu", "load_time": 2}
    nodes = [{"name": "n", "cpus": 14, "memory": "9G", "devices": [card | {"name": name} for name in "abc"]}]
    images = [{"name": "zip", "type": "emu", "functions": {"gzip": 1}}]
    (more_cards := tmp_path / "more.yaml").write_text(json.dumps({"nodes": nodes, "images": images}))

    same, more = (
        json.loads(refab("simulate", "--jobs", export, "--json", *options).stdout)
        for options in ([], ["--cluster", more_cards])
    )

    assert (same["recorded"]["longest_wait"], same["recorded"]["loads"]) == (12, 1)
    assert same["recorded"] == more["recorded"] == {key: same[key] for key in same["recorded"]}
    assert more["longest_wait"] < 12
    table = refab("simulate", "--jobs", export, "--policy", "fifo", "--report", tmp_path / "report.html").stdout
    assert [row.split("  ")[0] for row in table.strip().splitlines()] == ["POLICY", "fifo", "as recorded"]


def test_the_asyncapi_document_covers_every_event(run):
    document = json.loads(text := refab("events", "asyncapi").stdout)

    defined = [kind for kind in Message.registry.values() if kind.__module__.startswith("refab_")]
    events = {kind.type for kind in defined if issubclass(kind, Event) and kind not in (Event, WorkerEvent)}
    assert set(document["channels"]) == set(document["operations"]) == events == set(catalogue.event_types())
    for reference in set(re.findall(r'"\$ref":"#/([^"]+)"', text)):
        target = document
        for key in reference.split("/"):
            target = target[key]
    for event in run.stream:
        payload = document["channels"][event["type"]]["messages"][event["type"]]["payload"]
        name = payload["items"]["allOf"][1]["properties"]["data"]["$ref"].rpartition("/")[2]
        optional = {key for key, field in Message.registry[event["type"]].model_fields.items() if field.exclude_if}
        assert event["data"].keys() | optional == document["components"]["schemas"][name]["properties"].keys()
    assert document["channels"]["jobs-assigned"]["address"] == "refab.events.jobs-assigned.{source}.{node}"


@pytest.mark.parametrize("owner", ["bob", "cy"])
def test_a_redacted_export_verifies_where_shapes_tie_for_a_load(tmp_path, owner):
    cluster = RecordedCluster()
    for function in ("gzip", "sha256", "aes"):
        cluster.submit(1, functions={function: 1}, owner=owner)
    cluster.add_node("n1", devices=[fpga(load_time=2)])
    cluster.add_image("all", {"gzip": 1, "sha256": 1, "aes": 1})
    cluster.advance(1000)

    outcome = replayed(write_export(tmp_path / "redacted", redact(cluster.stream)))

    assert [job.state for job in outcome.jobs()] == ["succeeded"] * 3
    assert [job.attempts for job in outcome.jobs()] == [job.attempts for job in all_jobs(cluster)]
