"""Checks the gateway's health report, which covers the bus and every part: the services, workers and gateway."""

from collections import defaultdict
from urllib.parse import urlsplit

from refab_common.contracts.health import Health, Vitals
from refab_common.runtime.health import running_version
from refab_common.units import format_size, plural
from refab_ops.compose.deployment import is_loopback
from refab_ops.doctor.findings import Findings, WhereToLook, broken, check_expiry, listed, lost_store, ok, warning
from refab_ops.programs import nats_versions

SKEW_SECONDS = 2
BAD_SKEW_SECONDS = 60
"""A clock that is this far from the gateway's is broken. From `SKEW_SECONDS` on, it gets a warning."""

Parts = dict[str, Vitals]
"""What each part that answered has said about itself, by its name."""


def check_health(health: Health, log_advice: WhereToLook, is_on_a_network: bool = False) -> Findings:
    """`is_on_a_network` says that other machines can reach the cluster."""
    parts = {part.name: part.vitals for part in health.parts if part.vitals}
    yield from _versions(parts)
    yield from _bus(health, log_advice)
    yield from _bus_versions(health, is_on_a_network)
    if health.connected:  # Without the bus no part can answer, so these checks would only repeat that.
        yield from _streams(health)
        yield from _services(health, log_advice)
        yield from _databases(parts, log_advice)
        yield from _set_aside(parts)
        yield from _notifications(health, log_advice)
        yield from _cgroups(parts)
        yield from _clocks(health)
        yield from _credentials(health)
    yield from _disks(parts)


def _is_service(name: str) -> bool:
    return name not in ("gateway", "notifier") and not name.startswith("worker:")


def _versions(parts: Parts) -> Findings:
    names_by_version = defaultdict(list, {running_version(): ["this command"]})
    for name, vitals in parts.items():
        names_by_version[vitals.version].append(name)
    if len(names_by_version) == 1:
        yield ok("versions", f"all that answer run Refab {running_version()}")
    else:
        versions = "; ".join(f"{version} in {listed(names)}" for version, names in names_by_version.items())
        yield warning("versions", f"they differ: {versions}", "upgrade the older ones, and restart them")


def _bus(health: Health, log_advice: WhereToLook) -> Findings:
    for server in health.servers:
        if server.problem:
            yield broken(
                "bus", f"NATS at {server.address}: {server.problem}", f"start or mend it; {log_advice('nats')}"
            )
        else:
            yield ok("bus", f"NATS {server.version} answers at {server.address}")
        if server.certificate_ends_at:
            yield check_expiry(f"NATS at {server.address}", server.certificate_ends_at)
    if not health.connected and not all(server.problem for server in health.servers):
        yield broken(
            "bus", "the gateway is not on the bus", f"check its REFAB_NATS_CREDENTIALS; {log_advice('gateway')}"
        )


def _bus_versions(health: Health, is_on_a_network: bool) -> Findings:
    """Debian 12's server is fine for a cluster on loopback, which must not get a warning that calls for nothing."""
    for server in health.servers:
        is_exposed = is_on_a_network or not is_loopback(urlsplit(f"//{server.address}").hostname or "")
        if is_exposed and (problem := nats_versions.why_too_old(server.version or "")):
            advice = f"{nats_versions.ADVICE}; under Compose, run `make upgrade`"
            yield warning("bus", f"at {server.address}, {problem}", advice)


def _streams(health: Health) -> Findings:
    for stream in health.streams:
        if stream.problem:
            advice = "start all NATS servers; then restart a service, which makes a missing stream"
            yield broken("streams", f"{stream.name}: {stream.problem}", advice)
        elif stream.behind:
            advice = "start that server; if it runs, let it catch up"
            yield warning("streams", f"{stream.name} has no current copy on {listed(stream.behind)}", advice)
        elif stream.replicas < 3 <= len(health.servers):
            advice = f"set REFAB_STREAM_REPLICAS=3 for every part, and `nats stream edit {stream.name} --replicas 3`"
            yield warning("streams", f"{stream.name} is on only {stream.replicas} of the bus's servers", advice)
        else:
            yield ok("streams", f"{stream.name} has {plural(stream.replicas, 'replica')}")


def _services(health: Health, log_advice: WhereToLook) -> Findings:
    services = {part.name: part.vitals for part in health.parts if _is_service(part.name)}
    # A deployment with no redundancy at all is a choice, and not a fault.
    expects_standbys = len(health.servers) > 1 or any(vitals and vitals.has_standby for vitals in services.values())
    refusals = {part.name: part.refusal for part in health.parts if part.refusal}
    for name, vitals in services.items():
        if name in refusals:
            yield lost_store(refusals[name])
        elif not vitals:
            yield broken("services", f"the {name} does not answer", log_advice(name))
        elif expects_standbys and not vitals.has_standby:
            advice = f"start a second `refab serve {name}` with the same database and data folder"
            yield warning("services", f"the {name} has no standby", advice)
        else:
            yield ok("services", f"the {name} service answers, with {'a' if vitals.has_standby else 'no'} standby")
    if silent := [part.name for part in health.parts if not part.vitals and part.name.startswith("worker:")]:
        yield warning("nodes", f"no answer from {listed(silent)}, though still counted as ready", log_advice(silent[0]))


