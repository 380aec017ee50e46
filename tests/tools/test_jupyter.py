"""A real Jupyter server in a job, reached with `refab forward`, and the tables that a real kernel shows."""

import json
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection
from xml.etree import ElementTree

from websockets.sync.client import connect

from refab_ops.local_cluster.ports import free_port
from support.cluster import LocalCluster
from support.jobs.entering import refab_process
from support.programs.tools import installed_once
from support.waiting import wait_until

AUTHORIZATION = {"Authorization": "token a-token"}
RUN_CELLS = """
import json, sys
from jupyter_client.manager import run_kernel

def print_result(message):
    if message["msg_type"] == "execute_result":
        print(json.dumps(message["content"]["data"]))

with run_kernel() as kernel:
    for cell in sys.argv[1:]:
        reply = kernel.execute_interactive(cell, output_hook=print_result, timeout=60)["content"]
        assert reply["status"] == "ok", reply
"""


def install_jupyter():
    pip = [sys.executable, "-m", "pip", "--python", None, "install", "--quiet", "jupyter-server", "ipykernel"]
    return installed_once("jupyter", [sys.executable, "-m", "venv", "--without-pip", None], pip)


def start_kernel(port):
    with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("POST", "/api/kernels", "{}", AUTHORIZATION)
        return json.load(connection.getresponse())["id"]


def printed_by(websocket, code):
    header = {"msg_id": "1", "msg_type": "execute_request", "session": "test", "username": "", "version": "5.3"}
    content = {"code": code, "silent": False}
    websocket.send(
        json.dumps({"header": header, "parent_header": {}, "metadata": {}, "content": content, "channel": "shell"})
    )
    while (message := json.loads(websocket.recv(60)))["msg_type"] != "stream":
        pass
    return message["content"]["text"]


def test_a_kernel_runs_code_inside_the_job(tmp_path):
    programs = install_jupyter()
    port = free_port()
    command = [programs / "jupyter-server", "--allow-root", "--ip=127.0.0.1", f"--port={port}"]
    variables = {"JUPYTER_TOKEN": "a-token", "HOME": str(tmp_path)}
    with LocalCluster(tmp_path / "home", "nodes: [{name: n1, cpus: 2, memory: 4G}]") as local:
        id = local.client.submit(command, folder=tmp_path, env=variables).id
        local.await_state(id, "running")
        wait_until(lambda: port in local.client.ports(id), "Jupyter to listen")
        with refab_process(local, "forward", "--json", id, f"0:{port}") as forward:
            printed = b""
            while not printed.endswith(b"}\n"):
                printed += forward.stdout.readline() or b"}\n"
            local_port = json.loads(printed)["local_port"]
            url = f"ws://127.0.0.1:{local_port}/api/kernels/{start_kernel(local_port)}/channels"
            with connect(url, additional_headers=AUTHORIZATION, proxy=None) as websocket:
                assert (
                    printed_by(websocket, "import os; print(os.environ['REFAB_JOB_ID'], 6 * 7, end='')") == f"{id} 42"
                )
            local.client.cancel(id)
            assert forward.wait(60) == 0


def cells_of(page):
    return [cell.text for cell in ElementTree.fromstring(f"<div>{page}</div>").iter("td")]


def test_a_notebook_shows_jobs_as_tables_and_can_await_the_client(tmp_path):
    name = "<img src=x> $a$ & co"
    cells = [
        f"import sys; sys.path += {sys.path!r}; import refab; client = refab.AsyncClient()",
        f"await client.run('echo \\x1b; exit 3', name={name!r}, retries=1)",
        "await client.run('exit $REFAB_ARRAY_INDEX', array='0-2')",
        "await client.jobs()",
        "await client.close()",
    ]
    with LocalCluster(tmp_path / "home", "nodes: [{name: n1, cpus: 2, memory: 4G}]") as local:
        command = [install_jupyter() / "python", "-c", RUN_CELLS, *cells]
        printed = subprocess.check_output(command, env=local.env | {"HOME": str(tmp_path)}, cwd=tmp_path)
    job, array, jobs = map(json.loads, printed.splitlines())

    assert job["text/plain"] == f"<Job 1 {name!r} failed>"
    assert {name, "/bin/sh -c 'echo \\x1b; exit 3'"} <= set(cells_of(job["text/html"]))
    assert cells_of(job["text/html"]).count("exited") == 2
    assert "1 succeeded, 2 failed" in cells_of(array["text/html"])
    assert {"1", name, "2.0", "2.1", "2.2"} <= set(cells_of(jobs["text/html"]))
    assert jobs["text/plain"].splitlines()[0] == "4 jobs: 3 failed, 1 succeeded."
    assert len(jobs["text/plain"].splitlines()) == 6
