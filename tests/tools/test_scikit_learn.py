"""A real GridSearchCV through joblib, on two workers that cannot see the submitter's folder."""

import json
import os
import shlex
import signal
import subprocess
import sys
import sysconfig

import psutil

from support.cluster import LocalCluster
from support.programs.tools import installed_once
from support.waiting import wait_until

CLUSTER = "nodes: [{name: n1, cpus: 1, memory: 2G}, {name: n2, cpus: 1, memory: 2G}]"

MODELS = """
import os, time
from sklearn.svm import SVC

class GatedSVC(SVC):
    '''On n2, it waits until the test has killed that node.'''

    def fit(self, X, y):
        if "REFAB_NODE" in os.environ:
            assert not os.path.exists(__file__)
        if os.environ.get("REFAB_NODE") == "n2":
            open(os.environ["GATE"] + ".reached", "w").close()
            while not os.path.exists(os.environ["GATE"]):
                time.sleep(0.01)
        return super().fit(X, y)
"""

SEARCH = """
import json, site, sys
import joblib
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV
from models import GatedSVC

site.addsitedir(sys.argv[1])  # Only the submitter gets Refab. The Python on the nodes has none.
import refab

def scores():
    search = GridSearchCV(GatedSVC(), {"C": [0.1, 1, 10], "gamma": [1e-4, 1e-3]}, cv=3)
    results = search.fit(*load_digits(return_X_y=True)).cv_results_
    return [results[f"split{number}_test_score"].tolist() for number in range(3)]

locally = scores()
refab.register_joblib_backend()
with joblib.parallel_config(backend="refab", memory="512M"):
    print(json.dumps([locally, scores()]))
"""


def test_a_grid_search_gives_the_local_scores_although_a_worker_is_killed(tmp_path):
    pip = [sys.executable, "-m", "pip", "--python", None, "install", "--quiet", "scikit-learn==1.9.1"]
    python = installed_once("scikit-learn", [sys.executable, "-m", "venv", "--without-pip", None], pip) / "python"
    (tmp_path / "private").mkdir()
    # The submitter's folder is on a file system that exists only in its own mount namespace.
    script = f"""
        mount -t tmpfs none private && mkdir private/project && cd private/project &&
        echo {shlex.quote(MODELS)} > models.py && echo {shlex.quote(SEARCH)} > search.py &&
        exec {python} search.py {sysconfig.get_path("purelib")}
    """
    command = ["unshare", "--mount", *(["--map-root-user"] if os.getuid() else []), "sh", "-c", script]
    gate = tmp_path / "gate"
    with LocalCluster(tmp_path / "home", CLUSTER) as local:
        variables = local.env | {"GATE": str(gate)}
        with subprocess.Popen(command, cwd=tmp_path, env=variables, stdout=subprocess.PIPE) as search:
            try:
                wait_until(gate.with_suffix(".reached").exists, "a fit to run on n2")
                worker = psutil.Process(local.pid("worker:n2"))
                for process in (worker, *worker.children(recursive=True)):
                    process.send_signal(signal.SIGKILL)
                gate.touch()
                locally, on_cluster = json.loads(search.communicate(timeout=120)[0])
            finally:
                search.kill()
        attempts = [attempt for job in local.client.jobs() for attempt in job.attempts]

    assert on_cluster == locally
    assert len({score for split in locally for score in split}) > 6
    assert [attempt.node for attempt in attempts if attempt.outcome == "lost"] == ["n2"]
    assert any((attempt.node, attempt.exit_code) == ("n1", 0) for attempt in attempts)
