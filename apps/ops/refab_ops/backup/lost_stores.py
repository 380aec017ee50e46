"""Finds the databases that their services would refuse, by reading a cluster's stored state without the bus."""

import asyncio
from collections.abc import Iterable
from contextlib import ExitStack

from sqlalchemy import Connection
from sqlalchemy.util import greenlet_spawn

from refab_common.errors import RefabError
from refab_common.runtime.service import APPLIED
from refab_common.storage.marks import StoreState, read_marks_files, store_lost
from refab_gateway.storage.json_import import emptied_files, has_users_or_hosts
from refab_ops.backup.database_loader import SKIP_ALL
from refab_ops.backup.installation import Installation, naming_failures
from refab_ops.backup.snapshot import find_database, read_records
from refab_ops.services import SERVICES


def find_lost_stores(installation: Installation) -> list[RefabError]:
    """Like `lost_stores`, for all services and for a caller that is not inside `greenlet_spawn`."""
    return asyncio.run(greenlet_spawn(lost_stores, installation, SERVICES))


def lost_stores(installation: Installation, services: Iterable[str]) -> list[RefabError]:
    """Returns an error for each of these databases that is missing, out of date or unreadable. The cluster may run."""
    files = read_marks_files(installation.data)
    errors: list[RefabError] = []
    with ExitStack() as stack:
        connections: dict[str, Connection | None] = {}
        applied: dict[str, dict[str, int]] = {}
        for service in services:
            try:
                with naming_failures(service):
                    engine = find_database(installation, service, stack)
                    connection = stack.enter_context(engine.connect()) if engine else None
                    if connection:
                        connection.execution_options(isolation_level="AUTOCOMMIT")
                        applied[service] = read_records(connection, APPLIED)
                connections[service] = connection
            except RefabError as error:
                errors.append(error)
        for service, connection in connections.items():
            try:
                with naming_failures(service):
                    state = StoreState.read(service, connection)
                    has_content = bool(state.mark.incarnation)
                    if service == "gateway":
                        has_content = has_users_or_hosts(connection, installation.data / service)
                if not state.is_from_earlier_release(installation.data, files, has_content):
                    state.check_against(files)
                _check_against_readers(state, applied)
                if service == "gateway" and not has_content and emptied_files(installation.data / service):
                    raise store_lost(service, "is missing or empty, according to the emptied JSON files in its folder")
            except RefabError as error:
                errors.append(error)
    return errors


def _check_against_readers(state: StoreState, applied: dict[str, dict[str, int]]) -> None:
    """`applied` gives, for each service, the number of the last event that it has applied from each source."""
    for reader, numbers in applied.items():
        for source, number in numbers.items():
            if number != int(SKIP_ALL):
                state.check_against_event(f"the {reader}'s database", source, number)
