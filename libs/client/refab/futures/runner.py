"""Makes one call on a node. The executor sends this module's source and cloudpickle's along with every call.

So it imports nothing of Refab, and the node's Python needs no package but those that the function itself uses.
`pickling.py` writes the files that it reads, and `results.py` reads the result that it writes.
"""

import copy
import copyreg
import io
import json
import os
import pickle
import sys
import traceback
from contextlib import suppress
from importlib import import_module
from types import FunctionType
from typing import Any

import cloudpickle

RETURNED = b'{"code":"returned"}\n'
"""A result is one line of JSON, and then the pickle of the returned value or of the exception."""

PLAIN_TYPES = (type(None), bool, int, float, str, bytes)
"""These need no cloudpickle. A fork has to copy every page of memory that it touches, so that saves time."""

FUNCTION_BUILDERS = ("_make_function", "_function_setstate", "_make_cell", "_make_empty_cell")
"""With these, cloudpickle rebuilds a function that it has pickled by value."""

Files = dict[str, int]
"""The descriptors of the call's files, by name."""
Pickled = tuple[bytes | str, list[str]]
"""A pickle, or the name of the file that has it, and the names of the files with its out-of-band buffers."""

_group: dict[str, Any] = {}
"""The content of the file `calls`, which describes some consecutive jobs of an array."""
_tried_imports: set[str] = set()


def prepare(files: Files) -> None:
    """Runs in the warm interpreter, so that its forks find the modules imported."""
    _group.update(pickle.loads(_read(files["calls"])))
    for name in _group["preload"]:
        if name not in _tried_imports:
            _tried_imports.add(name)
            with suppress(Exception, SystemExit):  # If the call does need the module, it gets the error itself.
                import_module(name)
    _group["plain_function"] = None
    if isinstance(data := _group["function"][0], bytes):
        with suppress(Exception):  # Each call then unpickles the function itself.
            _group["plain_function"] = _PlainFunctionUnpickler(io.BytesIO(data)).load()


class _PlainFunctionUnpickler(pickle.Unpickler):
    """Loads a function that refers only to imported modules, built-in data and other such functions.

    That runs none of the user's code, so it can be done once, and each fork still gets a copy of its own. Any other
    object might open a file or draw a seed when it is unpickled, which calls must not share.
    """

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("cloudpickle.cloudpickle", "subimport"):
            return sys.modules.__getitem__
        if (module, name) == ("marshal", "loads") or (
            module == "cloudpickle.cloudpickle" and name in FUNCTION_BUILDERS
        ):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"the function refers to {module}.{name}")


def run(files: Files, index: int, result: int) -> int:
    """Writes the call's result to that descriptor, and returns the exit code."""
    pid = os.getpid()
    try:
        _forget_inherited_state()
        value = _call(files, index)
        if os.getpid() != pid:  # The function has forked, and only the original process may write the result.
            return 0
        _write(result, RETURNED, _pickle_result(value))
        return 0
    except BaseException as error:
        if os.getpid() == pid:
            _report(error, result)
        elif isinstance(error, SystemExit) and isinstance(error.code, int | None):
            return error.code or 0
        return 1
    finally:
        _flush(sys.stdout)
        _flush(sys.stderr)


def _forget_inherited_state() -> None:
    """Every fork would otherwise draw the same random numbers. The module `random` takes care of its own."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    if tempfile := sys.modules.get("tempfile"):
        tempfile.tempdir = None  # type: ignore[attr-defined]


def _call(files: Files, index: int) -> object:
    function = _group["plain_function"] or _load(_group["function"], files)
    pickled_rows, large_arguments = _group["calls"][index - _group["first"]]
    rows = _load(pickled_rows, files)
    for pickled, places in large_arguments:
        value = _load(pickled, files)
        for row, key in places:
            args, kwargs = rows[row]
            (kwargs if isinstance(key, str) else args)[key] = value
    values = [function(*args, **kwargs) for args, kwargs in rows]
    return values if _group["is_chunked"] else values[0]


def _load(pickled: Pickled, files: Files) -> Any:
    data, buffers = pickled
    content = _read(files[data]) if isinstance(data, str) else data
    return pickle.loads(content, buffers=[_read(files[name]) for name in buffers])


def _read(descriptor: int) -> bytearray:
    """Returns a bytearray, so that an array which is built on it is writable."""
    content = bytearray(os.fstat(descriptor).st_size)
    done = 0
    while done < len(content):
        if not (count := os.preadv(descriptor, [memoryview(content)[done:]], done)):
            raise OSError("a file with the call's arguments is cut short")
        done += count
    return content


def _pickle_result(value: object) -> bytes:
    if type(value) in PLAIN_TYPES:
        return pickle.dumps(value)
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception as error:
        error.add_note(f"The function returned, but its result, a {type(value).__qualname__}, cannot be pickled.")
        raise


def _report(error: BaseException, result: int) -> None:
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    # The last line of stderr is the exception, by which `refab why` groups an array's failures.
    text = "".join(traceback.format_exception(type(error), error, frames))
    with suppress(Exception):
        _flush(sys.stdout)
        sys.stderr.write(text)
    node = os.environ.get("REFAB_NODE")
    if isinstance(error, ModuleNotFoundError):
        error.add_note(
            f"{sys.executable} on {node} lacks the module {error.name}. Install it there, or choose another Python "
            "with the executor's option python, conda or container."
        )
    summary = traceback.format_exception_only(error)[0].strip()
    header = json.dumps({"code": "raised", "summary": summary, "traceback": text, "node": node})
    pickled = b""
    with suppress(Exception):  # The submitter then has only the text.
        pickled = _pickle_exception(error)
    os.ftruncate(result, 0)
    os.lseek(result, 0, os.SEEK_SET)
    _write(result, header.encode() + b"\n", pickled)


class _ExceptionPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Python unpickles an exception by calling its class with `args`, which usually hold only the message.

    If the class takes other arguments, that call fails or garbles the message. Such an exception is pickled like an
    ordinary object instead, so that its `__init__` is not called again.
    """

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, BaseException) and not _pickles_well(value):
            # `__newobj__` is pickle's way to say "call only `__new__`".
            return copyreg.__newobj__, (type(value),), vars(value) | {"args": value.args}  # type: ignore[attr-defined]
        return super().reducer_override(value)


def _pickles_well(error: BaseException) -> bool:
    if isinstance(type(error).__reduce__, FunctionType):  # Its author has said how to pickle it.
        return True
    try:
        return str(copy.copy(error)) == str(error)
    except Exception:
        return False


def _pickle_exception(error: BaseException) -> bytes:
    file = io.BytesIO()
    _ExceptionPickler(file).dump(error)
    return file.getvalue()


def _write(descriptor: int, *pieces: bytes) -> None:
    for piece in pieces:
        rest = memoryview(piece)
        while rest:
            rest = rest[os.write(descriptor, rest) :]


def _flush(stream: Any) -> None:
    try:
        stream.flush()
    except Exception:  # The function may have closed or replaced it.
        return
