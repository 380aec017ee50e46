"""A cluster moves from the NATS 2.10 of Refab's first release to the pinned one, and keeps its stored messages."""

import asyncio
import os
import subprocess
import sys

import pytest

from refab_common.bus.streams import CONTROL_STREAM, open_session
from refab_ops.local_cluster.home import HomePaths
from refab_ops.local_cluster.identity import bus_settings
from refab_ops.programs.nats_versions import why_too_old
from support.bus import is_let_in
from support.cluster import LocalCluster
from support.programs.nats_releases import nats_server_of, new_nats_server

NODES = "nodes: [{name: n1, cpus: 1}]"
WARNING = "is too old for a network"


def stream_creation(cluster):
    async def read():
        async with open_session(bus_settings(HomePaths(cluster.home)), "test") as session:
            return (await session.jetstream.stream_info(CONTROL_STREAM)).created

    return asyncio.run(read())


def test_a_store_of_2_10_opens_in_the_new_server(tmp_path):
    with LocalCluster(tmp_path / "home", NODES, {"REFAB_NATS_SERVER": str(nats_server_of("trixie"))}) as cluster:
        assert cluster.client.health().servers[0].version.startswith("2.10.")
        assert WARNING not in cluster.refab("doctor", check=False).stdout + cluster.refab("up", "--detach").stderr
        assert cluster.client.run("true", folder="/").state == "succeeded"
        (removed := tmp_path / "removed.creds").write_text(cluster.client.add_observer("gone").credential)
        cluster.client.remove_observer("gone")
        created, before = stream_creation(cluster), list(cluster.client.events())
        cluster.refab("down")

        cluster.env["REFAB_NATS_SERVER"] = str(new_nats_server())
        cluster.up()

        assert why_too_old(cluster.client.health().servers[0].version) is None
        # The services would fill a lost stream again, so the events alone prove nothing.
        assert stream_creation(cluster) == created
        assert {event["id"] for event in before} <= {event["id"] for event in cluster.client.events()}
        assert not is_let_in(bus_settings(HomePaths(cluster.home)).model_copy(update={"nats_credentials": removed}))
        assert cluster.client.run("true", folder="/").state == "succeeded"


@pytest.mark.parametrize("is_old", [True, False])
def test_listening_on_all_addresses_with_an_old_server_gets_a_warning_from_up_and_from_the_doctor(tmp_path, is_old):
    server = nats_server_of("trixie") if is_old else new_nats_server()
    variables = {"REFAB_HOME": str(tmp_path), "REFAB_NATS_SERVER": str(server)}
    script = 'ip link set lo up && { "$@" up --detach --listen-all; "$@" doctor; "$@" down; }'
    # In a network namespace of its own, the cluster's open ports cannot be reached from outside.
    isolated = ["unshare", *(["--map-root-user"] if os.geteuid() else []), "--net", "sh", "-c", script, "sh"]
    command = [*isolated, sys.executable, "-P", "-m", "refab_cli"]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=True)

    assert "The cluster is ready" in done.stdout
    assert (WARNING in done.stderr, WARNING in " ".join(done.stdout.split())) == (is_old, is_old)
