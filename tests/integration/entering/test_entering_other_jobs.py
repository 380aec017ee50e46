"""`refab exec` and `refab forward` in batch scripts, jobs on several nodes, and jobs that are queued again."""

import signal
import subprocess
import sys

import pytest

from refab_ops.local_cluster.ports import free_port
from support.cluster import LocalCluster
from support.jobs.entering import REFAB, SERVER, exchange, first_line, running
from support.waiting import wait_until

NODES = "nodes: [{name: n1, cpus: 4, memory: 4G}, {name: n2, cpus: 4, memory: 4G}]"


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    with LocalCluster(tmp_path_factory.mktemp("home"), NODES) as cluster:
        yield cluster


def test_a_command_has_the_jobs_umask_limits_temporary_folder_and_thread_count(local, tmp_path):
    facts = "echo $(umask) $(ulimit -Sn) $TMPDIR $OMP_NUM_THREADS $(grep Cpus_allowed_list /proc/self/status)"
    submit = ["sh", "-c", 'umask 027; ulimit -Sn 333; exec "$@"', "sh", *REFAB, "submit", "--"]
    words = [*submit, "sh", "-c", f"{facts}; exec sleep 600"]
    id = subprocess.check_output(words, env=local.env, cwd=tmp_path, text=True).strip()
    seen = wait_until(lambda: local.client.logs(id), "the job to print")
    assert seen.startswith(b"0027 333 /")
    assert local.client.exec(id, facts).stdout == seen
    local.client.cancel(id)


def test_each_node_of_a_batch_script_can_be_entered_and_has_the_scripts_slurm_commands(local, tmp_path):
    script = "#!/bin/sh\n#SBATCH -N 2 -o found\ncommand -v squeue\nsrun true && touch ready\nexec sleep 600\n"
    (tmp_path / "job.sh").write_text(script)
    id = local.refab("submit", "job.sh", cwd=tmp_path).stdout.strip()
    wait_until((tmp_path / "ready").exists, "the script to start")

    assert local.client.exec(id, "command -v squeue").stdout == (tmp_path / "found").read_bytes()
    nodes = [local.client.exec(one, "printf $REFAB_NODE").stdout for one in (id, f"{id}.1")]
    assert sorted(nodes) == [b"n1", b"n2"]
    local.client.cancel(id)


def test_a_requeue_ends_a_command_and_the_local_port_leads_to_the_next_attempt(local):
    client = local.client
    port = free_port()
    server = SERVER.replace("(host, 0)", f"(host, {port})")
    with (
        running(client, [sys.executable, "-c", server, "127.0.0.1"]) as id,
        client.forward(id, port) as forward,
        client.open_exec(id, "echo $REFAB_ATTEMPT; exec sleep 600") as channel,
    ):
        assert first_line(channel) == "1"
        client.requeue(id)
        list(channel.output())
        assert channel.exit_code in (128 + signal.SIGTERM, 128 + signal.SIGKILL)
        wait_until(lambda: len(client.job(id).attempts) == 2 and client.logs(id, attempt=2), "the next attempt")
        assert exchange(forward.port, b"ehi") == b"hi"
