"""Tells a job which devices it was given, and calls their FPGA functions.

A short job may do little else, so this module imports neither the contracts nor the HTTP client.
"""

import json
import os
import stat
from typing import NamedTuple

from refab_common.errors import BadInput, RefabError


class DeviceError(RefabError):
    """An FPGA function gave no result, because its design failed, its instance is busy, or its region has changed."""

    code = "device-error"


class JobDevice(NamedTuple):
    """One instance of an FPGA function, one whole FPGA region, or one GPU that this job may use."""

    device: str
    """The device's name on this node, such as `fpga0`."""
    region: int | None
    function: str | None
    instance: int | None
    address: str
    """The socket of an emulated or simulated device, or the name by which a real card's own software knows it."""
    model: str | None = None
    share: float | None = None
    """This and `model` are set only for a GPU."""

    def call(self, data: bytes, timeout: float | None = None) -> bytes:
        """Sends the data through this emulated or simulated instance, which serves one caller at a time.

        Returns the result. `timeout` is the most seconds that sending the data, or a pause in the result, may take.
        """
        from refab_devices import emulated_client  # A job that only lists its devices does not need it.

        if not _may_be_socket(self.address):
            raise BadInput(
                f"{self.device} is a real card, and Refab can call only emulated and simulated functions; "
                f"open its address {self.address} with the card's own software, such as XRT, OPAE or CUDA"
            )
        if self.function is None and self.address.endswith("control"):
            raise BadInput(
                f"this job has a whole region of {self.device}, and no single function; submit it with "
                "--function NAME, or find the region's instances with refab_devices.emulated_client"
            )
        try:
            return emulated_client.call(self.address, data, timeout)
        except ConnectionError as error:
            cause = f"no result within {timeout} s" if isinstance(error.__cause__, TimeoutError) else error
            raise DeviceError(f"{self.function or 'the design'} on {self.device}: {cause}") from None


def job_devices() -> list[JobDevice]:
    """Returns the devices of the job in which this process runs. The list is empty if the job asked for none."""
    if "REFAB_DEVICES" not in os.environ:
        raise BadInput(
            "this program is not running in a Refab job, since REFAB_DEVICES is not set; "
            "start it with `refab run --function NAME -- COMMAND`"
        )
    try:
        entries = json.loads(os.environ["REFAB_DEVICES"])
        # A newer worker may add keys.
        return [JobDevice(**{key: one[key] for key in JobDevice._fields if key in one}) for one in entries]
    except (ValueError, TypeError):
        raise BadInput("REFAB_DEVICES is not a list of devices; leave it as the worker has set it") from None


def call_function(name: str, data: bytes, timeout: float | None = None) -> bytes:
    """Sends the data through this job's first instance of an FPGA function, and returns the result."""
    devices = job_devices()
    for device in devices:
        if device.function == name:
            return device.call(data, timeout)
    functions = sorted({device.function for device in devices if device.function})
    given = f"only {', '.join(functions)}" if functions else "no FPGA function"
    raise BadInput(f"this job did not ask for {name}, and has {given}; submit it with --function {name}")


def _may_be_socket(address: str) -> bool:
    try:
        return os.path.isabs(address) and stat.S_ISSOCK(os.stat(address).st_mode)
    except OSError:
        return True  # The socket is gone, which the call itself explains.
