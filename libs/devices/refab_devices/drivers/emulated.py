"""An emulated FPGA: each loaded region is a process, and each function instance a Unix socket that computes."""

import fcntl
import hashlib
import json
import socket
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_exponential

from refab_common.contracts.cluster import DeviceConfig
from refab_common.contracts.resources import Image
from refab_common.sockets import remove_socket_folder, socket_folder
from refab_devices.driver import DeviceError, Driver
from refab_devices.drivers import emulated_region

PATIENCE_SECONDS = 10.0


class EmulatedDriver(Driver):
    """A region's process holds a lock on a file for as long as it lives, so that no pid needs to be remembered."""

    def __init__(self, config: DeviceConfig, folder: Path) -> None:
        super().__init__(config, folder.resolve())
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._children: dict[int, subprocess.Popen[bytes]] = {}
        self._changing: defaultdict[int, threading.Lock] = defaultdict(threading.Lock)
        self._counting = threading.Lock()
        self._closed = threading.Event()

    def load(self, region: int, image: Image, file: Path | None) -> None:
        ready_at = time.monotonic() + self.config.load_time
        with self._blanked(region) as lock:
            fails = self._take_failure()
            self._closed.wait(ready_at - time.monotonic())
            if fails:
                raise DeviceError(f"{self._name(region)} failed to load {image.name}, as its fail_loads setting asks")
            self._start(region, image, lock)

    def preload(self, region: int, image: Image, file: Path | None) -> None:
        if not self.holds(region, image):
            with self._blanked(region) as lock:
                self._start(region, image, lock)

    def holds(self, region: int, image: Image) -> bool:
        return self._ask(region, emulated_region.IDENTIFY) == _identity(image).encode()

    def address(self, region: int, function: str, instance: int) -> str:
        short = function if len(function) <= 32 else f"{function[:16]}~{_digest(function)[:16]}"
        return str(self._sockets / f"{region}-{short}-{instance}")

    def close(self) -> None:
        self._closed.set()
        # The folder also knows of regions that an earlier worker had and this one's cluster file lacks.
        for region in {*self._changing, *(int(path.stem) for path in self.folder.glob("*.lock"))}:
            with self._changing[region]:
                self._stop(region)
        remove_socket_folder(self.folder)

    @cached_property
    def _sockets(self) -> Path:
        return socket_folder(self.folder)

    def _control(self, region: int) -> str:
        return str(self._sockets / f"{region}-control")

    def _name(self, region: int) -> str:
        return f"region {region} of emulated device {self.config.name}"

    @contextmanager
    def _blanked(self, region: int) -> Iterator[BinaryIO]:
        """End what the region runs, and give its lock."""
        if not 0 <= region < self.config.regions:
            raise DeviceError(f"there is no {self._name(region)}")
        try:
            with self._changing[region], (self.folder / f"{region}.lock").open("ab") as lock:
                # More than one try, since a killed worker can leave a process that is not listening yet.
                for attempt in Retrying(
                    retry=retry_if_exception_type(BlockingIOError),
                    wait=wait_exponential(0.002, max=0.2),
                    stop=stop_after_delay(PATIENCE_SECONDS),
                    reraise=True,
                ):
                    with attempt:
                        self._stop(region)
                        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                for stale in self._sockets.glob(f"{region}-*"):
                    stale.unlink(missing_ok=True)
                yield lock
        except BlockingIOError:
            raise DeviceError(f"{self._name(region)} hangs; end the process that holds {lock.name}") from None
        except OSError as error:
            raise DeviceError(f"{self._name(region)} cannot be loaded: {error}") from error

    def _start(self, region: int, image: Image, lock: BinaryIO) -> None:
        if self._closed.is_set():
            raise DeviceError(f"{self._name(region)} was not loaded, because its worker is stopping")
        socket_folder(self.folder)  # Whatever cleans /tmp may have removed it.
        orders = {
            "identity": _identity(image),
            "lock": lock.name,
            "control": self._control(region),
            "instances": {
                self.address(region, function, instance): function
                for function, count in image.functions.items()
                for instance in range(count)
            },
        }
        child = subprocess.Popen(
            [sys.executable, "-I", "-S", emulated_region.__file__, lock.name],  # The last word names it in `ps`.
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[lock.fileno()],
            cwd="/",
            start_new_session=True,
        )
        self._children[region] = child
        threading.Thread(target=child.wait, daemon=True).start()  # No zombie, even if it ends by itself.
        assert child.stdin
        assert child.stdout
        with child.stdout:
            with child.stdin:
                child.stdin.write(json.dumps(orders).encode())
            output = child.stdout.read().decode(errors="replace").strip()
        if not self.holds(region, image):
            self._stop(region)
            cause = output.rpartition("\n")[2] or "it gave no answer"
            raise DeviceError(f"the process for {self._name(region)} did not start: {cause}")

    def _stop(self, region: int) -> None:
        if child := self._children.pop(region, None):
            child.kill()  # Safe for a child, whose pid is not reused before it is reaped. Others can only be asked.
            child.wait()
        else:
            self._ask(region, emulated_region.STOP)

    def _ask(self, region: int, question: bytes) -> bytes:
        """Empty if no process answers. The answer to STOP is the end of the connection, as the process exits."""
        try:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.settimeout(PATIENCE_SECONDS)
                connection.connect(self._control(region))
                connection.sendall(question)
                return connection.recv(1024)
        except OSError:
            return b""

    def _take_failure(self) -> bool:
        """Whether this load is to fail. The tally is a file's length, which a crash cannot leave half written."""
        with self._counting, (self.folder / "failed-loads").open("ab") as tally:
            fails = tally.tell() < self.config.fail_loads
            if fails:
                tally.write(b"x")
            return fails


def _identity(image: Image) -> str:
    return _digest(json.dumps([image.name, image.type, image.functions, image.file], sort_keys=True))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
