"""Pickles a function and the arguments of its calls into files, for `runner.py` to read on a node.

A *row* is the arguments of one call of the function, and a job has one row or a chunk of them. Consecutive jobs form a
*group*, which shares one file named `calls`. A large value has a file of its own, named by its digest, and so is stored
once however many calls use it. A node fetches only the files of the groups whose jobs it runs.
"""

import io
import marshal
import pickle
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from refab.futures.modules import imports_in, is_installed
from refab.futures.runner import Pickled
from refab_common.contracts.files import Entry
from refab_common.contracts.jobs.python_call import MOST_FILES_OF_A_CALL, CallFile
from refab_common.units import KIB, MIB

LARGE_VALUE_BYTES = 64 * KIB
GROUP_BYTES = MIB
"""A group ends once its jobs have brought this much that no earlier group has."""
GROUP_FILES = MOST_FILES_OF_A_CALL // 4
"""A group also ends once it has this many files. No pickle adds more than as many again."""

Row = tuple[Sequence[object], dict[str, object]]
Place = tuple[int, int | str]
"""A row's number, and an argument's position or keyword."""
Store = Callable[[bytes | memoryview], str]
"""Puts content in the file store unless it is there, and returns its digest."""

sent_classes: weakref.WeakSet[type] = weakref.WeakSet()
"""The classes whose definitions this process has pickled, such as those of a script or a notebook."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that also notes which modules its pickle needs."""

    modules: dict[str, None]

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, CodeType):  # cloudpickle would drop the name of its file, which a traceback needs.
            return marshal.loads, (marshal.dumps(value),)
        reduced = super().reducer_override(value)
        is_by_name = reduced is NotImplemented and isinstance(value, FunctionType | BuiltinFunctionType | type)
        if isinstance(value, ModuleType):
            self.modules[value.__name__] = None
        elif is_by_name and isinstance(value.__module__, str):
            self.modules[value.__module__] = None
        elif isinstance(value, type):
            sent_classes.add(value)
        if isinstance(value, FunctionType) and not is_installed(value.__code__.co_filename):
            self.modules.update(dict.fromkeys(imports_in(value.__code__)))
        return reduced


class CallPickler:
    """The pickler of one job's or array's calls. It knows large values by identity, so it must not be used again."""

    def __init__(self, store: Store, preload: bool | Sequence[str]) -> None:
        self._store = store
        self._preload = preload
        self.modules: dict[str, None] = {}
        """The modules that the calls need, in the order in which they were met."""
        self._sizes: dict[str, int] = {}
        """The size of each stored file, by its digest."""
        self._new_bytes = 0
        # Each of these also holds the object, so that no other can get its id.
        self._large_buffers: dict[int, tuple[object, str]] = {}
        self._large_arguments: dict[int, tuple[object, Pickled]] = {}

    def entries(self, function: object, jobs: Sequence[Sequence[Row]], is_chunked: bool) -> Iterator[Entry]:
        """Stores the files, and yields their entries for the listing."""
        pickled_function = self._stored_if_large(self._pickle(function))
        first = 0
        calls = []
        files = set(_files_of(pickled_function))
        for index, rows in enumerate(jobs):
            pickled, large = self._pickle_rows(rows)
            calls.append((pickled, large))
            files.update(_files_of(pickled), *(_files_of(value) for value, _ in large))
            self._new_bytes += len(pickled[0])
            is_full = self._new_bytes >= GROUP_BYTES or len(files) >= GROUP_FILES + len(_files_of(pickled_function))
            if is_full or index == len(jobs) - 1:
                group = {"function": pickled_function, "first": first, "calls": calls, "is_chunked": is_chunked}
                digest = self._store_file(pickle.dumps(group | {"preload": self._modules_to_preload()}))
                for name, stored in {"calls": digest, **{one: one for one in sorted(files)}}.items():
                    yield Entry(path=str(CallFile(first, index, name)), digest=stored, size=self._sizes[stored])
                first = index + 1
                calls = []
                files = set(_files_of(pickled_function))
                self._new_bytes = 0

    def _modules_to_preload(self) -> list[str]:
        if self._preload is False:
            return []
        named = [] if self._preload is True else self._preload
        return [*named, *(name for name in self.modules if name != "__main__")]

    def _pickle_rows(self, rows: Sequence[Row]) -> tuple[Pickled, list[tuple[Pickled, list[Place]]]]:
        """Returns the rows without their large arguments, and each of those with the places where it belongs."""
        rest, places = self._without_large_arguments(rows)
        pickled = self._pickle(rest)
        if len(pickled[0]) >= LARGE_VALUE_BYTES:
            for _, value in _arguments(rest):
                if id(value) not in self._large_arguments and len((own := self._pickle(value))[0]) >= LARGE_VALUE_BYTES:
                    self._large_arguments[id(value)] = (value, self._stored_if_large(own))
            rest, places = self._without_large_arguments(rows)
            pickled = self._pickle(rest)
        return pickled, [(self._large_arguments[key][1], found) for key, found in places.items()]

    def _without_large_arguments(self, rows: Sequence[Row]) -> tuple[list[Any], dict[int, list[Place]]]:
        rest: list[Any] = [(list(args), dict(kwargs)) for args, kwargs in rows]
        places: dict[int, list[Place]] = {}
        room = GROUP_FILES
        for (row, key), value in _arguments(rows) if self._large_arguments else ():
            if large := self._large_arguments.get(id(value)):
                needed = 0 if id(value) in places else len(_files_of(large[1]))
                if needed <= room:
                    room -= needed
                    places.setdefault(id(value), []).append((row, key))
                    args, kwargs = rest[row]
                    (kwargs if isinstance(key, str) else args)[key] = None
        return rest, places

    def _pickle(self, value: object) -> Pickled:
        """Large buffers, such as those of NumPy's arrays, get files of their own at any depth of the value."""
        buffers: list[str] = []

        def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            content = buffer.raw()
            if content.nbytes < LARGE_VALUE_BYTES or len(buffers) >= GROUP_FILES - 2:
                return True
            owner: Any = memoryview(buffer).obj
            if memoryview(owner).nbytes != content.nbytes:  # Other slices of that object have other content.
                owner = buffer
            if id(owner) not in self._large_buffers:
                self._large_buffers[id(owner)] = (owner, self._store_file(content))
            buffers.append(self._large_buffers[id(owner)][1])
            return False

        file = io.BytesIO()
        pickler = _Pickler(file, protocol=5, buffer_callback=stays_in_pickle)
        pickler.modules = self.modules
        pickler.dump(value)
        return file.getvalue(), buffers

    def _stored_if_large(self, pickled: Pickled) -> Pickled:
        data, buffers = pickled
        if isinstance(data, bytes) and len(data) >= LARGE_VALUE_BYTES:
            return self._store_file(data), buffers
        return pickled

    def _store_file(self, content: bytes | memoryview) -> str:
        if (digest := self._store(content)) not in self._sizes:
            self._sizes[digest] = len(content)
            self._new_bytes += len(content)
        return digest


def _arguments(rows: Sequence[Row]) -> Iterator[tuple[Place, object]]:
    for row, (args, kwargs) in enumerate(rows):
        yield from (((row, position), value) for position, value in enumerate(args))
        yield from (((row, keyword), value) for keyword, value in kwargs.items())


def _files_of(pickled: Pickled) -> list[str]:
    data, buffers = pickled
    return [data, *buffers] if isinstance(data, str) else buffers
