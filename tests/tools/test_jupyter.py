"""A real Jupyter server in a job, reached with `refab forward`."""

import json
import sys
from contextlib import closing
from http.client import HTTPConnection

from websockets.sync.client import connect

from refab_ops.local_cluster.ports import free_port
from support.cluster import LocalCluster
from support.entering import refab_process
from support.tools import installed_once
from support.waiting import wait_until

AUTHORIZATION = {"Authorization": "token a-token"}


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
    pip = [sys.executable, "-m", "pip", "--python", None, "install", "--quiet", "jupyter-server", "ipykernel"]
    programs = installed_once("jupyter", [sys.executable, "-m", "venv", "--without-pip", None], pip)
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
