"""Runs etcd, kube-apiserver and kube-controller-manager from conda-forge on loopback. No node joins them."""

import json
import os
import secrets
import ssl
import subprocess
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from refab_ops.compose.certificates import ensure_certificate
from refab_ops.local_cluster.ports import free_port
from support.programs.tools import find_tool, installed_once
from support.waiting import wait_until

CHART = Path(__file__).parents[3] / "deploy/helm/refab"
_PACKAGES = ("kubernetes-server=1.34", "etcd")
_ETCD = """etcd --data-dir=etcd --unsafe-no-fsync --listen-client-urls={store} --advertise-client-urls={store}
    --listen-peer-urls={raft} --initial-advertise-peer-urls={raft} --initial-cluster=default={raft}"""
_API_SERVER = """kube-apiserver --etcd-servers={store} --bind-address=127.0.0.1 --advertise-address=127.0.0.1
    --secure-port={port} --tls-cert-file=api.pem --tls-private-key-file=api.key --token-auth-file=tokens.csv
    --authorization-mode=RBAC --endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24
    --service-account-key-file=api.pem --service-account-signing-key-file=api.key
    --service-account-issuer=https://localhost"""
_CONTROLLERS = """kube-controller-manager --kubeconfig=access.json --secure-port=0 --leader-elect=false
    --controllers=deployment,replicaset,statefulset,serviceaccount,endpointslice,garbagecollector"""


def run_helm(*words: object, check: bool = True, **variables: str) -> subprocess.CompletedProcess[str]:
    """Unless a test names its own cluster, Helm gets none, so that it never reaches a developer's."""
    command = [find_tool("helm", "kubernetes-helm"), *map(str, words)]
    env = {name: value for name, value in os.environ.items() if not name.startswith("HELM_")}
    done = subprocess.run(command, capture_output=True, text=True, env=env | {"KUBECONFIG": os.devnull} | variables)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


class Kubernetes:
    """The administrator's access to the API server."""

    def __init__(self, folder: Path, port: int) -> None:
        self._url = f"https://127.0.0.1:{port}"
        self._token = secrets.token_hex()
        self.access = folder / "access.json"
        ensure_certificate(folder, "api", ["127.0.0.1"])
        self._tls = ssl.create_default_context(cafile=folder / "ca.pem")
        (folder / "tokens.csv").write_text(f"{self._token},test,test,system:masters\n")
        cluster = {"server": self._url, "certificate-authority": str(folder / "ca.pem")}
        access = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.access.write_text(json.dumps(access))

    def call(self, method: str, path: str, body: object = None) -> Any:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": kind}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self._url + path, data, headers, method=method)
        with urllib.request.urlopen(request, timeout=60, context=self._tls) as reply:
            return json.load(reply)

    def answers(self) -> bool:
        with suppress(OSError):
            return bool(self.call("GET", "/api/v1/namespaces/default"))
        return False


class Namespace:
    """A new namespace, which enforces the restricted level of Pod Security."""

    def __init__(self, kubernetes: Kubernetes, name: str) -> None:
        self.name = name
        self._kubernetes = kubernetes
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        kubernetes.call("POST", "/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        wait_until(lambda: self.objects("serviceaccounts"), "the namespace's service account")

    def call(self, method: str, path: str, body: object = None, group: str = "") -> Any:
        api = f"/apis/{group}/v1" if group else "/api/v1"
        return self._kubernetes.call(method, f"{api}/namespaces/{self.name}/{path}", body)

    def objects(self, kind: str, group: str = "") -> dict[str, Any]:
        return {one["metadata"]["name"]: one for one in self.call("GET", kind, group=group)["items"]}

    def helm(self, *words: object, check: bool = True) -> subprocess.CompletedProcess[str]:
        done = run_helm(*words, "--namespace", self.name, check=check, KUBECONFIG=str(self._kubernetes.access))
        assert not (check and "PodSecurity" in done.stderr), done.stderr
        return done


@contextmanager
def running_kubernetes(folder: Path) -> Iterator[Kubernetes]:
    programs = installed_once(
        "kubernetes", ["micromamba", "create", "-qy", "-p", None, "-c", "conda-forge", *_PACKAGES]
    )
    places = {
        "port": free_port(),
        "store": f"http://127.0.0.1:{free_port()}",
        "raft": f"http://127.0.0.1:{free_port()}",
    }
    kubernetes = Kubernetes(folder, places["port"])
    with ExitStack() as cleanup:

        def start(command: str) -> subprocess.Popen[bytes]:
            program, *options = command.format(**places).split()
            log = cleanup.enter_context((folder / f"{program}.log").open("wb"))
            process = subprocess.Popen([programs / program, *options], cwd=folder, env={}, stdout=log, stderr=log)
            cleanup.enter_context(process)
            cleanup.callback(process.kill)
            return process

        start(_ETCD)
        server = start(_API_SERVER)
        wait_until(lambda: server.poll() is not None or kubernetes.answers(), "the API server", 180)
        assert server.poll() is None, (folder / "kube-apiserver.log").read_text()
        start(_CONTROLLERS)
        yield kubernetes
