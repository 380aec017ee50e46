"""The command and variables of each part of a local cluster."""

import os
import re
import socket
import sys
from pathlib import Path

from refab_common.bus.setup import Tls, make_secrets
from refab_common.contracts.cluster import ClusterConfig
from refab_common.contracts.files import SUBMIT_SIDE
from refab_common.system.atomic_files import write_atomically
from refab_common.system.unix_users import own_name
from refab_ops.local_cluster.home import HomePaths
from refab_ops.local_cluster.identity import Identity
from refab_ops.local_cluster.process_records import BUS, GUESTS, SERVICES, WORKERS, Part

_REFAB = [sys.executable, "-P", "-m", "refab_cli"]


def plan_parts(
    home: HomePaths, identity: Identity, cluster: ClusterConfig, policy: str, nats_server: Path, listen_all: bool
) -> list[Part]:
    host = "0.0.0.0" if listen_all else "127.0.0.1"
    join_url = identity.public_url if listen_all else identity.url
    shared = {"REFAB_NATS_URL": identity.nats_url, "REFAB_DATA_DIR": str(home.data)}
    shared |= identity.https.variables if identity.https else {}
    if not os.getuid():  # For its first operator. Other users get root only by being mapped to it.
        shared["REFAB_ALLOW_ROOT_JOBS"] = os.environ.get("REFAB_ALLOW_ROOT_JOBS") or "true"
    services: dict[str, dict[str, str]] = {
        # Its arrays are too small to gain from threads.
        "scheduler": {"OPENBLAS_NUM_THREADS": "1", "REFAB_POLICY": policy},
        "inventory": {},
        "accelerator": {"REFAB_JOIN_URLS": os.environ.get("REFAB_JOIN_URLS") or join_url},
        "monitor": {},
        "gateway": {
            "REFAB_TOKEN": identity.token,
            "REFAB_USER": own_name(),
            "REFAB_UNIX_USER": os.environ.get("REFAB_UNIX_USER") or own_name(),
            "REFAB_GATEWAY_HOST": host,
            "REFAB_GATEWAY_PORT": str(identity.gateway_port),
        },
    }
    workers = {node.name: ["--cluster", str(home.cluster_file)] for node in cluster.nodes} or {this_machine(): []}
    marked = [node.name for node in cluster.nodes if SUBMIT_SIDE in (*node.traits, *node.labels)] or list(workers)[:1]
    secrets, https = make_secrets(home.bus_secrets), identity.https
    services["gateway"] |= secrets.variables("gateway")
    tls = Tls(https.certificate, https.key) if https else None
    write_atomically(
        home.nats_config, secrets.server_config(f"{host}:{identity.nats_port}", home.data / "nats", tls=tls), sync=False
    )
    nats = [str(nats_server), "--config", str(home.nats_config)]
    return [
        Part("nats", BUS, [*nats, "--log", str(home.log("nats"))], https.variables if https else {}),
        *(
            Part(name, SERVICES, [*_REFAB, "serve", name, *GUESTS.get(name, ())], shared | secrets.variables() | own)
            for name, own in services.items()
        ),
        *(
            Part(
                f"worker:{node}",
                WORKERS,
                [*_REFAB, "worker", *source, "--node", node],
                shared | {"REFAB_NATS_CREDENTIALS": str(secrets.write_worker(node, submit_side=node in marked))},
            )
            for node, source in workers.items()
        ),
    ]


def listens_to_all(parts: list[Part]) -> bool:
    return any(part.variables.get("REFAB_GATEWAY_HOST") == "0.0.0.0" for part in parts)


def this_machine() -> str:
    return re.sub(r"[^A-Za-z0-9_.+-]", "_", socket.gethostname()).lstrip(".+-") or "localhost"
