"""Marks the fields of messages and records that `refab events export --redact` must hide.

Put a mark at the top of a field's annotation: `owner: Annotated[str, Sensitive.USER]`. A mark changes neither the
field's JSON schema nor its stored form. A text field that needs no mark must be listed in
`apps/replay/tests/public_fields.txt`, and a test fails until one of the two is done.
"""

from enum import Enum, auto


class Sensitive(Enum):
    """What a sensitive field holds, which decides what a redacted export has in its place."""

    USER = auto()
    """A user's name, or a list of them. Each is replaced by a pseudonym such as `user-1`."""
    USER_AND_ID = auto()
    """`USER/ID`. Only the user's name is replaced."""
    USER_AND_WORDS = auto()
    """`USER/NAME`. The user's name is replaced, and the rest is treated as `WORDS`."""
    WORDS = auto()
    """Paths or names that a user chose. Each word is replaced by a salted hash, so equal texts stay equal."""
    COMMAND = auto()
    """A program and its arguments. The program is treated as `WORDS`, and the arguments are removed."""
    VARIABLES = auto()
    """Environment variables. Only those that the scheduler sets for a gang stay."""
    TEXT = auto()
    """Free text on which no decision depends. It is replaced by `redacted`. In a dict, the keys stay."""
    MESSAGE = auto()
    """An explanation that may quote a job. It is treated as `TEXT`, unless it is about a shape or about hardware."""
    OMITTED = auto()
    """An optional value or a list on which no decision depends. It becomes null or empty."""
    NESTED = auto()
    """Another message or record, as JSON. It is redacted by the marks of its own model."""
