"""Schemathesis against the real services. Their worker has left by then, so no generated job ever runs."""

import json
import os
import pwd
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from refab import Client, ImageConfig, Unreachable, Workflow
from refab_ops.local_cluster.ports import free_port
from support.servers import NatsServer
from support.waiting import wait_until

HERE = Path(__file__).parent
SEED, EXAMPLES = os.environ.get("SEED", "1"), os.environ.get("EXAMPLES", "25")
SERVICES = ("scheduler", "inventory", "accelerator", "monitor", "workflow", "provisioner", "gateway")
NODE = "nodes: [{name: n1, cpus: 2, memory: 1G, devices: [{name: fpga0, driver: emulated, type: emu}]}]"
ME = pwd.getpwuid(os.getuid()).pw_name


def answers(client):
    with suppress(Unreachable):
        return client.status().pools is not None and client.status().workers


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """An operator's client, the services' log, and names that exist."""
    folder, port = tmp_path_factory.mktemp("api"), free_port()
    bus, client = NatsServer(folder / "nats"), Client(f"http://127.0.0.1:{port}", "operator")
    (folder / "cluster.yaml").write_text(NODE)
    (folder / "job.yaml").write_text("command: ['true']")
    shared = {"DATA_DIR": folder, "ALLOW_ROOT_JOBS": True, "SUBMIT_SIDE": True, "FAILED_LOGIN_RATE": 1000}
    shared |= {"TOKEN": client.token, "USER": "admin", "UNIX_USER": ME, "GATEWAY_PORT": port}
    variables = os.environ | {f"REFAB_{name}": str(value) for name, value in shared.items()}
    with ExitStack() as cleanup, (folder / "services.log").open("w") as log:

        def start(*words, **own):
            process = subprocess.Popen([sys.executable, "-m", "refab_cli", *words], env=variables | own, stderr=log)
            cleanup.enter_context(process)
            cleanup.callback(process.terminate)
            return process

        bus.start()
        cleanup.callback(bus.kill)
        start("serve", *SERVICES, **bus.variables("gateway"))
        credential = {"REFAB_NATS_CREDENTIALS": str(bus.secrets.write_worker("n1", submit_side=True))}
        worker = start("worker", "--cluster", folder / "cluster.yaml", "--node", "n1", **bus.variables() | credential)
        wait_until(lambda: answers(client), "the cluster", 180)
        known = fill(client, folder) | {"file": str(folder / "job.yaml")}
        worker.terminate()
        worker.wait()
        yield client, folder / "services.log", known


def fill(client, folder):
    client.set_namespace("lab")
    client.add_user("ada", unix_user=ME)
    client.add_image(ImageConfig(name="mixed", type="emu", functions={"gzip": 2}))
    (flow := Workflow()).add("a", "false", folder=folder)
    ids = [
        client.submit("echo hi | tee out", output="out", sandbox=True, deliver=False, folder=folder).id,
        client.submit("false", array="1-2", namespace="lab", folder=folder).id,
        client.submit("true", hold=True, folder=folder).id,
        client.submit_workflow(flow).id,
    ]
    client.wait(*ids)
    digests = [client.job(ids[0]).attempts[0].outputs]
    ids += [f"{ids[1]}.1", f"{ids[3]}.0"]
    known = {"jobs id": ids, "workflows id": ids[3::2], "jobs digest": digests, "files digest": digests}
    return known | {"nodes name": ["n1"], "images name": ["mixed"], "users name": ["ada"], "namespaces name": ["lab"]}


@pytest.mark.parametrize("role", ["user", "operator"])
def test_no_request_breaks_a_service_and_every_reply_is_as_documented(cluster, tmp_path, role):
    client, log, known = cluster
    if role == "user":
        client.add_user("fuzzer", unix_user=ME)
    token = client.create_token("fuzzer").token if role == "user" else client.token
    command = [sys.executable, "-m", "schemathesis.cli", "--config-file", HERE / "schemathesis.toml", "run"]
    command += [f"{client.url}/api/v1/openapi.json", "--header", f"Authorization: Bearer {token}", "--seed", SEED]
    command += ["--max-examples", EXAMPLES, "--generation-database", "none", "--suppress-health-check", "all"]
    command += ["--request-timeout", "120", "--warnings", "off", "--no-shrink", "--continue-on-failure"]
    command += ["--include-path-regex", os.environ.get("PATHS", ".")]
    if role == "user":  # It would learn the id of its own token, and revoke it.
        command += ["--phases", "fuzzing", "--exclude-path-regex", "/revoke$", "--exclude-by", '/x-role == "operator"']
    else:
        command += ["--phases", "coverage,fuzzing"]
    variables = {"SCHEMATHESIS_HOOKS": str(HERE / "hooks.py"), "KNOWN_VALUES": json.dumps(known), "no_proxy": "*"}

    run = subprocess.run(command, env=os.environ | variables, cwd=tmp_path)

    assert run.returncode == 0
    assert "Traceback" not in log.read_text()
    assert not any((aside := client.set_aside()).events.values())
    assert not aside.unreachable
