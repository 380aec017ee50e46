"""Denies device files to a cgroup. A rule can be added at any time, and lasts as long as the cgroup."""

import ctypes
import errno
import os
import platform
import stat
import struct
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

_BPF_CALLS = {"x86_64": 321, "aarch64": 280, "riscv64": 280, "armv7l": 386, "ppc64le": 361}
"""The number of the bpf system call on each architecture. The constants below come from linux/bpf.h."""
_PROG_LOAD, _PROG_ATTACH = 5, 8
_DEVICE_PROGRAM, _DEVICE_HOOK = 15, 6
_ALLOW_MULTI = 2
"""BPF_F_ALLOW_MULTI: every program on the cgroup and above it must allow an access."""
_LOAD_WORD, _AND, _MOVE, _SKIP_IF_NOT, _EXIT = 0x61, 0x57, 0xB7, 0x55, 0x95


class DeviceNumber(NamedTuple):
    is_block: bool
    major: int
    minor: int


def device_numbers(files: Iterable[Path]) -> dict[DeviceNumber, Path]:
    """The numbers of those files that exist and are devices."""
    numbers = {}
    for file in files:
        with suppress(OSError):
            status = file.stat()
            if (is_block := stat.S_ISBLK(status.st_mode)) or stat.S_ISCHR(status.st_mode):
                numbers[DeviceNumber(is_block, os.major(status.st_rdev), os.minor(status.st_rdev))] = file
    return numbers


def deny_by_controller(cgroup: str, devices: Iterable[DeviceNumber]) -> None:
    """Cgroup v1 takes rules as lines of text."""
    with open(f"{cgroup}/devices.deny", "wb", buffering=0) as rules:
        for device in devices:
            rules.write(f"{'b' if device.is_block else 'c'} {device.major}:{device.minor} rwm".encode())


def deny_by_program(cgroup: str, devices: Iterable[DeviceNumber]) -> None:
    """Cgroup v2 takes an eBPF program, which the kernel runs whenever a member opens a device."""
    instructions = _program(devices)
    code, licence = ctypes.create_string_buffer(b"".join(instructions)), ctypes.create_string_buffer(b"")
    where = (ctypes.addressof(code), ctypes.addressof(licence))
    program = _bpf(_PROG_LOAD, struct.pack("=IIQQ", _DEVICE_PROGRAM, len(instructions), *where))
    with ExitStack() as descriptors:
        descriptors.callback(os.close, program)
        folder = os.open(cgroup, os.O_RDONLY | os.O_DIRECTORY)
        descriptors.callback(os.close, folder)
        _bpf(_PROG_ATTACH, struct.pack("=IIII", folder, program, _DEVICE_HOOK, _ALLOW_MULTI))


def _program(denied: Iterable[DeviceNumber]) -> list[bytes]:
    """An eBPF program that returns 0 (deny) for these devices, and 1 (allow) for all others.

    Register 1 points to three words: the kind of access and of device, the major number, and the minor number. They are
    loaded into registers 2 to 4. For each device, three comparisons each skip its `exit` if they fail.
    """
    program = [_instruction(_LOAD_WORD, 2 + word, source=1, offset=4 * word) for word in range(3)]
    program += [_instruction(_AND, 2, value=0xFFFF), _instruction(_MOVE, 0, value=0)]
    for device in denied:
        words = (1 if device.is_block else 2, device.major, device.minor)
        program += [_instruction(_SKIP_IF_NOT, 2 + at, offset=3 - at, value=word) for at, word in enumerate(words)]
        program.append(_instruction(_EXIT))
    return [*program, _instruction(_MOVE, 0, value=1), _instruction(_EXIT)]


def _instruction(operation: int, target: int = 0, source: int = 0, offset: int = 0, value: int = 0) -> bytes:
    return struct.pack("<BBhi", operation, source << 4 | target, offset, value)


def _bpf(command: int, attributes: bytes) -> int:
    if (call := _BPF_CALLS.get(platform.machine())) is None:
        raise OSError(errno.ENOSYS, f"the number of the bpf system call on {platform.machine()} is not known")
    arguments = (ctypes.c_long(call), ctypes.c_long(command), attributes, ctypes.c_long(len(attributes)))
    result: int = ctypes.CDLL(None, use_errno=True).syscall(*arguments)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"bpf: {os.strerror(ctypes.get_errno())}")
    return result