def _databases(parts: Parts, log_advice: WhereToLook) -> Findings:
    databases = {name: vitals.database for name, vitals in parts.items() if _is_service(name) and vitals.database}
    if not databases:
        message = "the bus works and no service answers, as when their database is away"
        yield broken("database", message, f"check its server and REFAB_DATABASE_URL; {log_advice('scheduler')}")
        return
    yield ok("database", f"{len(databases)} services reach theirs ({listed({one.kind for one in databases.values()})})")
    if unsynced := [name for name, database in databases.items() if not database.syncs]:
        yield warning("database", f"a power cut can lose commits of {listed(unsynced)}", "set fsync = on in PostgreSQL")
    if superusers := [name for name, database in databases.items() if database.superuser]:
        advice = "give each service a role of its own, as deploy/postgres-roles.sql does"
        yield warning("database", f"a superuser, who can read every database, is used by {listed(superusers)}", advice)


def _set_aside(parts: Parts) -> Findings:
    if counts := [f"{vitals.set_aside} by {name}" for name, vitals in parts.items() if vitals.set_aside]:
        advice = "`refab events set-aside` lists them, and retries or discards each"
        yield warning("set-aside", f"events were set aside: {listed(counts)}", advice)
    else:
        yield ok("set-aside", "no event is set aside")


def _notifications(health: Health, log_advice: WhereToLook) -> Findings:
    """Jobs run without the notifier, so its faults are only warnings."""
    if any(part.name == "notifier" and not part.vitals for part in health.parts):
        yield warning("notifications", "the notifier does not answer", log_advice("notifier"))
    for channel in health.channels:
        if channel.problem:
            message = f"{plural(channel.waiting, 'message')} waiting for {channel.name}: {channel.problem}"
            advice = f"mend its server or its url, and run `refab notifications test --channel {channel.name}`"
            yield warning("notifications", message, advice)
        else:
            yield ok("notifications", f"no delivery through {channel.name} is failing")


def _cgroups(parts: Parts) -> Findings:
    if without := [name for name, vitals in parts.items() if vitals.memory_cgroups is False]:
        message = f"no memory cgroups for {listed(without)}, so jobs' peaks are lower bounds"
        advice = (
            "run it under deploy/systemd/refab-worker.service, and not in a container with read-only cgroups, "
            "or accept that with REFAB_MEMORY_CGROUPS=false"
        )
        yield warning("cgroups", message, advice)
    elif count := sum(1 for vitals in parts.values() if vitals.memory_cgroups):
        yield ok("cgroups", f"jobs are measured in cgroups on {plural(count, 'node')}")


def _credentials(health: Health) -> Findings:
    if nodes := health.unrestricted_workers:
        advice = "upgrade those workers and start them, or remove their nodes; `refab nodes credentials` lists them all"
        yield warning("credentials", f"every node's events can be read by {listed(nodes)}", advice)
    elif nodes is not None:
        yield ok("credentials", "each worker reads only its own node's events")


def _clocks(health: Health) -> Findings:
    skewed = [part for part in health.parts if abs(part.skew_seconds) > SKEW_SECONDS]
    if not skewed:
        yield ok("clocks", f"no part's clock is over {SKEW_SECONDS} s from the gateway's")
        return
    skewed.sort(key=lambda part: -abs(part.skew_seconds))
    finding = broken if abs(skewed[0].skew_seconds) > BAD_SKEW_SECONDS else warning
    offsets = listed(f"{part.name} {part.skew_seconds:+.0f} s" for part in skewed)
    yield finding("clocks", f"against the gateway's: {offsets}", "turn on NTP there: `timedatectl set-ntp true`")


def _disks(parts: Parts) -> Findings:
    disks = sorted(((vitals.disk, name) for name, vitals in parts.items()), key=lambda pair: pair[0].free_bytes)
    full, low = [], []
    for disk, name in disks:
        message = f"{name} has {format_size(disk.free_bytes)} free in {disk.folder}"
        if disk.is_full:
            full.append(message)
        elif disk.is_low:
            low.append(message)
    advice = "make room, or keep less: see REFAB_LOG_* and REFAB_EVENT_RETENTION"
    if full:
        yield broken("disk", listed(full), advice)
    if low:
        yield warning("disk", listed(low), advice)
    if not (full or low):
        yield ok("disk", f"every part has at least {format_size(disks[0][0].free_bytes)} free")
