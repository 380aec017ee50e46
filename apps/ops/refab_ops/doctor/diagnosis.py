"""Finds out which cluster `refab doctor` is to check, and runs the checks that suit it.

A *part* is any one service, worker or server of the cluster.
"""

from contextlib import suppress
from pathlib import Path

from refab import Client
from refab.home import refab_home, why_remote
from refab_common.errors import BadInput, RefabError
from refab_ops.compose.deployment import Deployment, is_loopback
from refab_ops.doctor import machine_checks
from refab_ops.doctor.findings import Finding
from refab_ops.doctor.gateway_checks import check_gateway
from refab_ops.local_cluster.home import HomePaths
from refab_ops.local_cluster.supervision.control import describe
from refab_ops.local_cluster.supervision.process_records import listens_to_all, log_tail, read_plan

Report = tuple[str | None, list[Finding]]
"""The gateway's URL, if one is known, and the findings."""


def diagnose(compose: Path | None) -> Report:
    home = HomePaths(refab_home())
    if compose:
        if not (deployment := Deployment(compose)).exists():
            raise BadInput(f"nothing is deployed in {deployment.folder}; run `make deploy` there")
        return _diagnose_compose(deployment)
    try:
        url: str | None = Client().url
    except RefabError:  # The check of the gateway meets the same error, and reports it.
        url = None
    processes = [] if why_remote() else describe(home)
    with suppress(PermissionError):  # Another user's deployment can still be checked through its gateway.
        here = Deployment(Path())
        if here.exists() and not processes and url in (None, here["URL"], here.local_url):
            return _diagnose_compose(here)
    logs = {process.name: process.log for process in processes}

    def log_advice(part: str) -> str:
        if not (log := logs.get(part)):
            return f"see the log of {part}"
        return f"see {log}" + "".join(f", which ends: {line}" for line in log_tail(log).splitlines()[-1:])

    listens_beyond_loopback = bool(processes) and listens_to_all(read_plan(home))
    findings = list(machine_checks.check_processes(processes)) if processes else []
    findings += check_gateway(Client, listens_beyond_loopback, log_advice)
    # Services that run check their own databases, and the gateway passes on their refusals.
    is_running = bool(processes) and all(one.state == "running" and not one.restarts for one in processes)
    if not (why_remote() or is_running or any(finding.check == "stores" for finding in findings)):
        findings += machine_checks.check_stores(home)
    findings += machine_checks.check_secrets(machine_checks.secrets_in(home))
    return url, findings


def _diagnose_compose(deployment: Deployment) -> Report:
    def log_advice(part: str) -> str:
        return f"see `docker compose logs {part.partition(':')[0]}`"

    return deployment.local_url, [
        *machine_checks.check_containers(deployment),
        *check_gateway(deployment.client, not is_loopback(deployment["LISTEN"]), log_advice),
        *machine_checks.check_certificate_files(deployment),
        *machine_checks.check_secrets([deployment.env_file, deployment.secrets]),
    ]
