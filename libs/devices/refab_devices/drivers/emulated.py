"""Drives an emulated FPGA, in which each loaded region is a process and each function instance is a Unix socket."""

import fcntl
import json
import os
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from refab_common.contracts.cluster import DeviceConfig
from refab_common.contracts.resources import Image
from refab_common.system.secret_variables import without_secrets
from refab_common.system.sockets import remove_socket_folder, socket_folder
from refab_common.units import format_duration
from refab_devices import emulated_client, emulated_region
from refab_devices.driver import DeviceError, Driver
from refab_devices.tool_lock import retry_while_locked

REGION_TIMEOUT_SECONDS = 10.0


class EmulatedDriver(Driver):
    """The driver of an emulated FPGA. It starts and stops one process of `emulated_region` for each region.

    The processes outlive the worker, as an image on real hardware does. Each holds a lock on a file for as long as it
    lives, so that no pid needs to be remembered. The device's settings can make loads slow, fail or hang.

    A process gets its *orders* as JSON: the identity of its image, and the function to serve on each socket.
    """

    most_regions = 64
    _kind = "emulated"
    _python_arguments: tuple[str, ...] = ("-I", "-S", emulated_region.__file__)
    """The arguments with which Python starts a region's process."""

    def __init__(self, config: DeviceConfig, folder: Path) -> None:
        super().__init__(config, folder.resolve())
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._children: dict[int, subprocess.Popen[bytes]] = {}
        self._region_locks: defaultdict[int, threading.RLock] = defaultdict(threading.RLock)
        self._counter_lock = threading.Lock()
        self._closed = threading.Event()

    def load(self, region: int, image: Image, file: Path | None) -> None:
        started = time.monotonic()
        with self._stopped_and_locked(region) as lock:
            seconds, failure = self._configured_outcome(image)
            self._closed.wait(started + seconds - time.monotonic())
            if failure and not self._closed.is_set():
                raise DeviceError(f"{self._name(region)} failed to load {image.name}, {failure}")
            self._start(region, self._orders(region, image), lock)

    def preload(self, region: int, image: Image, file: Path | None) -> None:
        if not self.holds(region, image):
            with self._stopped_and_locked(region) as lock:
                self._start(region, self._orders(region, image), lock)

    def identity(self, region: int) -> str | None:
        answer = self._ask(region, emulated_region.IDENTIFY)
        return None if answer in ("", emulated_region.BLANK) else answer

    def identity_of(self, image: Image) -> str:
        return emulated_client.identity_of(image.name, image.type, image.functions, image.file)

    def health(self, region: int) -> str | None:
        """Reports the text of the file `REGION.broken` or `REGION.stuck` in the device's folder, if there is one."""
        for kind in ("broken", "stuck"):
            with suppress(FileNotFoundError):
                return (self.folder / f"{region}.{kind}").read_text(errors="replace").strip() or f"it is {kind}"
        return None

    def reset(self, region: int) -> None:
        with self._stopped_and_locked(region):
            (self.folder / f"{region}.stuck").unlink(missing_ok=True)

    def address(self, region: int, function: str | None = None, instance: int = 0) -> str:
        if function is not None:
            return emulated_client.instance_address(self._control(region), function, instance)
        # A blank region needs a process too, to take the job's own load. A load under way will bring one.
        if self._region_locks[region].acquire(blocking=False):
            try:
                if not self._ask(region, emulated_region.IDENTIFY):
                    with self._stopped_and_locked(region) as lock:
                        self._start(region, self._orders(region, None), lock)
            finally:
                self._region_locks[region].release()
        return self._control(region)

    def close(self) -> None:
        self._closed.set()
        # The folder also knows of regions that an earlier worker had and this one's cluster file lacks.
        for region in {*self._region_locks, *(int(path.stem) for path in self.folder.glob("*.lock"))}:
            with self._region_locks[region]:
                self._stop(region)
        remove_socket_folder(self.folder)

    @cached_property
    def _sockets(self) -> Path:
        return socket_folder(self.folder)

    def sockets(self, region: int) -> list[str]:
        """Returns all the sockets that a job with the whole region may use."""
        return [str(path) for path in self._sockets.glob(f"{region}-*")]

    def _control(self, region: int) -> str:
        """The path of the socket on which the region's process answers the driver."""
        return str(self._sockets / f"{region}-control")

    def _name(self, region: int) -> str:
        return f"region {region} of {self._kind} device {self.config.name}"

    @contextmanager
    def _stopped_and_locked(self, region: int) -> Iterator[BinaryIO]:
        """Stops the region's process, and yields the lock that the next process will inherit."""
        if not 0 <= region < self.config.regions:
            raise DeviceError(f"there is no {self._name(region)}")
        try:
            with self._region_locks[region], (self.folder / f"{region}.lock").open("ab") as lock:
                # This may take several tries, since a killed worker can leave a process that is not listening yet.
                for attempt in retry_while_locked(REGION_TIMEOUT_SECONDS):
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

    def _orders(self, region: int, image: Image | None) -> dict[str, Any]:
        """Returns what a region's process must be told in order to serve the image, or to be blank."""
        identity, functions = (self.identity_of(image), image.functions) if image else (emulated_region.BLANK, {})
        return emulated_client.orders_for(self._control(region), identity, functions)

    def _start(self, region: int, orders: dict[str, Any], lock: BinaryIO) -> None:
        if self._closed.is_set():
            raise DeviceError(f"{self._name(region)} was not loaded, because its worker is stopping")
        socket_folder(self.folder, passable=not os.getuid())  # Whatever cleans /tmp may have removed it.
        orders = {"lock": lock.name, "control": self._control(region), **orders}
        child = subprocess.Popen(
            [sys.executable, *self._python_arguments, lock.name],  # The last word names it in `ps`.
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[lock.fileno()],
            cwd="/",
            env=without_secrets(),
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
        if self._ask(region, emulated_region.IDENTIFY) != orders["identity"]:
            self._stop(region)
            cause = output.rpartition("\n")[2] or "it gave no answer"
            raise DeviceError(f"the process for {self._name(region)} did not start: {cause}")

    def _stop(self, region: int) -> None:
        if child := self._children.pop(region, None):
            # A child's pid is not reused before it is reaped. An earlier worker's process can only be asked to stop.
            child.kill()
            child.wait()
        else:
            self._ask(region, emulated_region.STOP)

    def _ask(self, region: int, question: bytes) -> str:
        """Sends a request to the region's process.

        The answer is empty if there is no process, or if it exits on STOP.
        """
        try:
            return emulated_client.call(self._control(region), question, REGION_TIMEOUT_SECONDS).decode()
        except ConnectionError:
            return ""

    def _configured_outcome(self, image: Image) -> tuple[float, str | None]:
        """Returns how long this load takes, and why it then fails if the device's settings say that it does."""
        config = self.config
        if config.load_time > config.load_timeout or self._is_among_first("hung-loads", config.hang_loads):
            return config.load_timeout, f"which did not end within {format_duration(config.load_timeout)}"
        if image.name in config.reject_images:
            return config.load_time, "as its reject_images setting asks"
        if self._is_among_first("failed-loads", config.fail_loads):
            return config.load_time, "as its fail_loads setting asks"
        return config.load_time, None

    def _is_among_first(self, counter_name: str, count: int) -> bool:
        """Counts a load, and says whether it is one of the first `count`.

        The counter is the length of a file, which a crash cannot leave half written.
        """
        with self._counter_lock, (self.folder / counter_name).open("ab") as counter:
            among = counter.tell() < count
            if among:
                counter.write(b"x")
            return among
