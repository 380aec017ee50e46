"""The few calls to a Kubernetes API server that the benchmark needs."""

import json
import ssl
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.client import HTTPException, HTTPSConnection
from pathlib import Path

from benchmarks.measuring import TIMEOUT, BenchmarkFailed

PODS = "/api/v1/namespaces/default/pods"
CONNECTIONS = 8


class Api:
    def __init__(self, port: int, certificate: Path, token: str) -> None:
        self._port, self._tls = port, ssl.create_default_context(cafile=certificate)
        self._headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}

    def _connect(self) -> closing[HTTPSConnection]:
        return closing(HTTPSConnection("127.0.0.1", self._port, context=self._tls, timeout=TIMEOUT))

    def _call(self, connection: HTTPSConnection, path: str, body: object = None) -> None:
        connection.request("POST" if body else "GET", path, json.dumps(body) if body else None, self._headers)
        response = connection.getresponse()
        answer = response.read()
        if response.status >= 300:
            raise BenchmarkFailed(f"{path}: {answer[:300]!r}")

    def is_ready(self) -> bool:
        with suppress(OSError, BenchmarkFailed), self._connect() as connection:
            self._call(connection, "/readyz")
            self._call(connection, "/api/v1/namespaces/default")
            return True
        return False

    def create(self, path: str, objects: list[object]) -> None:
        def post_a_share(first: int) -> None:
            with self._connect() as connection:
                for body in objects[first::CONNECTIONS]:
                    self._call(connection, path, body)

        with ThreadPoolExecutor(CONNECTIONS) as pool:
            list(pool.map(post_a_share, range(CONNECTIONS)))

    @contextmanager
    def watching_bindings(self) -> Iterator[dict[str, float]]:
        """Yields a table that fills with the time at which each pod got a node."""
        bound: dict[str, float] = {}
        done = threading.Event()
        headers = self._headers | {"Accept": "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"}

        def watch() -> None:
            version = "0"
            # The server drops a watcher that falls behind.
            while not done.wait(0.01):
                with suppress(OSError, HTTPException, ValueError), self._connect() as connection:
                    query = f"watch=1&resourceVersion={version}&fieldSelector=spec.nodeName!%3D"
                    connection.request("GET", f"{PODS}?{query}", headers=headers)
                    for event in map(json.loads, connection.getresponse()):
                        pod = event["object"]["metadata"]
                        version = pod.get("resourceVersion", "0")
                        if event["type"] == "ADDED":
                            bound.setdefault(pod["name"], time.perf_counter())

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield bound
        finally:
            done.set()
