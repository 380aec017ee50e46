"""Retries work that needs the bus, the database or another service: quickly, for ever, and with few log lines."""

import logging

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception, wait_random

log = logging.getLogger(__name__)


def leaves(error: BaseException) -> list[BaseException]:
    """Returns the errors within an exception group at any depth, or just the error if it is not a group."""
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in leaves(inner)]
    return [error]


def keep_trying(what: str, errors: tuple[type[BaseException], ...]) -> AsyncRetrying:
    """Returns a tenacity policy that retries after these errors, and logs `waiting for WHAT` every ten seconds."""
    last_logged = float("-inf")

    def report(state: RetryCallState) -> None:
        nonlocal last_logged
        elapsed = state.seconds_since_start or 0
        if elapsed > last_logged + 10 and state.outcome and (error := state.outcome.exception()):
            last_logged = elapsed
            cause = leaves(error)[0]
            log.warning("waiting for %s: %s", what, str(cause) or type(cause).__name__)

    retry = retry_if_exception(lambda error: all(isinstance(leaf, errors) for leaf in leaves(error)))
    return AsyncRetrying(retry=retry, wait=wait_random(0.1, 0.4), before_sleep=report)
