"""Today's worker takes over the running jobs of a worker of the first release, whose launchers keep their old code."""

import os
import subprocess
import sys

import psutil
import pytest
from compatibility import released

from refab_replay.testing import replayed
from support.cluster import LocalCluster
from support.waiting import wait_until

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(
        not released.is_in_history(),
        reason=f"needs the commit {released.COMMIT}, which git's history here does not have",
    ),
]


def test_running_jobs_survive_the_upgrade_of_their_worker(tmp_path):
    old_code = released.unpack(source := tmp_path / "source")
    (tmp_path / "node.yaml").write_text("nodes: [{name: old, cpus: 4, memory: 4G, gpus: 0}]")
    wait = f"until test -e {tmp_path}/go; do sleep 0.05; done"
    with LocalCluster(tmp_path / "home", "nodes: [{name: head, cpus: 1, gpus: 0, taints: [head]}]") as cluster:
        client = cluster.client

        def start_worker(variables):
            command = [sys.executable, "-P", "-m", "refab_cli", "worker", "--join", client.url]
            variables = variables | {"REFAB_HOME": str(tmp_path / "host"), "REFAB_ALLOW_ROOT_JOBS": "true"}
            variables["REFAB_JOIN_TOKEN"] = client.join_token().token
            return subprocess.Popen([*command, "--cluster", tmp_path / "node.yaml"], env=os.environ | variables)

        worker = start_worker(old_code)
        try:
            jobs = [
                client.submit(f"{wait}; echo plain", folder="/").id,
                client.submit(f"{wait}; echo staged > made", sandbox=True, output="made", folder=tmp_path).id,
                client.submit(wait, sandbox=True, output="never-made", folder=tmp_path).id,
                client.submit(["sleep", "600"], folder="/").id,
            ]
            wait_until(lambda: all(client.job(job).state == "running" for job in jobs), "the jobs to start", 120)
            wait_until(lambda: len(psutil.Process(worker.pid).children(recursive=True)) >= 8, "their processes")
            assert all(str(source) in " ".join(one.cmdline()) for one in psutil.Process(worker.pid).children())
            worker.kill()
            worker.wait()

            worker = start_worker({})
            client.cancel(jobs[-1])
            cluster.await_state(jobs[-1], "cancelled")
            # An old launcher would die of the order to run a command, and its job with it.
            assert "before its worker was upgraded" in cluster.refab("exec", jobs[0], "true", check=False).stderr
            (tmp_path / "go").touch()
            for job in jobs:
                client.wait(job, timeout=90)
        finally:
            (tmp_path / "go").touch()
            worker.terminate()
            worker.wait()

        outcomes = [[attempt.outcome for attempt in client.job(job).attempts] for job in jobs]
        assert outcomes == [["exited"], ["exited"], ["missing-output"], ["stopped"]]
        assert (client.logs(jobs[0]), (tmp_path / "made").read_text()) == (b"plain\n", "staged\n")
        (tmp_path / "export.jsonl").write_text(cluster.refab("events", "export").stdout)

    # The export has steps of both releases, and the new worker's decisions about the staged jobs among them.
    assert '"files-collected"' in (tmp_path / "export.jsonl").read_text()
    assert replayed(tmp_path / "export.jsonl").job(jobs[2]).attempts[0].outcome == "missing-output"
