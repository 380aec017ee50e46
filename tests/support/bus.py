"""Trying a credential on a real bus."""

import asyncio

from refab_common.runtime.connecting import connect
from refab_common.runtime.settings import RuntimeSettings


def is_let_in(settings: RuntimeSettings) -> bool:
    """Any failure but a refusal of the credential is raised."""

    async def enter() -> None:
        await (await connect(settings, "test")).close()

    try:
        asyncio.run(enter())
    except ConnectionError as error:
        if "refuses the credential" not in str(error):
            raise
        return False
    return True
