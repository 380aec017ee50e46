import inspect

import pytest
import typer
from compatibility import schemas, snapshots
from compatibility.snapshots import FOLDER, INTERFACES, REFRESH, breaks, changes, current, recorded
from pydantic import create_model

from refab import Client
from refab.plugins import Plugin
from refab_cli import main
from refab_common.contracts.base import Message
from refab_common.contracts.jobs import Shape
from refab_common.settings import RuntimeSettings
from refab_gateway import application
from refab_simulator.cluster import MemoryCluster


@pytest.mark.parametrize("interface", INTERFACES)
def test_a_public_interface_only_grows(interface):
    old, new = recorded(FOLDER / f"{interface}.txt"), current(interface)
    if broken := breaks(old, new):
        pytest.fail(f"This breaks the {interface} interface, which is promised:\n" + "\n".join(broken), pytrace=False)
    if added := changes(old, new):
        pytest.fail(
            f"The {interface} interface has grown. Record it with `{REFRESH}`:\n" + "\n".join(added), pytrace=False
        )


def test_every_message_states_its_wire_type():
    unstated = [
        kind
        for wire_type, kind in schemas.message_types().items()
        if f'wire_type="{wire_type}"' not in inspect.getsource(kind)
    ]
    assert unstated == []


def with_only(command):
    app = typer.Typer()
    app.command("down")(command)
    app.command("other")(lambda: None)
    return app


def down(json: str = "", *, reason: str = typer.Option(...)):
    pass


def rename_in_report(patch, field):
    fields = Message.registry["launcher-reported"].model_fields
    renamed = {name + "_id" * (name == field): (info.annotation, info) for name, info in fields.items()}
    report = create_model("Report", __module__="refab_worker", **renamed)
    patch.setitem(Message.registry, "launcher-reported", report)


def rename_kind(patch, kind):
    make = schemas.new_core

    def new_core(name):
        core = make(name)
        core.kinds = {key + "-jobs" * (key == kind): records for key, records in core.kinds.items()}
        return core

    patch.setattr(schemas, "new_core", new_core)


def route(label):
    return next(one for one in application.ROUTES if one.label == label)


def remove_route(patch, label):
    patch.setattr(application, "ROUTES", [one for one in application.ROUTES if one.label != label])


def reversed_shape():
    return create_model("Shape", **dict.fromkeys(reversed(Shape.model_fields), int))


@pytest.mark.parametrize(
    ("interface", "change", "said"),
    [
        ("cli", lambda patch: patch.setattr(main, "app", with_only(down)), "`refab up` is gone"),
        ("cli", lambda patch: patch.setattr(main, "app", with_only(down)), "`refab down --json` was `flag`"),
        ("cli", lambda patch: patch.setattr(main, "app", with_only(down)), "`refab down --reason` is now required"),
        ("http", lambda patch: remove_route(patch, "GET /usage"), "`GET /usage` is gone"),
        ("http", lambda patch: patch.setattr(route("GET /status"), "role", "operator"), "has lost `viewer user`"),
        ("http", lambda patch: patch.setattr(route("GET /status"), "unique_id", "new"), "lost `operationId=status_"),
        ("client", lambda patch: patch.setattr(Client, "job", lambda self, job: None), "Client job() id` is gone"),
        ("events", lambda patch: patch.delitem(Message.registry, "job-held"), "`event job-held` is gone"),
        ("plugins", lambda patch: patch.delattr(Plugin, "after_end"), "Plugin after_end()` is gone"),
        ("imports", lambda patch: patch.delattr("refab_common.contracts.files.Luggage"), "files.Luggage` is gone"),
        ("imports", lambda patch: patch.delattr(MemoryCluster, "node_of"), "MemoryCluster node_of()` is gone"),
        ("messages", lambda patch: patch.delitem(Message.registry, "worker-silent"), "`worker-silent` is gone"),
        ("messages", lambda patch: rename_in_report(patch, "shift"), "`launcher-reported shift` is gone"),
        ("records", lambda patch: rename_kind(patch, "tried"), "`scheduler tried` is gone"),
        ("records", lambda patch: patch.setattr(schemas, "Shape", reversed_shape()), "has lost `after=cpus`"),
        ("settings", lambda patch: patch.delitem(RuntimeSettings.model_fields, "data_dir"), "has lost `setting`"),
    ],
)
def test_a_break_is_named(monkeypatch, interface, change, said):
    old = recorded(FOLDER / f"{interface}.txt")
    change(monkeypatch)
    assert said in "\n".join(breaks(old, current(interface)))


def test_a_refresh_adds_freely_and_drops_only_when_told(tmp_path):
    first = {"Job": [], "Job state": ["string", "'held'"]}
    grown = {"Job": [], "Job state": ["string", "'held'", "'paused'"], "Job note": ["string"]}
    for snapshot in (first, grown):
        assert snapshots.refresh(tmp_path, {"http": snapshot}, may_break=False) == []
    assert len(snapshots.refresh(tmp_path, {"http": first}, may_break=False)) == 2
    assert recorded(tmp_path / "http.txt") == grown
    snapshots.refresh(tmp_path, {"http": first}, may_break=True)
    assert recorded(tmp_path / "http.txt") == first
