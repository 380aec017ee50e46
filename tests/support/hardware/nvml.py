"""Builds the stand-in for NVIDIA's library, and describes the GPUs and processes that it reports."""

import ctypes
import hashlib
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from refab_common.system.atomic_files import write_atomically
from refab_common.system.file_locks import locked
from refab_common.units import MIB, parse_size
from refab_ops.programs.system_packages import user_cache
from support.programs.debian_packages import find_program

NO_PERMISSION, GPU_IS_LOST, RESET_REQUIRED, VERSION_MISMATCH = 4, 15, 16, 18
LIBRARY = "libnvidia-ml.so.1"


def build_library() -> Path:
    """A machine without a C compiler gets Debian's tcc, which needs no other package."""
    source = Path(__file__).with_name("stand_in_nvml.c")
    folder = user_cache() / f"nvml-{hashlib.sha256(source.read_bytes()).hexdigest()[:12]}"
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder / "lock"):
        if not (folder / LIBRARY).exists():
            compiler = shutil.which("cc") or find_program("tcc")
            options = ["-shared", "-fPIC", "-nostdlib", "-fno-stack-protector", f"-Wl,-soname={LIBRARY}"]
            subprocess.run([compiler, *options, "-o", folder / "draft", source], check=True)
            (folder / "draft").rename(folder / LIBRARY)
    return folder / LIBRARY


@dataclass
class StandInGpu:
    """A card, or a MIG slice if it has a `card`. As in the C file, -1 stands for what is not supported."""

    uuid: str
    name: str
    memory_bytes: int = 16384 * MIB
    capability: str = "8.0"
    bus_id: str = "00000000:01:00.0"
    minor: int = -1
    mig_mode: int = -1
    error: int = 0
    ecc_errors: int = -1
    reserved_bytes: int = 500 * MIB
    card: int = -1
    index: int = 0
    instance: int = -1


class StandInNvml:
    """The state of the stand-in. A process that has the `variables` gets its answers from this."""

    def __init__(self, folder: Path, driver: str = "550.54.15", cuda: int = 12040) -> None:
        self.library = build_library()
        self.path = folder / "nvml-state"
        self.variables = {"STAND_IN_NVML": str(self.path), "LD_LIBRARY_PATH": str(self.library.parent)}
        self.driver = driver
        self.cuda = cuda
        self.start_error = 0
        self.gpus: dict[str, StandInGpu] = {}
        self._processes: dict[int, str] = {}
        self.save()

    def add_card(self, uuid: str, name: str, **facts) -> None:
        index = sum(gpu.card < 0 for gpu in self.gpus.values())
        self.gpus[uuid] = StandInGpu(uuid, name, **{"index": index, "minor": index} | facts)
        self.save()

    def add_slice(self, card: str, uuid: str, profile: str, **facts) -> None:
        row = list(self.gpus).index(card)
        facts = {"index": sum(gpu.card == row for gpu in self.gpus.values()), "reserved_bytes": 0} | facts
        self.gpus[uuid] = StandInGpu(uuid, f"{self.gpus[card].name} MIG {profile}", card=row, **facts)
        self.change(card, mig_mode=1)

    def change(self, uuid: str, **facts) -> None:
        vars(self.gpus[uuid]).update(facts)
        self.save()

    def use(self, uuid, pid, memory, percent=0, kind="compute", reported_pid=None, sample_pid=None, has_memory=True):
        """Has a running process use a GPU until it ends, or until `release`.

        `kind` is `compute`, `graphics`, `mps` or `x` for a process that NVML does not list. `reported_pid` is its id in
        NVML's list, as in a container, and `sample_pid` its id in utilisation samples, where 0 gives it none.
        """
        listed = reported_pid or pid
        numbers = (list(self.gpus).index(uuid), listed, listed if sample_pid is None else sample_pid, pid)
        figures = (int(has_memory), percent, parse_size(memory))
        self._processes[pid] = " ".join(map(str, ("process", kind[0], *numbers, *figures)))
        self.save()

    def release(self, *pids: int) -> None:
        """Without arguments, it releases every process."""
        self._processes = {pid: line for pid, line in self._processes.items() if pids and pid not in pids}
        self.save()

    def save(self) -> None:
        lines = [f"driver {self.driver} {self.cuda} {self.start_error}"]
        for gpu in self.gpus.values():
            place = f"{gpu.uuid} {gpu.bus_id} {gpu.card} {gpu.index} {gpu.minor}"
            state = f"{gpu.capability} {gpu.mig_mode} {gpu.error} {gpu.ecc_errors} {gpu.instance}"
            lines.append(f"gpu {place} {state} {gpu.memory_bytes} {gpu.reserved_bytes} {gpu.name}")
        write_atomically(self.path, "".join(f"{line}\n" for line in (*lines, *self._processes.values())))


@pytest.fixture
def nvml(tmp_path, monkeypatch):
    """The stand-in, loaded into this process. After the test it says that there is no NVIDIA driver."""
    stand_in = StandInNvml(tmp_path)
    ctypes.CDLL(str(stand_in.library))  # The loader then finds it by its name.
    for name, value in stand_in.variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return stand_in
