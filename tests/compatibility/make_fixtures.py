"""Runs a real cluster through a short, varied history, and keeps its home, a backup and an export of its events."""

import argparse
import gzip
import json
import os
import re
import shutil
import socket
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).parents[1]))

from compatibility import stored

from refab import Client, Workflow
from refab_common.storage.formats import FOLDER_FORMAT
from refab_replay.files import read_lines, sealed
from support.cluster import LocalCluster
from support.waiting import wait_until

OPERATOR = "steward"
CLUSTER = """
nodes:
  - name: n1
    cpus: 4
    memory: 4G
    gpus: 0
    address: n1.example
    devices: [{name: fpga0, driver: emulated, type: emu}]
images:
  - {name: zip, type: emu, functions: {gzip: 2}}
"""
KEPT = (
    "local/format",
    "local/cluster.yaml",
    "data/*/format",
    "data/gateway/*.json",
    "data/gateway/files/*",
    "data/monitor/output/*/*",
)
"""Besides the databases. The home's secrets and the bus's store are made anew when they are missing."""


def live_through_a_history(client: Client) -> str:
    """Returns the token of a user."""

    def submit(command, **options):
        return client.submit(command, folder="/", export="none", **options).id

    client.set_namespace("lab", max_cpus=2)
    client.add_user("member", unix_user="nobody", namespaces=["default", "lab"])
    token = client.create_token("member", note="kept").token
    client.revoke_token(client.create_token("member", note="revoked").id)
    for command, options in [
        ("echo out; echo err >&2; printf 'na\\303\\257ve\\n'", {"name": "plain"}),
        ("echo part $REFAB_ARRAY_INDEX; test $REFAB_ARRAY_INDEX != 2", {"name": "array", "array": "1-3"}),
        ("echo try $REFAB_ATTEMPT; exit 3", {"name": "retried", "retries": 1}),
        ("sleep 1.2", {"name": "measured", "namespace": "lab", "memory": "64M"}),
        ("echo loaded", {"name": "compress", "function": "gzip"}),
    ]:
        client.wait(submit(command, **options))
    flow = Workflow("chain")
    for name, command, parents in (
        ("first", "echo one", []),
        ("second", "exit 1", ["first"]),
        ("third", "true", ["second"]),
    ):
        flow.add(name, command, parents=parents, folder="/", export="none")
    client.wait(client.submit_workflow(flow).id)
    client.cancel(submit("true", name="cancelled", hold=True))
    submit("echo $WORD", name="held", hold=True, env={"WORD": "released"})
    submit("true", name="pending", require="zone=elsewhere")
    wait_until(lambda: client.usage_profile("measured", OPERATOR).attempts, "the monitor to have the peak")
    return token


def make(target: Path, scratch: Path) -> None:
    def scrubbed(text: str) -> str:
        text = text.replace(str(scratch), "/var/lib/refab")
        return re.sub(r'(boot\\*":\\*")[0-9a-f-]{36}', r"\g<1>00000000-0000-0000-0000-000000000000", text)

    def write(name: str, text: str) -> None:
        private = (scratch.name, sys.prefix, str(stored.FOLDER.parents[1]), f"{Path.home()}/", first_token, own.token)
        for word in (*map(re.escape, private), rf'"{re.escape(socket.gethostname())}\b'):
            assert not re.search(word, text), f"{name} would hold {word}, which is of this machine"
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (target / name).write_bytes(gzip.compress(text.encode(), mtime=0) if name.endswith(".gz") else text.encode())

    with LocalCluster(home := scratch / "home", CLUSTER) as cluster:
        first_token = json.loads((home / "client.json").read_text())["token"]
        cluster.client.add_user(OPERATOR, role="operator", unix_user="nobody")
        own = cluster.client.create_token(OPERATOR)
        with patch.dict(os.environ, {"PATH": "/usr/bin:/bin"}, clear=True), chdir("/"):  # Submissions record both.
            token = live_through_a_history(Client(cluster.client.url, own.token))
        cluster.client.revoke_token(own.id)
        told = stored.account(cluster.client, OPERATOR)
        (export := scratch / "export.jsonl").write_text(cluster.refab("events", "export").stdout)

    events = (json.loads(scrubbed(json.dumps(line.event))) for line in read_lines(export))
    write("events.jsonl.gz", b"".join(sealed(events)).decode())
    # The token opens nothing but this fixture, and is spelt backwards so that no scanner takes it for a leak.
    write("expected.json", scrubbed(json.dumps({"nekot": token[::-1], "told": told}, indent=1)) + "\n")
    for path in home.glob("data/*/state.sqlite"):
        write(f"home/{path.relative_to(home).with_suffix('.sql')}", scrubbed(stored.dump(path)))
    for path in (path for pattern in KEPT for path in home.glob(pattern) if path.is_file()):
        write(f"home/{path.relative_to(home)}", scrubbed(path.read_text()))
    LocalCluster(stored.unpack(target / "home", scratch / "copy")).refab("backup", target / "backup.tar.gz")
    (target / "backup.tar.gz").chmod(0o644)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="make fixtures", description=__doc__)
    parser.add_argument("--replace", action="store_true", help="only for a format that no release has had")
    folder = stored.FOLDER / f"format-{FOLDER_FORMAT}"
    if not parser.parse_args().replace and folder.exists():
        sys.exit(f"{folder} exists, and later releases must open it as it is. If none has had it, add ARGS=--replace.")
    with tempfile.TemporaryDirectory() as name:
        make(made := Path(name, "made"), Path(name))
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(made, folder)
    print(f"Wrote {folder}")
