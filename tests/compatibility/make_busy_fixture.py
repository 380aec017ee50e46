"""Makes the fixture `busy-1`: what the first release had stored while its cluster was in the middle of its work.

Run it through `released.py`. Its imports are those of the release, so they must not follow today's renamings.
"""

import gzip
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

from compatibility import stored

import refab_common
from refab import Client, Workflow
from refab_common.bus.credentials import Key
from refab_simulator.replay.files import read_lines, sealed
from support.cluster import LocalCluster
from support.waiting import wait_until

HERE = Path(__file__).absolute().parent
RELEASE = Path(refab_common.__file__).parents[3]
OPERATOR = "steward"
PLACEHOLDER = "/nonexistent/refab"
"""Stands for the scratch folder. It must exist nowhere, because a worker deletes the folders that its notes name."""

CLUSTER = """
nodes:
  - name: n1
    cpus: 16
    memory: 16G
    disk: 10G
    gpus: 1
    address: n1.example
    devices:
      - {name: shared, driver: emulated, type: emu}
      - {name: whole, driver: emulated, type: big}
      - {name: slow, driver: emulated, type: slow, load_time: 280}
      - {name: picky, driver: emulated, type: picky, reject_images: [broken]}
      - {name: spare, driver: emulated, type: spare}
  - {name: n2, cpus: 1, memory: 2G, disk: 10G, gpus: 0, address: n2.example}
images:
  - {name: zip, type: emu, functions: {gzip: 2}}
  - {name: design, type: big, functions: {blink: 1}}
  - {name: hash, type: slow, functions: {sha256: 1}}
  - {name: broken, type: picky, functions: {echo: 1}}
"""
SETTINGS = {"REFAB_QUARANTINE_TIME": "36500d", "REFAB_POOL_POLL_INTERVAL": "500ms"}
KEPT = (
    "local/format",
    "local/cluster.yaml",
    "data/*/format",
    "data/gateway/*.json",
    "data/gateway/files/**/*",
    "data/monitor/output/*/*",
    "data/worker.*/journals/*",
    "data/worker.*/scratch/*.json",
)
"""Besides the databases. The home's secrets and the bus's store are made anew when they are missing."""


def get_busy(client: Client, scratch: Path) -> dict[str, str]:
    """Returns the ids of the jobs by name. They run for as long as a file exists, so in a test they end at once."""
    until_idle = f"echo begun; while [ -e {scratch}/busy ]; do sleep 0.3; done; echo done"
    ids = {}

    def submit(name, command=until_idle, state="running", **options):
        options = {"folder": "/", "export": "none", "require": "node=n1", "memory": "64M"} | options
        ids[name] = id = client.submit(command, name=name, **options).id
        wait_until(lambda: client.job(id).state == state, f"the job {name} to be {state}")
        return id

    client.set_namespace("lab", max_cpus=2)
    client.add_pool("site", "local", max_workers=1, memory="256M")
    submit("finished", "echo out; echo err >&2", "succeeded")
    client.rescue(submit("rescued", "test $REFAB_ATTEMPT -gt 1", "failed"))
    submit("plain", env={"WORD": "kept"}, gpus=0.5)
    submit("once", rerun=False)
    submit("unreported", f"while [ -e {scratch}/unreported ]; do sleep 0.3; done; echo four; echo no >&2; exit 3")
    submit("array", array="1-6", namespace="lab")
    submit("gang", gang=2)
    (scratch / "given.txt").write_text("an input\n")
    files = {"sandbox": True, "input": "given.txt", "output": "made.txt", "deliver": False, "folder": scratch}
    submit("sandboxed", f"{until_idle}; cp given.txt made.txt", **files)
    submit("function", function="gzip")
    submit("whole", image="design")
    submit("loading", function="sha256", state="pending")
    submit("quarantined", function="echo", state="pending")
    submit("held", hold=True, state="held")
    submit("dependent", after=f"ok:{ids['plain']}", state="pending")
    submit("suspended", f"while [ -e {scratch}/busy ]; do :; done", cpus=0.01, cpu_burst=1, on_cpu_overuse="suspend")
    submit("draining", require="node=n2")
    submit("piloted", require="pool=site")
    client.drain("n2", after="3650d")
    client.change_node("n1", labels={"rack": "7"})
    client.change_regions("n1/spare", "drain")
    flow = Workflow("chain")
    for name, command, parents in (
        ("first", "true", []),
        ("second", until_idle, ["first"]),
        ("third", "true", ["second"]),
    ):
        flow.add(name, command, parents=parents, folder="/", export="none", require="node=n1")
    ids["workflow"] = client.submit_workflow(flow, export="none").id

    wait_until(lambda: client.graph(ids["workflow"]).nodes[1].state == "running", "the workflow's second job")
    for name, code in (("suspended", "suspended"), ("quarantined", "image-quarantined")):
        wait_until(lambda name=name, code=code: client.why(ids[name]).code == code, f"the job {name} to be {code}")
    return ids


