"""Converts between the two forms of a name or an argument that is not UTF-8.

The operating system's names are bytes. Python gives a byte that is not UTF-8 as a lone surrogate, which neither JSON
readers nor databases accept. So in every contract, such a byte is *escaped* as the private-use character U+10FE00 plus
its value: 0xE9 is U+10FEE9. The type `Text` escapes what it is given, and code that passes such text to the operating
system restores it. Both conversions leave their own result unchanged.

Every command imports this module, so it must stay cheap to import.
"""

_ESCAPES = {0xDC00 + byte: 0x10FE00 + byte for byte in range(0x80, 0x100)}
_SURROGATES = {escape: surrogate for surrogate, escape in _ESCAPES.items()}
_SHOWN = {code: f"\\x{code & 0xFF:02x}" for code in (*_ESCAPES, *_SURROGATES)}
_AS_BYTES = {escape: chr(escape).encode().decode("ascii", "surrogateescape") for escape in _SURROGATES}


def protect_private_characters(argument: str) -> str:
    """Turns each real character that would be mistaken for an escaped byte into its own four bytes.

    Use it only on text that comes straight from the operating system, such as a command's arguments.
    """
    return argument if argument.isascii() else argument.translate(_AS_BYTES)


def escape_bytes(text: str) -> str:
    """Takes text from the operating system, as `os.fsdecode` gives it, and returns valid Unicode."""
    return text if text.isascii() else text.translate(_ESCAPES)


def restore_bytes(text: str) -> str:
    """Returns the form that `open`, `os.fsencode` and the like turn into the original bytes."""
    return text if text.isascii() else text.translate(_SURROGATES)


def has_escaped_bytes(text: str) -> bool:
    return restore_bytes(text) != text


def show_bytes(text: str) -> str:
    r"""Returns text of either form for people to read, with each such byte written like `\xe9`."""
    return text if text.isascii() else text.translate(_SHOWN)
