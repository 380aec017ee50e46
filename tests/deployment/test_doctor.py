"""Each of the doctor's findings, by breaking the thing. Those of Compose's servers are in tests/containers."""

import asyncio
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import pytest
import trustme

from refab_common.bus.connection import connect
from refab_common.bus.wire import Numbering
from refab_common.contracts.events import JobReleased
from refab_ops.local_cluster.home import HomePaths
from refab_ops.local_cluster.identity import bus_settings
from refab_ops.local_cluster.ports import free_port
from support.cluster import LocalCluster
from support.deployment.doctor import diagnose
from support.waiting import wait_until

CLUSTER = """
nodes:
  - name: n1
    devices:
      - {name: fpga0, driver: emulated, type: emu, fail_loads: 100}
      - {name: fpga1, driver: emulated, type: picky, reject_images: bad}
images:
  - {name: mixed, type: emu, functions: {gzip: 2}}
  - {name: crypto, type: emu, functions: {aes: 2}}
  - {name: bad, type: picky, functions: {blur: 2}}
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    settings = {"REFAB_MEMORY_CGROUPS": "false", "REFAB_HEARTBEAT_INTERVAL": "1s", "REFAB_UNREACHABLE_AFTER": "10s"}
    with LocalCluster(tmp_path_factory.mktemp("home"), CLUSTER, settings) as cluster:
        yield cluster


def awaited(where, level, check, words, **variables):
    """The first diagnosis that has this finding."""

    def found():
        diagnosis = diagnose(where, **variables)
        if words in getattr(diagnosis, level)(check):
            return diagnosis
        time.sleep(1)  # Each try asks every part.
        return None

    return wait_until(found, f"{level} {check}: {words}", 180)


@contextmanager
def running(*words, before=(), **variables):
    command = [*before, sys.executable, "-P", "-m", "refab_cli", *words]
    with subprocess.Popen(command, env=os.environ | {k: str(v) for k, v in variables.items()}) as process:
        try:
            yield process
        finally:
            process.terminate()


def guest(cluster, name, folder, **variables):
    joining = {"REFAB_JOIN_TOKEN": cluster.client.join_token().token, "REFAB_DATA_DIR": folder}
    words = ("worker", "--join", cluster.client.url, "--node", name)
    return running(*words, REFAB_HEARTBEAT_INTERVAL="1s", **joining, **variables)


def bus_variables(cluster):
    bus = bus_settings(HomePaths(cluster.home))
    return {"REFAB_NATS_URL": bus.nats_url, "REFAB_NATS_CREDENTIALS": bus.nats_credentials}


def test_a_sound_cluster(cluster):
    found = diagnose(cluster)
    assert found.troubles == {}
    checks = (
        "processes gateway token versions bus streams services database set-aside clocks disk nodes devices secrets"
    )
    assert {one["check"] for one in found.findings} == {*checks.split(), "credentials"}
    assert cluster.refab("doctor").stdout.endswith("\n0 broken, 0 warnings.\n")


def test_tokens(cluster):
    remote = {"REFAB_URL": cluster.client.url}
    assert "refuses" in diagnose(cluster, **remote, REFAB_TOKEN="wrong").broken("token")
    viewer = cluster.client.create_token(cluster.client.add_user("ada", role="viewer").name).token
    found = diagnose(cluster, **remote, REFAB_TOKEN=viewer)
    assert found.troubles == {"token": "the services and the bus were not checked"}
    assert found.ok("nodes") == "1 ready"


def test_no_cluster_and_a_silent_gateway(cluster, tmp_path):
    assert "no cluster is running" in diagnose(cluster, REFAB_HOME=str(tmp_path)).broken("gateway")
    assert "does not answer" in diagnose(cluster, REFAB_URL=f"http://127.0.0.1:{free_port()}").broken("gateway")


def test_loose_secrets(cluster):
    (path := cluster.home / "client.json").chmod(0o644)
    assert f"{path} (0644)" in diagnose(cluster).broken("secrets")
    path.chmod(0o600)


def test_a_service_that_hangs(cluster):
    os.kill(pid := cluster.pid("scheduler"), signal.SIGSTOP)
    try:
        assert diagnose(cluster).broken("services") == "the scheduler does not answer"
    finally:
        os.kill(pid, signal.SIGCONT)
    awaited(cluster, "ok", "services", "the scheduler service answers")


def test_a_standby_for_only_one_service(cluster):
    with running("serve", "inventory", **bus_variables(cluster), REFAB_DATA_DIR=cluster.home / "data"):
        found = awaited(cluster, "ok", "services", "the inventory service answers, with a standby")
        assert "the scheduler has no standby" in found.warning("services")
    awaited(cluster, "ok", "services", "the inventory service answers, with no standby")


def test_an_old_worker_with_a_wrong_clock_that_is_then_lost(cluster, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import time\nreal = time.time\ntime.time = lambda: real() + 600\n")
    (metadata := tmp_path / "refab-0.0.1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: refab\nVersion: 0.0.1\n")
    with guest(cluster, "odd", tmp_path / "data", PYTHONPATH=tmp_path, REFAB_MEMORY_CGROUPS="false") as worker:
        found = awaited(cluster, "warning", "versions", "0.0.1 in worker:odd")
        assert re.search(r"worker:odd \+(59.|600) s", found.broken("clocks"))
        worker.kill()
    awaited(cluster, "broken", "nodes", "unreachable: odd")
    cluster.client.remove_node("odd")
    assert diagnose(cluster).broken("nodes") == ""


def test_a_worker_with_a_small_disk_and_no_cgroups(cluster, tmp_path):
    mounts = f"mount -t tmpfs -o size=40m small {tmp_path} && mount -t tmpfs -o ro none /sys/fs/cgroup"
    isolated = ["unshare", "--map-root-user", "--mount", "sh", "-c", f'{mounts} && exec "$@"', "sh"]
    if subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("this machine gives no mount namespace")
    with guest(cluster, "small", tmp_path, before=isolated):
        found = awaited(cluster, "broken", "disk", "worker:small has")
        assert "no memory cgroups for worker:small" in found.warning("cgroups")


def test_a_quarantined_region_and_image(cluster):
    jobs = [cluster.client.submit(["true"], function=name) for name in ("gzip", "aes", "blur")]
    awaited(cluster, "warning", "devices", "n1/fpga0/0 is quarantined")
    awaited(cluster, "warning", "devices", "image bad is quarantined")
    for job in jobs:
        cluster.client.cancel(job.id)


def test_a_set_aside_event(cluster):
    async def publish():
        (packet,) = Numbering("scheduler/other").pack(0, [(JobReleased(job="1"), "")])
        subject = packet.subject.replace("job-released", "allocation-requested")
        bus = await connect(bus_settings(HomePaths(cluster.home)), "test")
        await bus.jetstream().publish(subject, b'[{"data": 5}]', headers=packet.headers("scheduler/other", 0))
        await bus.close()

    asyncio.run(publish())
    awaited(cluster, "warning", "set-aside", "1 by inventory")


def gateway_variables(folder, scheme="http"):
    port = free_port()
    client = {"REFAB_URL": f"{scheme}://127.0.0.1:{port}", "REFAB_TOKEN": "the-first-operators-token"}
    return client, client | {"REFAB_GATEWAY_PORT": port, "REFAB_DATA_DIR": folder}


def test_a_bus_without_streams_and_a_careless_database(cluster, nats_server, postgres_server, tmp_path):
    client, gateway = gateway_variables(tmp_path)
    bus = nats_server.variables()
    bus["REFAB_NATS_URL"] = ",".join([bus["REFAB_NATS_URL"]] * 3)  # The parts are not told to make three replicas.
    with running("serve", "gateway", **gateway, **bus):
        awaited(cluster, "broken", "streams", "REFAB_EVENTS: stream not found", **client)
        database = {"REFAB_DATABASE_URL": postgres_server.fresh_url(), "REFAB_DATA_DIR": tmp_path}
        with running("serve", "inventory", **bus, **database):
            found = awaited(cluster, "warning", "streams", "REFAB_EVENTS is on only 1", **client)
            found = awaited(cluster, "warning", "database", "superuser", **client)
            assert "a power cut can lose commits of inventory" in found.warning("database")
            assert "none is ready" in found.warning("nodes")


def test_an_expired_certificate(cluster, nats_server, tmp_path):
    authority, ago = trustme.CA(), datetime.now(UTC) - timedelta(days=1)
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    expired = authority.issue_cert("127.0.0.1", not_before=ago - timedelta(days=1), not_after=ago)
    expired.private_key_and_cert_chain_pem.write_to_path(both := tmp_path / "server.pem")
    client, gateway = gateway_variables(tmp_path, "https")
    with running("serve", "gateway", **gateway, **nats_server.variables(), REFAB_TLS_CERT=both, REFAB_TLS_KEY=both):
        awaited(cluster, "broken", "gateway", "certificate has expired", **client, REFAB_TLS_CA=str(ca))


def test_a_crash_loop_and_a_dead_supervisor(cluster):
    os.kill(pid := cluster.pid("monitor"), signal.SIGSTOP)
    for file in (cluster.home / "data/monitor").glob("state.sqlite*"):
        file.write_bytes(b"not a database" * 1000)
    os.kill(pid, signal.SIGKILL)
    found = awaited(cluster, "broken", "processes", "monitor is in a crash loop")
    assert "unusable" in found.broken("processes")
    os.kill(cluster.pid("supervisor"), signal.SIGKILL)
    awaited(cluster, "broken", "processes", "the supervisor is dead")


def test_a_compose_deployment_in_disorder(new_project):
    project = new_project("--listen", "0.0.0.0", "--no-tls")
    project.deployment.env_file.chmod(0o640)
    project.list_containers(
        [
            {"Service": "nats", "State": "running", "Health": "healthy"},
            {"Service": "gateway", "State": "restarting", "Health": ""},
            {"Service": "postgres", "State": "running", "Health": "unhealthy"},
        ]
    )
    found = diagnose(project)
    missing, *others = found.broken("containers").splitlines()
    assert missing.startswith("there is none for accelerator")
    assert others == ["gateway is restarting", "postgres is unhealthy"]
    assert "plain HTTP beyond loopback" in found.warning("encryption")
    assert ".env (0640)" in found.broken("secrets")
    assert project.refab("doctor", "--compose", project.programs, check=False).returncode == 2
