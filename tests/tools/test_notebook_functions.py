"""`refab.Executor` in a real Jupyter kernel."""

import json
import subprocess
import sys
import sysconfig

from support.cluster import LocalCluster
from support.programs.tools import installed_once

NOTEBOOK = """
import json, sys
from jupyter_client.manager import run_kernel

def show(message):
    if "text/html" in message["content"].get("data", {}):
        print(json.dumps([message["msg_type"], message["content"]["data"]["text/html"]]))

with run_kernel() as kernel:
    for cell in sys.argv[1:]:
        reply = kernel.execute_interactive(cell, output_hook=show, timeout=60)
        assert reply["content"]["status"] == "ok", reply["content"]
"""


def test_a_notebooks_function_runs_with_a_progress_bar_and_its_futures_are_a_table(tmp_path):
    pip = [sys.executable, "-m", "pip", "--python", None, "install", "--quiet", "jupyter-server", "ipykernel"]
    programs = installed_once("jupyter", [sys.executable, "-m", "venv", "--without-pip", None], pip)
    cells = [
        f"import site; site.addsitedir({sysconfig.get_path('purelib')!r}); import refab",
        "def cube(x):\n    return x**3",
        "with refab.Executor() as pool:\n    results = pool.map(cube, range(4), progress=True)",
        "results",
    ]
    with LocalCluster(tmp_path / "home", "nodes: [{name: n1, cpus: 2, memory: 4G}]") as local:
        command = [programs / "python", "-c", NOTEBOOK, *cells]
        printed = subprocess.check_output(command, cwd=tmp_path, env=local.env | {"HOME": str(tmp_path)}, text=True)

    first, *_, last_update, table = map(json.loads, printed.splitlines())
    assert first == ["display_data", '<progress value="0" max="4"></progress> cube (array 1): 0 of 4 ended']
    assert last_update == [
        "update_display_data",
        '<progress value="4" max="4"></progress> cube (array 1): 4 of 4 ended',
    ]
    assert "4 futures: 4 succeeded." in table[1]
    assert ">27<" in table[1]
