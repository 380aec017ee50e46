"""Describes a job that calls a Python function, and where its result is stored.

Only the job's owner and the job itself can read the function, its arguments and its result. To the services and the
worker they are files in the file store, which they never unpickle.
"""

import re
from typing import Annotated, NamedTuple, Self

from pydantic import Field

from refab_common.contracts.base import Digest, Text, UserModel
from refab_common.contracts.sensitive import Sensitive
from refab_common.errors import BadInput
from refab_common.units import GIB

LARGEST_RESULT = 2 * GIB
"""The most bytes that one job's pickled result may have. Its submitter has to hold it in memory."""
MOST_FILES_OF_A_CALL = 200
"""The launcher passes a call its files as descriptors, and Linux allows 253 of those in one message."""


class PythonCall(UserModel):
    """Makes a job a call of a Python function. The job's command is then the Python that runs the call."""

    executor: str = Field(pattern="^[0-9a-f]{32}$")
    """A random id. Only jobs that have the same one share an interpreter."""
    files: Digest
    """The listing of the call's files. Each path is that of a `CallFile`."""
    other_pythons: Annotated[tuple[Text, ...], Sensitive.WORDS] = Field(default=(), max_length=8)
    """The programs to try, in order, on a node that lacks the one in the command."""


class CallFile(NamedTuple):
    """The path of an entry in a call's listing. `0-19/setup` is the file `setup` of the jobs with indexes 0 to 19."""

    first: int
    last: int
    name: str

    @classmethod
    def parse(cls, path: str) -> Self:
        if not (match := re.fullmatch(r"([0-9]{1,12})-([0-9]{1,12})/([0-9a-z]{1,64})", path)):
            raise BadInput(f"{path!r:.80} is not the path of a call's file; write it like 0-19/setup")
        return cls(int(match[1]), int(match[2]), match[3])

    def __str__(self) -> str:
        return f"{self.first}-{self.last}/{self.name}"


class ResultLocation(NamedTuple):
    """Where a result is in the file store. A worker stores the results of several short calls as one file."""

    digest: str
    offset: int
    size: int

    @classmethod
    def parse(cls, text: str) -> Self:
        digest, offset, size = text.split(":")
        return cls(digest, int(offset), int(size))

    def __str__(self) -> str:
        return f"{self.digest}:{self.offset}:{self.size}"


ResultLocationText = Annotated[str, Field(pattern="^[0-9a-f]{64}:[0-9]{1,15}:[0-9]{1,15}$")]
