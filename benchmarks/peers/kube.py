"""kube-scheduler binding pods to nodes that exist only in the API server. No kubelet runs, so no process starts."""

import json
import secrets
import socket
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.children import child
from benchmarks.measuring import TIMEOUT, note, wait_until
from benchmarks.peers.installing import from_conda_forge
from benchmarks.peers.kube_api import PODS, Api

CERTIFICATE = """openssl req -x509 -newkey rsa:2048 -nodes -keyout tls.key -out tls.crt -subj /CN=localhost
    -addext subjectAltName=IP:127.0.0.1"""
ETCD = """etcd --data-dir=etcd --listen-client-urls={store} --advertise-client-urls={store}
    --listen-peer-urls={raft} --initial-advertise-peer-urls={raft} --initial-cluster=default={raft}"""
# Rate limits are lifted, here and in the scheduler's settings, so that they are not what is measured.
API_SERVER = """kube-apiserver --etcd-servers={store} --bind-address=127.0.0.1 --advertise-address=127.0.0.1
    --secure-port={port} --tls-cert-file=tls.crt --tls-private-key-file=tls.key --token-auth-file=tokens.csv
    --authorization-mode=RBAC --endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24
    --service-account-key-file=tls.key --service-account-signing-key-file=tls.key
    --service-account-issuer=https://localhost --disable-admission-plugins=ServiceAccount,TaintNodesByCondition
    --enable-priority-and-fairness=false --max-requests-inflight=5000 --max-mutating-requests-inflight=5000"""
SCHEDULER = "kube-scheduler --config=scheduler.json --secure-port=0"


def placement_rate(nodes: int, jobs: list[tuple[int, int]]) -> float:
    """The better of two rates: from a backlog, and from the first pod's creation. A job is its CPUs and GiB."""
    programs = from_conda_forge("kubernetes-server=1.34.3", "etcd")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="refab-bench-")))
        port, store, raft = _free_ports(3)
        places = {"port": port, "store": f"http://127.0.0.1:{store}", "raft": f"http://127.0.0.1:{raft}"}
        api = Api(port, folder / "tls.crt", _configure(folder, port))

        def start(command: str) -> None:
            program, *options = command.format(**places).split()
            quiet = subprocess.DEVNULL
            stack.enter_context(child([programs / program, *options], cwd=folder, env={}, stdout=quiet, stderr=quiet))

        start(ETCD)
        start(API_SERVER)
        wait_until(api.is_ready, "the API server", interval=0.3)
        api.create("/api/v1/nodes", [_node(number) for number in range(nodes)])
        pods = [_pod(number, *job) for number, job in enumerate(jobs * 2)]
        bound = stack.enter_context(api.watching_bindings())

        api.create(PODS, pods[: len(jobs)])
        start(SCHEDULER)
        wait_until(lambda: len(bound) == len(jobs), "the backlog to be bound")
        from_backlog = (len(jobs) - 1) / (max(bound.values()) - min(bound.values()))

        time.sleep(2)  # The scheduler is still writing its events.
        began = time.perf_counter()
        api.create(PODS, pods[len(jobs) :])
        wait_until(lambda: len(bound) == len(pods), "the pods to be bound")
        from_creation = len(jobs) / (max(bound.values()) - began)
    note(f"  kube-scheduler: {from_backlog:,.0f} pods/s from a backlog, {from_creation:,.0f} from creation")
    return max(from_backlog, from_creation)


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _configure(folder: Path, port: int) -> str:
    """Returns the administrator's token."""
    token = secrets.token_hex()
    subprocess.run(CERTIFICATE.split(), cwd=folder, check=True, capture_output=True, timeout=TIMEOUT)
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "tls.crt"}
    access = {
        "clusters": [{"name": "bench", "cluster": cluster}],
        "users": [{"name": "bench", "user": {"token": token}}],
        "contexts": [{"name": "bench", "context": {"cluster": "bench", "user": "bench"}}],
        "current-context": "bench",
    }
    scheduler = {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "clientConnection": {"kubeconfig": str(folder / "access.json"), "qps": 5000, "burst": 5000},
        "leaderElection": {"leaderElect": False},
    }
    (folder / "tokens.csv").write_text(f"{token},bench,bench,system:masters\n")
    (folder / "access.json").write_text(json.dumps(access))
    (folder / "scheduler.json").write_text(json.dumps(scheduler))
    return token


def _node(number: int) -> object:
    size = {"cpu": "64", "memory": "256Gi", "pods": "110"}
    return {
        "metadata": {"name": f"node-{number}"},
        "status": {"capacity": size, "allocatable": size, "conditions": [{"type": "Ready", "status": "True"}]},
    }


def _pod(number: int, cpus: int, gib: int) -> object:
    container = {"name": "job", "image": "none", "resources": {"requests": {"cpu": str(cpus), "memory": f"{gib}Gi"}}}
    return {"metadata": {"name": f"job-{number}"}, "spec": {"containers": [container], "restartPolicy": "Never"}}