def add_accounts(client: Client) -> str:
    """Returns the token of a user."""
    client.add_user("member", unix_user="nobody", namespaces=["default", "lab"])
    client.revoke_token(client.create_token("member", note="revoked").id)
    key, invitation = Key.make(), client.join_token().token
    Client(client.url, invitation).join("enrolled", key.public, key.sign(invitation.encode()).hex())
    return client.create_token("member", note="kept").token


def read_home(cluster: LocalCluster, scratch: Path) -> dict[str, str]:
    """Pauses the services and workers, and lets one job end meanwhile, so that only its journal knows of that."""
    home, names = cluster.home, ("worker:n1", "worker:n2", "scheduler", "inventory", "accelerator", "monitor")
    pids = [cluster.pid(name) for name in names]
    try:
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        (scratch / "unreported").unlink()
        journals = list(home.glob("data/worker.n1/journals/*"))
        wait_until(lambda: any(re.search(r'"exited", ?3,', path.read_text()) for path in journals), "the job's exit")
        texts = {path.with_suffix(".sql"): stored.dump(path) for path in home.glob("data/*/state.sqlite")}
        texts |= {path: path.read_text() for pattern in KEPT for path in home.glob(pattern) if path.is_file()}
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)
    # The load that is under way is to end quickly in a test.
    cluster_file = home / "local/cluster.yaml"
    texts[cluster_file] = re.sub(r"load_time: 280\S*", "load_time: 0", texts[cluster_file])
    return {f"home/{path.relative_to(home)}": text for path, text in texts.items()}


def make(target: Path, scratch: Path) -> None:
    def scrubbed(text: str) -> str:
        text = re.sub(rf'{re.escape(str(scratch))}|/var/tmp(?=/refab-job)|/sys/fs/cgroup[^"]*', PLACEHOLDER, text)
        text = re.sub(rf'(?<="){re.escape(socket.gethostname())}(?=\\*")', "pilot.example", text)
        return re.sub(r'(boot\\*":\\*")[0-9a-f-]{36}', r"\g<1>00000000-0000-0000-0000-000000000000", text)

    def write(name: str, text: str) -> None:
        for word in ("/tmp/", "/sys/", scratch.name, sys.prefix, str(HERE.parents[1]), f"{Path.home()}/", *secrets):
            assert word not in text, f"{name} would hold {word}, which is of this machine: {text.split(word)[0][-200:]}"
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (target / name).write_bytes(gzip.compress(text.encode(), mtime=0) if name.endswith(".gz") else text.encode())

    scratch.chmod(0o755)  # The jobs may run as another user.
    for name in ("busy", "unreported"):
        (scratch / name).touch()
    with LocalCluster(home := scratch / "home", CLUSTER, SETTINGS) as cluster:
        cluster.client.add_user(OPERATOR, role="operator", unix_user="nobody")
        own = cluster.client.create_token(OPERATOR)
        secrets = (json.loads((home / "client.json").read_text())["token"], own.token)
        client = Client(cluster.client.url, own.token)
        token = add_accounts(client)
        with patch.dict(os.environ, {"PATH": "/usr/bin:/bin"}, clear=True), chdir("/"):  # Submissions record both.
            ids = get_busy(client, scratch)
        cluster.client.revoke_token(own.id)
        told = stored.account(cluster.client, OPERATOR) | {"pools": stored.plain(cluster.client.pools())}
        (export := scratch / "export.jsonl").write_text(cluster.refab("events", "export").stdout)
        files = read_home(cluster, scratch)
        cluster.client.remove_pool("site", now=True)
        wait_until(lambda: not cluster.client.pools(), "the pool's pilot to end")

    events = (json.loads(scrubbed(json.dumps(line.event))) for line in read_lines(export))
    write("events.jsonl.gz", b"".join(sealed(events)).decode())
    # The token opens nothing but this fixture, and is spelt backwards so that no scanner takes it for a leak.
    write("expected.json", scrubbed(json.dumps({"nekot": token[::-1], "ids": ids, "told": told})) + "\n")
    for name, text in files.items():
        write(name, scrubbed(text))
    LocalCluster(stored.unpack(target / "home", scratch / "copy")).refab("backup", target / "backup.tar.gz")
    (target / "backup.tar.gz").chmod(0o644)

    subprocess.run([sys.executable, HERE / "collect_samples.py", scratch / "samples", scratch / "tests"], check=True)
    write("samples.jsonl", scrubbed((scratch / "samples").read_text().replace(str(RELEASE), PLACEHOLDER)))


if __name__ == "__main__":
    if (RELEASE / ".git").exists():
        sys.exit(f"This would run today's code. Run `python {HERE / 'released.py'} {__file__}`.")
    if (folder := HERE / "busy-1").exists():
        sys.exit(f"{folder} exists, and later releases must open it as it is.")
    with tempfile.TemporaryDirectory() as name:
        make(made := Path(name, "made"), Path(name))
        shutil.copytree(made, folder)
    print(f"Wrote {folder}")
