"""Writes the alerts for operators, and checks the cluster's disks, of which no event tells."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from nats.aio.client import Client

from refab_common.bus.rpc import ask
from refab_common.contracts.health import Disk, GetVitals
from refab_common.contracts.requests.inventory import ListNodes
from refab_common.errors import RefabError
from refab_common.runtime.health import disk_of
from refab_common.units import format_size
from refab_notifier.channels import NotificationsFile
from refab_notifier.delivery import Sender
from refab_notifier.store import ALERT_REPEAT_SECONDS, Store
from refab_notifier.text import one_line

MOST_LINES = 20
QUESTIONS_AT_ONCE = 200
SERVICES = ("scheduler", "inventory", "accelerator", "monitor", "workflow", "provisioner", "gateway")


def digest(problems: Sequence[str]) -> tuple[str, str]:
    """Returns the title and the body of one message about all these problems."""
    title = problems[0] if len(problems) == 1 else f"{len(problems)} new problems"
    more = [f"There are {len(problems) - MOST_LINES} more."] if len(problems) > MOST_LINES else []
    body = [*problems[:MOST_LINES], *more, "", "`refab doctor` shows the cluster's state now."]
    return f"Refab: {one_line(title, 120)}", "\n".join(body)


async def queue_new_alerts(store: Store, file: NotificationsFile) -> None:
    if problems := store.take_new_alerts():
        store.queue(f"alerts {time.time()}", list(file.operator_channels), None, *digest(problems))


class DiskCheck:
    """The check that tells the operators of each disk that is low on space, and again if it then fills up.

    It keeps its state in memory and bypasses the queue, because the notifier's database may be on that very disk.
    A message that was not delivered is sent again after the next check.
    """

    def __init__(self, bus: Client, folder: Path, file: NotificationsFile, senders: Sequence[Sender]) -> None:
        self._bus = bus
        self._folder = folder
        self._low_bytes = file.low_disk or 0
        self._reported: dict[Sender, dict[tuple[str, str], float]] = {sender: {} for sender in senders}
        """For each channel, the problems that it was told of, by part and level, and when each was last seen."""

    async def run(self) -> None:
        problems = {}
        for part, disk in (await self._disks()).items():
            if disk.is_low or disk.free_bytes < self._low_bytes:
                level = "full" if disk.is_full else "nearly full"
                space = f"{format_size(disk.free_bytes)} free in {one_line(disk.folder)}"
                problems[part, level] = f"The disk of {part} is {level}: {space}."
        now = time.monotonic()
        for sender, reported in self._reported.items():
            new = [key for key in problems if key not in reported or now - reported[key] > ALERT_REPEAT_SECONDS]
            failure = await sender.send(None, *digest([problems[key] for key in new])) if new else None
            for key in problems:
                if not (failure and key in new):
                    reported[key] = now

    async def _disks(self) -> dict[str, Disk]:
        disks = {"notifier": disk_of(self._folder)}
        limit = asyncio.Semaphore(QUESTIONS_AT_ONCE)

        async def ask_part(part: str) -> None:
            async with limit:
                with suppress(RefabError):
                    disks[part] = (await ask(self._bus, GetVitals(), service=part, retry_timeout=0)).disk

        await asyncio.gather(*map(ask_part, [*SERVICES, *await self._workers()]))
        return dict(sorted(disks.items()))

    async def _workers(self) -> list[str]:
        pages = []
        with suppress(RefabError):
            pages.append(await ask(self._bus, ListNodes(), retry_timeout=0))
            while after := pages[-1].next:
                pages.append(await ask(self._bus, ListNodes(after=after), retry_timeout=0))
        return [f"worker:{node.name}" for page in pages for node in page.nodes if node.state == "ready"]
