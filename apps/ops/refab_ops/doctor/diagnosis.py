"""Finds the deployment, and runs the checks that suit it."""

import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from refab import Client
from refab.home import refab_home, why_remote
from refab_common.errors import BadInput, Forbidden, RefabError, Refused, Unreachable
from refab_ops.compose.deployment import Deployment, is_loopback
from refab_ops.doctor import machine_checks
from refab_ops.doctor.findings import Finding, Findings, broken, listed, of_certificate, ok, warning
from refab_ops.doctor.health_checks import WhereToLook, judge
from refab_ops.local_cluster.control import describe
from refab_ops.local_cluster.home import HomePaths
from refab_ops.local_cluster.plan import listens_to_all
from refab_ops.local_cluster.process_records import log_tail, read_plan

Report = tuple[str | None, list[Finding]]

HANDSHAKE_SECONDS = 5
STUCK_BUILDS = {
    "failed": "the build failed for",
    "held": "the build job is held for",
    "not-built": "no node has the tools for",
}
"""By the state of an image that has a reason. An image that nobody has needed yet has none."""


def diagnose(compose: Path | None) -> Report:
    home = HomePaths(refab_home())
    if compose:
        if not (deployment := Deployment(compose)).exists():
            raise BadInput(f"nothing is deployed in {deployment.folder}; run `make deploy` there")
        return _of_compose(deployment)
    try:
        url: str | None = Client().url
    except RefabError:  # It is met again below, and reported.
        url = None
    processes = [] if why_remote() else describe(home)
    with suppress(PermissionError):  # Another user's deployment can still be checked through its gateway.
        here = Deployment(Path())
        if here.exists() and not processes and url in (None, here["URL"], here.local_url):
            return _of_compose(here)
    logs = {process.name: process.log for process in processes}

    def log_of(part: str) -> str:
        if not (log := logs.get(part)):
            return f"see the log of {part}"
        return f"see {log}" + "".join(f", which ends: {line}" for line in log_tail(log).splitlines()[-1:])

    is_open = bool(processes) and listens_to_all(read_plan(home))
    findings = [*machine_checks.of_processes(processes)] if processes else []
    return url, [
        *findings,
        *_of_gateway(Client, is_open, log_of),
        *machine_checks.of_secrets(machine_checks.secrets_in(home)),
    ]


def _of_compose(deployment: Deployment) -> Report:
    def log_of(part: str) -> str:
        return f"see `docker compose logs {part.partition(':')[0]}`"

    return deployment.local_url, [
        *machine_checks.of_containers(deployment),
        *_of_gateway(deployment.client, not is_loopback(deployment["LISTEN"]), log_of),
        *machine_checks.of_certificate_files(deployment),
        *machine_checks.of_secrets([deployment.env_file, deployment.secrets]),
    ]


def _of_gateway(connect: Callable[[], Client], is_open: bool, log_of: WhereToLook) -> Findings:
    try:
        client = connect()
        if client.url.startswith("http:") and (is_open or not is_loopback(urlsplit(client.url).hostname or "")):
            advice = "set the gateway's REFAB_TLS_CERT and REFAB_TLS_KEY; under Compose, `make deploy ARGS=--tls`"
            yield warning("encryption", "the gateway speaks plain HTTP beyond loopback, so tokens can be read", advice)
        user = client.whoami().user
    except Refused as error:
        yield broken("token", f"the gateway refuses it: {error}", "get one from an operator, and `refab login`")
        return
    except RefabError as error:
        cause, _, advice = str(error).partition("; ")
        yield broken("gateway", cause, f"{advice}; {log_of('gateway')}".lstrip("; "))
        return
    with client:
        yield ok("gateway", f"it answers at {client.url}")
        yield from _of_served_certificate(client)
        yield ok("token", f"it belongs to {user.name}, whose role is {user.role}")
        silent = set[str]()
        try:
            yield from judge(health := client.health(), log_of)
            silent = {part.name for part in health.parts if not part.vitals}
        except Forbidden:
            yield warning("token", "the services and the bus were not checked", "run this with an operator's token")
        except RefabError as error:
            yield broken("gateway", f"it cannot report on the cluster: {error}", log_of("gateway"))
        for service, check in (("inventory", _of_nodes), ("inventory", _of_devices), ("accelerator", _of_images)):
            try:
                yield from () if service in silent else check(client)
            except Unreachable:
                silent.add(service)
                yield broken("services", f"the {service} does not answer", log_of(service))


def _of_served_certificate(client: Client) -> Findings:
    if (address := urlsplit(client.url)).scheme != "https":
        return
    trust, peer = ssl.create_default_context(cafile=client.ca), (address.hostname, address.port or 443)
    try:
        with (
            socket.create_connection(peer, HANDSHAKE_SECONDS) as plain,
            trust.wrap_socket(plain, server_hostname=address.hostname) as secure,
        ):
            ends_at = ssl.cert_time_to_seconds(str((secure.getpeercert() or {})["notAfter"]))
        yield of_certificate("the gateway", ends_at)
    except OSError as error:
        yield warning("certificates", f"the gateway's was not seen ({error})", "run this where no proxy is needed")


def _of_nodes(client: Client) -> Findings:
    nodes = client.nodes()
    if lost := [node.name for node in nodes if node.state == "unreachable"]:
        advice = "start the worker there, or check its way to the bus; `refab nodes remove` forgets one that is gone"
        yield broken("nodes", f"unreachable: {listed(lost)}", advice)
    if ready := sum(node.state == "ready" for node in nodes):
        yield ok("nodes", f"{ready} ready")
    elif not lost:
        yield warning("nodes", "none is ready, so no job can run", "start a worker; see `refab nodes join-token`")


def _of_devices(client: Client) -> Findings:
    regions = {f"{one.node}/{one.name}/{region.index}": region for one in client.devices() for region in one.regions}
    faulty = {name: region for name, region in regions.items() if region.state in ("quarantined", "unhealthy")}
    if faulty:
        message = listed(f"{name} is {region.state} ({region.reason})" for name, region in faulty.items())
        yield warning("devices", message, "mend the card; `refab devices resume REGION` ends a quarantine early")
    elif regions:
        yield ok("devices", "no region is quarantined or unhealthy")


def _of_images(client: Client) -> Findings:
    images = client.images()
    if barred := [f"image {one.name} is quarantined ({one.quarantined.message})" for one in images if one.quarantined]:
        yield warning("devices", listed(barred), "add a sound one; `refab images resume NAME` ends a quarantine early")
    stuck = [
        f"{STUCK_BUILDS[build.state]} image {build.image}"
        for build in (image.build for image in images)
        if build and build.reason and build.state in STUCK_BUILDS
    ]
    if stuck:
        yield warning("devices", listed(stuck), "`refab images list` says why")
