"""Ships job output to the monitor, and deletes it only once the monitor has synced it.

Launchers write `JOB-ATTEMPT.STREAM.open`, and rename it to `.done` when the job has ended.
"""

import asyncio
import os
import re
from contextlib import suppress
from pathlib import Path

import nats.errors

from refab_common.contracts.output import Piece, Shipment, Synced
from refab_common.runtime.streams import Session
from refab_common.units import KIB
from refab_common.wire import OUTPUT, token

SHIPMENT_BYTES, SHIPMENT_PIECES = 768 * KIB, 200
CONFIRM_SECONDS = 3.0
FOLLOW_SECONDS = 0.1

NAME = re.compile(r"((?P<job>[0-9.]+)-(?P<attempt>[0-9]+)\.(?P<stream>stdout|stderr))\.(?:open|done)")


class Spool:
    def __init__(self, folder: Path, node: str) -> None:
        folder.mkdir(exist_ok=True)
        self.folder, self._subject = folder, f"{OUTPUT}.{token(node)}"
        self.stirred = asyncio.Event()
        self._synced: dict[str, int] = {}

    def is_empty(self) -> bool:
        return not any(map(NAME.fullmatch, os.listdir(self.folder)))

    def stdout(self, job: str, attempt: int, offset: int, most: int) -> bytes:
        """Nothing is deleted before the job has ended."""
        for state in ("open", "done"):
            with suppress(FileNotFoundError), (self.folder / f"{job}-{attempt}.stdout.{state}").open("rb") as file:
                return os.pread(file.fileno(), most, offset) if offset < os.fstat(file.fileno()).st_size else b""
        return b""

    def seal(self, job: str, attempt: int) -> list[int | None]:
        """For a launcher that died: finish its job's files. Gives the lengths of stdout and stderr, where known."""
        lengths: list[int | None] = []
        for stream in ("stdout", "stderr"):
            try:
                name = f"{job}-{attempt}.{stream}"
                lengths.append((self.folder / f"{name}.open").rename(self.folder / f"{name}.done").stat().st_size)
            except FileNotFoundError:
                lengths.append(None)
        return lengths

    async def ship(self, session: Session) -> None:
        inbox = session.client.new_inbox()
        answers = await session.client.subscribe(f"{inbox}.*")
        sent = 0
        while True:
            self.stirred.clear()
            pieces, contents, more_to_come = self._gather()
            if not pieces:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self.stirred.wait(), FOLLOW_SECONDS if more_to_come else None)
                continue
            sent += 1
            shipment = Shipment(pieces=tuple(pieces.values()), confirm_to=f"{inbox}.{sent}")
            await session.jetstream.publish(self._subject, shipment.pack(contents))
            with suppress(nats.errors.TimeoutError):
                while (answer := await answers.next_msg(CONFIRM_SECONDS)).subject != shipment.confirm_to:
                    pass
                self._synced |= zip(pieces, Synced.model_validate_json(answer.data).lengths, strict=True)

    def _gather(self) -> tuple[dict[str, Piece], list[bytes], bool]:
        pieces: dict[str, Piece] = {}
        contents: list[bytes] = []
        # Those with the least sent go first, so that one loud job does not hold up the others.
        names = sorted(
            filter(None, map(NAME.fullmatch, os.listdir(self.folder))), key=lambda n: self._synced.get(n[1], 0)
        )
        room = SHIPMENT_BYTES
        for name in names:
            if not room or len(pieces) == SHIPMENT_PIECES:
                break
            offset, path = self._synced.get(name[1], 0), self.folder / name[0]
            with suppress(FileNotFoundError), path.open("rb", buffering=0) as file:
                if name[1] not in pieces and (data := os.pread(file.fileno(), room, offset)):
                    pieces[name[1]] = Piece.model_validate(name.groupdict() | {"offset": offset, "size": len(data)})
                    contents.append(data)
                    room -= len(data)
                elif name[1] not in pieces and path.suffix == ".done":
                    path.unlink()
                    self._synced.pop(name[1], None)
        return pieces, contents, bool(names)
