"""The accelerator service."""

import asyncio

from refab_accelerator.domain.core import AcceleratorCore, AcceleratorSettings
from refab_common.contracts.requests import Images, ListImages
from refab_common.core import handles
from refab_common.runtime.process import serve_terms
from refab_common.runtime.service import Service
from refab_common.runtime.settings import RuntimeSettings, from_environment


class Accelerator(Service[AcceleratorCore]):
    @handles
    async def list_images(self, query: ListImages) -> Images:
        return Images(images=tuple(image for _, image in sorted(self.core.images.items())))


async def serve(stop: asyncio.Event) -> None:
    settings, runtime = from_environment(AcceleratorSettings), from_environment(RuntimeSettings)
    await serve_terms(lambda: Accelerator(AcceleratorCore(settings), runtime), stop)
