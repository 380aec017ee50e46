"""The errors that users see. Each message names the cause and, where there is one, the next step."""

LONGEST_MESSAGE = 20_000


class RefabError(Exception):
    code = "error"
    exit_status = 1

    def __init__(self, message: object = "") -> None:
        """A message that quotes a huge value loses its middle, and keeps its cause and its advice."""
        text = str(message)
        super().__init__(f"{text[:1000]} [...] {text[-1000:]}" if len(text) > LONGEST_MESSAGE else text)


class Refused(RefabError):
    """The request was well formed, but the cluster will not do it."""

    code = "refused"


class Forbidden(Refused):
    """The caller is known, and lacks the right."""

    code = "forbidden"


class TooFast(Refused):
    """Past a limit on rate. Nothing was done, and the same request may be sent again."""

    code = "too-fast"


class NotFound(Refused):
    code = "not-found"


class NoRecord(NotFound):
    """The scheduler gave out the id, and has no such job: it has expired, or the id is a workflow's."""

    code = "no-record"


class BadInput(RefabError, ValueError):
    """Also a ValueError, so that pydantic reports it against the field that caused it."""

    code = "bad-input"
    exit_status = 2


class Unreachable(RefabError):
    code = "unreachable"
    exit_status = 3


class DatabaseAway(Unreachable):
    """A transaction failed, and may or may not have been committed."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"the database does not answer: {cause}")


class LeadershipLost(Exception):
    """Another process has become the service's leader."""


def error_for(code: str, message: str) -> RefabError:
    """Rebuild an error that crossed the bus or HTTP."""
    kinds = {kind.code: kind for kind in (Refused, Forbidden, TooFast, NotFound, NoRecord, BadInput, Unreachable)}
    return kinds.get(code, RefabError)(message)
