"""What only the deployment's own machine can see: its processes or containers, and its secret files."""

import os
import shlex
import stat
import time
from collections.abc import Iterable
from pathlib import Path

import psutil

from refab.home import login_file
from refab_common.errors import RefabError
from refab_ops.compose import certificates, docker
from refab_ops.compose.deployment import Deployment
from refab_ops.doctor.findings import Findings, broken, listed, of_certificate, ok, warning
from refab_ops.local_cluster.control import Process
from refab_ops.local_cluster.home import HomePaths

SECRET_VARIABLES = ("REFAB_TLS_KEY", "REFAB_NATS_CREDENTIALS", "REFAB_NATS_ISSUER")
FREQUENT_RESTARTS, SETTLED_SECONDS = 3, 60


def of_processes(processes: list[Process]) -> Findings:
    if processes[0].state == "dead":
        yield broken("processes", "the supervisor is dead, so no part is restarted", "run `refab up --detach`")
    elif troubled := [one for one in processes if one.state != "running" or one.restarts >= FREQUENT_RESTARTS]:
        for one in troubled:
            first, *rest = (one.last_error or "has not started").splitlines()
            is_looping = one.state == "backing-off" or (one.restarts >= FREQUENT_RESTARTS and _is_new(one.pid))
            how = "is in a crash loop" if is_looping else f"is {one.state}, after {one.restarts} restarts"
            message = f"{one.name} {how}: {' '.join([first, *rest[-1:]])}"
            yield (warning if one.pid and not is_looping else broken)("processes", message, f"its log is {one.log}")
    else:
        yield ok("processes", "every part is running")


def _is_new(pid: int | None) -> bool:
    """On a busy machine, a part can take too long over each failure for the supervisor ever to back off."""
    try:
        return pid is None or time.time() - psutil.Process(pid).create_time() < SETTLED_SECONDS
    except psutil.NoSuchProcess:
        return True


def of_containers(deployment: Deployment) -> Findings:
    try:
        containers = docker.containers(deployment)
    except RefabError as error:
        yield warning("containers", f"Docker cannot list them: {error}", "start Docker, or see that you may use it")
        return
    states = {
        name: (row.get("Health") or row["State"] if row["State"] == "running" else row["State"]) if row else "missing"
        for name, row in containers.items()
    }
    if missing := [name for name, state in states.items() if state == "missing"]:
        yield broken("containers", f"there is none for {listed(missing)}", "run `make deploy`")
    for name, state in states.items():
        if state not in ("healthy", "running", "missing"):
            finding = warning if state == "starting" else broken
            yield finding("containers", f"{name} is {state}", f"see `docker compose logs {name}`")
    if set(states.values()) <= {"healthy", "running"}:
        yield ok("containers", f"all {len(states)} are healthy")


def of_certificate_files(deployment: Deployment) -> Findings:
    """Those that no connection of the doctor's or the gateway's shows."""
    if authority := deployment.authority:
        anew = f"remove {authority}, run `make deploy`, and give the new one to every client and worker"
        try:
            yield of_certificate("the authority", certificates.ends_at(authority), anew)
            yield of_certificate("PostgreSQL", certificates.ends_at(deployment.certificates / "postgres.pem"))
        except RefabError as error:
            yield broken("certificates", str(error), "run `make deploy`")


def secrets_in(home: HomePaths) -> list[Path]:
    named = [Path(path) for variable in SECRET_VARIABLES if (path := os.environ.get(variable))]
    return [home.client_settings, login_file(), home.local, home.data, *named]


def of_secrets(paths: Iterable[Path]) -> Findings:
    modes = {path: stat.S_IMODE(path.stat().st_mode) for path in paths if os.path.exists(path)}
    if loose := [path for path, mode in modes.items() if mode & 0o077]:
        message = f"open to other users: {listed(f'{path} ({modes[path]:04o})' for path in loose)}"
        advice = f"run `chmod go= {shlex.join(map(str, loose))}`, and replace what others may have read"
        yield broken("secrets", message, advice)
    elif modes:
        yield ok("secrets", f"closed to other users: {listed(modes)}")
