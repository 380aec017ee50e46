"""Runs the containers of a namespace's pods as plain processes, and reports their readiness to the API server.

Commands, variables, mounted files and probes come from the pods that Kubernetes' own controllers have made. Only paths
and addresses are changed: a mount becomes a folder, and a Service's name and port become a port of loopback. No image
is used, and only PostgreSQL runs as another user than the tests do.
"""

import base64
import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from refab_ops.local_cluster.ports import free_port
from support.kubernetes.api_server import Namespace
from support.programs.nats_releases import new_nats_server
from support.programs.postgres_binaries import find_postgres
from support.waiting import wait_until

_POSTGRES_ENTRY_POINT = Path(__file__).parents[1] / "containers/postgres-entrypoint.sh"
_addresses = (f"10.1.0.{number}" for number in itertools.count(1))
"""Only the API server is told these, since it refuses a loopback address for an endpoint. Nothing dials them."""


@cache
def port_for(inside: str) -> int:
    """The chart uses each port number for one server only."""
    return free_port()


class Container:
    def __init__(self, kubelet: "Kubelet", pod: Any, spec: Any) -> None:
        self.name = spec["name"]
        self.process: subprocess.Popen[bytes] | None = None
        self.log = kubelet.root / f"{pod['metadata']['name']}.{self.name}.log"
        self._kubelet, self._pod, self._spec = kubelet, pod, spec
        self._home = kubelet.root / pod["metadata"]["uid"] / self.name
        self._group = pod["spec"]["securityContext"]["fsGroup"]
        self._paths = {path: self._writable(self._home / path[1:]) for path in ("/dev/shm", "/tmp")}
        self._writable(self._home)
        self._mount_volumes()
        self._variables = self._read_variables()

    def start(self) -> None:
        entry_point = ["refab"]
        if self.name == "postgres":
            listening = "'127.0.0.1'\nunix_socket_directories = '$PGHOST'"
            script = self._translated(_POSTGRES_ENTRY_POINT.read_text()).replace("'*'", listening)
            entry_point = ["sh", "-ec", script, "docker-entrypoint.sh"]
        words = [*self._spec.get("command", ()), *self._spec.get("args", ())]
        command = [*([] if "command" in self._spec else entry_point), *(self._expanded(word) for word in words)]
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True, **self._options())

    def stop(self) -> None:
        self.process.send_signal(signal.SIGINT if self.name == "postgres" else signal.SIGTERM)  # As in the images.
        try:
            self.process.wait(self._pod["spec"]["terminationGracePeriodSeconds"])
        finally:
            self.kill()

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def exec(self, *words: str, **options: Any) -> subprocess.CompletedProcess[bytes]:
        return subprocess.run(words, capture_output=True, **self._options(), **options)

    def is_ready(self) -> bool:
        if self.process.poll() is not None:
            self.start()  # A kubelet also restarts a container, for example one that started before its database.
            return False
        probe = self._spec.get("readinessProbe")
        return not probe or not self.exec(*map(self._translated, probe["exec"]["command"])).returncode

    def _options(self) -> dict[str, Any]:
        path = [Path(sys.executable).parent, self._kubelet.nats_server.parent, os.defpath]
        variables = {"HOME": str(self._home), "LANG": "C.UTF-8"}
        if self.name == "postgres":
            programs, libraries = self._kubelet.postgres
            path[:2] = [programs]
            variables |= libraries | {"PGPORT": str(port_for("5432")), "PGHOST": str(self._paths["/tmp"])}
        variables |= self._variables | {"PATH": os.pathsep.join(map(str, path))}
        variables["REFAB_ALLOW_ROOT_JOBS"] = "true"  # The tests run as root, which no container of the chart does.
        user = "nobody" if self.name == "postgres" else "root"
        return {"env": variables, "cwd": self._home, "user": user, "group": self._group, "extra_groups": []}

    def _read_variables(self) -> dict[str, str]:
        self._variables = {}
        for variable in self._spec.get("env", ()):
            match variable:
                case {"valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}:
                    value = self._secret(secret)[key]
                case {"valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}:
                    value = self._pod["metadata"]["name"]
                case _:
                    value = self._expanded(variable["value"])
            self._variables[variable["name"]] = value
        return self._variables

    def _mount_volumes(self) -> None:
        volumes = {volume["name"]: volume for volume in self._pod["spec"]["volumes"]}
        files = {}
        for mount in self._spec["volumeMounts"]:
            folder = self._home / mount["name"]
            match volumes[mount["name"]]:
                case {"persistentVolumeClaim": {"claimName": claim}}:
                    folder = self._kubelet.root / "claims" / claim
                case {"secret": {"secretName": secret, "defaultMode": mode} as source}:
                    keys = [item["key"] for item in source.get("items", ())] or self._secret(secret)
                    files |= {folder / key: (self._secret(secret)[key], mode) for key in keys}
                case {"configMap": {"name": name, "defaultMode": mode}}:
                    texts = self._kubelet.namespace.objects("configmaps")[name]["data"]
                    files |= {folder / key: (text, mode) for key, text in texts.items()}
                case other:
                    assert "emptyDir" in other
            self._paths[mount["mountPath"]] = self._writable(folder)
        for path, (text, mode) in files.items():
            path.write_text(self._translated(text) if path.name == "nats.conf" else text)
            os.chown(path, 0, self._group)
            path.chmod(mode)

    def _writable(self, folder: Path) -> Path:
        """A kubelet leaves a volume to root, and opens it to the pod's `fsGroup`."""
        folder.mkdir(parents=True, exist_ok=True)
        os.chown(folder, 0, self._group)
        folder.chmod(0o2775)
        return folder

    def _secret(self, name: str) -> dict[str, str]:
        data = self._kubelet.namespace.call("GET", f"secrets/{name}")["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def _expanded(self, text: str) -> str:
        return re.sub(r"\$\((\w+)\)", lambda found: self._variables[found[1]], self._translated(text))

    def _translated(self, text: str) -> str:
        if text in ("0.0.0.0", "8400"):
            return "127.0.0.1" if text == "0.0.0.0" else str(port_for(text))
        text = re.sub(r"([\w.-]+):(4222|5432|8222|8400)\b", self._address, text)
        paths = "|".join(map(re.escape, self._paths))
        return re.sub(rf"(?<![\w/])({paths})\b", lambda found: str(self._paths[found[1]]), text)

    def _address(self, found: re.Match[str]) -> str:
        host, port = found.groups()
        if "." not in host:
            service = self._kubelet.namespace.objects("services")[host]
            assert int(port) in [one["port"] for one in service["spec"]["ports"]]
        return f"127.0.0.1:{port_for(port)}"


class Kubelet:
    """It owns the processes, and the folders that stand for volumes. It needs root, to give those their owners."""

    def __init__(self, namespace: Namespace) -> None:
        self.namespace = namespace
        self.nats_server = new_nats_server()
        self.postgres = find_postgres()
        self._running: dict[str, list[Container]] = {}
        """The containers of each pod, by the pod's uid."""

    def __enter__(self) -> "Kubelet":
        self.root = Path(tempfile.mkdtemp(prefix="refab-kubelet-"))  # PostgreSQL's user cannot enter pytest's folder.
        self.root.chmod(0o755)
        return self

    def __exit__(self, *error: object) -> None:
        for container in itertools.chain(*self._running.values()):
            print(*(f"{container.log.stem}: {line}" for line in container.log.read_text().splitlines()[-8:]), sep="\n")
            container.kill()
        shutil.rmtree(self.root, ignore_errors=True)

    def container(self, pod: str, name: str) -> Container:
        uid = self.namespace.objects("pods")[pod]["metadata"]["uid"]
        return next(container for container in self._running[uid] if container.name == name)

    def roll_out(self) -> None:
        """Starts and stops processes as pods come and go, until the controllers have nothing left to do."""
        wait_until(lambda: self._follow_pods() or time.sleep(0.5), "every pod to be ready", 300)

    def _follow_pods(self) -> bool:
        is_settled = self._is_rolled_out()
        pods = {pod["metadata"]["uid"]: pod for pod in self.namespace.objects("pods").values()}
        for uid in self._running.keys() - pods.keys():
            for container in self._running.pop(uid):
                container.stop()
        for uid, pod in pods.items():
            if uid not in self._running:
                self._running[uid] = [Container(self, pod, spec) for spec in pod["spec"]["containers"]]
                for container in self._running[uid]:
                    container.start()
            if pod["status"]["phase"] != "Running":
                is_settled = False
                if all(container.is_ready() for container in self._running[uid]):
                    ready = [{"type": "Ready", "status": "True", "lastTransitionTime": "2000-01-01T00:00:00Z"}]
                    status = {"phase": "Running", "podIP": next(_addresses), "conditions": ready}
                    self.namespace.call("PATCH", f"pods/{pod['metadata']['name']}/status", {"status": status})
        return is_settled

    def _is_rolled_out(self) -> bool:
        for kind in ("deployments", "statefulsets"):
            for workload in self.namespace.objects(kind, "apps").values():
                counts = ["replicas", "readyReplicas"]
                if workload["spec"].get("updateStrategy", {}).get("type") != "OnDelete":
                    counts.append("updatedReplicas")
                status = workload["status"]
                if status.get("observedGeneration") != workload["metadata"]["generation"]:
                    return False
                if any(status.get(count, 0) != workload["spec"]["replicas"] for count in counts):
                    return False
        return True
