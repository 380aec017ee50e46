"""The process that is one loaded region of a simulated FPGA.

It is an emulated region whose instances start a simulator for each connection. It keeps the worker's user, so that it
can start each simulator as a user with fewer rights. It runs none of the design's code itself.

Its *orders* are the JSON with which the driver starts it. They name the design, and its *confinement*: the Unix user
and the memory limit of each simulator.
"""

import os
import socket
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from refab_common.system.folders import remove_tree
from refab_devices import emulated_region
from refab_devices.emulated_client import DesignError, error_file
from refab_devices.emulated_region import InstanceServer, RegionServer, has_hung_up, receive
from refab_devices.hdl.confinement import Confinement
from refab_devices.hdl.simulation import Design, Simulation


class SimulatedInstance(InstanceServer):
    """An instance that passes each connection's input through a new simulation of the design."""

    def compute(self, connection: socket.socket) -> Iterator[bytes]:
        error_file(self.address).unlink(missing_ok=True)
        simulation = Simulation(Design(**self._orders["design"]), Confinement(**self._orders["confinement"]))
        feeder = threading.Thread(target=simulation.feed, args=(receive(connection),), daemon=True)
        try:
            # Waiting for the first byte also ensures that a failure resets the connection; `receive` says how.
            if not connection.recv(1, socket.MSG_PEEK):
                raise DesignError("a simulated design needs at least one byte, as AXI4-Stream has no empty packet")
            with simulation:
                feeder.start()
                yield from simulation.output(is_abandoned=lambda: has_hung_up(connection))
        except OSError as error:
            if not has_hung_up(connection):
                self._explain(str(error) if isinstance(error, DesignError) else f"the simulation failed: {error}")
            raise
        finally:
            if feeder.is_alive():
                # This wakes the feeder. It also fails the caller's writes, so the reason had to be written first.
                connection.shutdown(socket.SHUT_RD)
                feeder.join()

    def _explain(self, reason: str) -> None:
        """Writes the error file. Only the socket's owner may read it, since it can quote that user's data."""
        with suppress(OSError), error_file(self.address).open("w") as file:
            os.fchown(file.fileno(), os.stat(self.address).st_uid, -1)
            file.write(f"{reason}\n")


class SimulatedRegion(RegionServer):
    """A region whose instances all run one design."""

    instance_class = SimulatedInstance
    accepts_loads = False

    def __init__(self, orders: dict[str, Any]) -> None:
        super().__init__(orders)
        self._design_folder = os.path.dirname(orders["design"]["folder"])

    def remove_files(self) -> None:
        super().remove_files()
        for instance in self.instances.values():
            error_file(instance.address).unlink(missing_ok=True)
        remove_tree(self._design_folder)


if __name__ == "__main__":
    emulated_region.main(SimulatedRegion)
