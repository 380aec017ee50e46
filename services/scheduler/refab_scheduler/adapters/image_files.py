"""Carries out the core's orders to read an image file, with the help of the submit side and the gateway."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from refab_common.contracts.base import Request
from refab_common.contracts.image_files import AddStoredImage, StoreImageFile
from refab_common.contracts.transfers import OperationStatus
from refab_common.errors import RefabError, Unreachable
from refab_common.system.retry import keep_trying
from refab_scheduler.domain.jobs.image_reads import ImageFileRead, ReadImageFile

READS_AT_ONCE = 8

AnyStatus = TypeVar("AnyStatus", bound=OperationStatus)

log = logging.getLogger(__name__)


class ImageFileReader:
    def __init__(self, ask: Callable[[Request[Any]], Awaitable[Any]], is_wanted: Callable[[str, int], bool]) -> None:
        self._ask, self._is_wanted = ask, is_wanted
        self._turns = asyncio.Semaphore(READS_AT_ONCE)

    async def read(self, order: ReadImageFile) -> ImageFileRead:
        spec, result = order.spec, ImageFileRead(job=order.job, ticket=order.ticket)
        assert spec.image_path
        store = StoreImageFile(
            job=order.job, attempt=order.ticket, folder=spec.folder, path=spec.image_path, unix_user=order.unix_user
        )
        try:
            async with self._turns:
                listing = (await self._until_done(order, store)).listing
                assert listing
                add = AddStoredImage(ticket=order.ticket, owner=order.owner, spec=spec, listing=listing)
                image = (await self._until_done(order, add)).image
                assert image
            return result.model_copy(update={"image": image})
        except RefabError as error:
            return result.model_copy(update={"error": str(error)[:2000] or error.code})
        except Exception as error:
            log.exception("reading the image file of job %s failed", order.job)
            return result.model_copy(update={"error": f"reading it failed inside Refab ({error!r})"[:2000]})

    async def _until_done(self, order: ReadImageFile, query: Request[AnyStatus]) -> AnyStatus:
        """A service that is away must not hold a job, so this waits for as long as the job does."""
        async for attempt in keep_trying(f"the {query.service}", (Unreachable,)):
            with attempt:
                while self._is_wanted(order.job, order.ticket):
                    reply: AnyStatus = await self._ask(query)
                    if reply.done:
                        return reply
                break
        raise RefabError("the job no longer waits for it")
