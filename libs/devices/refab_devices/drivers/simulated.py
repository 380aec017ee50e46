"""Drives a simulated FPGA, which runs a user's own Verilog design behind the same sockets as an emulated one."""

import os
import pwd
import shutil
from pathlib import Path

from pydantic import Field

from refab_common.contracts.base import Duration, Size, UserModel
from refab_common.contracts.cluster import DEFAULT_LOAD_TIMEOUT, DeviceConfig
from refab_common.contracts.resources import Image
from refab_common.errors import BadInput
from refab_common.system.folders import remove_tree
from refab_common.system.sockets import socket_folder
from refab_common.units import GIB, MIB
from refab_devices.driver import DeviceError, Driver
from refab_devices.drivers import simulated_region
from refab_devices.drivers.emulated import EmulatedDriver
from refab_devices.hdl import confinement
from refab_devices.hdl.confinement import Confinement
from refab_devices.hdl.simulation import Design
from refab_devices.hdl.unpacking import ICARUS_PROGRAMS, ICE40_PROGRAMS, unpack_image
from refab_devices.images import verify_checksum


class SimulatedOptions(UserModel):
    """The user that runs a device's designs, and the limits on each simulation."""

    user: str = "nobody"
    """The Unix user that runs the designs when the worker is root."""
    memory: Size = Field(default=2 * GIB, ge=256 * MIB)
    """The address space that one simulator may use."""
    max_idle_cycles: int = Field(default=100_000, ge=100, lt=2**63)
    """A design hangs if it takes no input and gives no output for this many clock cycles."""
    max_output_without_input: Size = MIB
    """A design's output is taken to be endless if it gives more than this without taking any input."""
    hang_timeout: Duration = Field(default=30.0, gt=0)
    """A design hangs if its simulator needs longer than this for 256 clock cycles."""


class SimulatedDriver(EmulatedDriver):
    """The driver that runs the design in an image's file, in a simulator that is started anew for each connection.

    Regions, their processes and their sockets work as in the emulated driver. A load also unpacks the image into a
    folder beside the sockets, because the simulator's user cannot reach the worker's own folders.

    A `Confinement` is the Unix user and the memory limit with which a design runs. The *orders* are the JSON that tells
    a region's process what to serve.
    """

    Options = SimulatedOptions
    _kind = "simulated"
    _python_arguments = ("-m", simulated_region.__name__)

    def __init__(self, config: DeviceConfig, folder: Path) -> None:
        super().__init__(config, folder)
        self._options = SimulatedOptions.model_validate(config.options)

    @classmethod
    def versions(cls, timeout: float = DEFAULT_LOAD_TIMEOUT) -> dict[str, str]:
        """Says where each program is. A missing one is no error, since each kind of image needs only some."""
        programs = ICARUS_PROGRAMS | ICE40_PROGRAMS | confinement.PROGRAMS
        return {name: shutil.which(name) or f"missing (install {package})" for name, package in programs.items()}

    def load(self, region: int, image: Image, file: Path | None) -> None:
        confined = self._confinement()
        with self._stopped_and_locked(region) as lock:
            try:
                design = self._unpack(region, image, file, confined)
            except BadInput as error:
                message = f"{self._name(region)} cannot load {image.name}: {error}"
                raise DeviceError(message, blames_image=True) from None
            orders = self._orders(region, image) | {"design": design._asdict(), "confinement": confined._asdict()}
            orders["instances"][self.address(region)] = image.name
            self._start(region, orders, lock)

    preload = Driver.preload  # The emulated driver's version would not unpack the image.

    def address(self, region: int, function: str | None = None, instance: int = 0) -> str:
        """The address of the whole region is one more instance, so an image that names no functions can be used."""
        if function is None:
            return str(self._sockets / f"{region}-design")
        return super().address(region, function, instance)

    def sockets(self, region: int) -> list[str]:
        return [path for path in super().sockets(region) if path != self._control(region) and Path(path).is_socket()]

    def _confinement(self) -> Confinement:
        if os.getuid():
            return Confinement(os.getuid(), os.getgid(), self._options.memory)
        advice = f"set the option `user` of device {self.config.name} to an account without rights"
        try:
            account = pwd.getpwnam(self._options.user)
        except (KeyError, ValueError):
            raise DeviceError(f"there is no Unix user {self._options.user} to run designs; {advice}") from None
        if account.pw_uid == 0 or account.pw_gid == 0:
            raise DeviceError(f"a design is never simulated as root or in root's group; {advice}")
        return Confinement(account.pw_uid, account.pw_gid, self._options.memory)

    def _unpack(self, region: int, image: Image, file: Path | None, confined: Confinement) -> Design:
        if file is None:
            raise BadInput("it has no file; give it a `build` or a `file`")
        verify_checksum(file, image)
        # The parent also holds each simulator's working folder.
        parent = socket_folder(self.folder, passable=not os.getuid()) / f"design-{region}"
        remove_tree(parent)
        folder = parent / "files"
        folder.mkdir(mode=0o700, parents=True)
        parent.chmod(0o711)
        options = self._options
        command = unpack_image(file, folder, confined, self.config.load_timeout)
        return Design(
            command, str(folder), options.max_idle_cycles, options.max_output_without_input, options.hang_timeout
        )
