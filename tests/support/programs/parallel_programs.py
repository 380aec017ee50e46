"""Real MPI libraries from Debian and conda-forge, and a build of PyTorch for the CPU."""

import os
import sysconfig
from typing import NamedTuple

from refab_ops.programs.system_packages import unpack_package, user_cache
from support.programs.tools import installed_once

MPIS = ("mpich-conda", "mpich-debian", "openmpi-conda", "openmpi-debian")


class Mpi(NamedTuple):
    mpirun: str
    compiler_options: list[str]
    variables: dict[str, str]


def _from_conda_forge(name, *packages):
    return installed_once(name, ["micromamba", "create", "-qy", "-p", None, "-c", "conda-forge", *packages]).parent


def fetch_pytorch():
    """Returns the folder with its `python` and `torchrun`."""
    return _from_conda_forge("pytorch-cpu", "pytorch-cpu", "python=3.12") / "bin"


def fetch_mpi(name):
    kind, source = name.split("-")
    variables = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    if source == "conda":
        root = _from_conda_forge(kind, kind)
        return Mpi(
            f"{root}/bin/mpirun", [f"-I{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-lmpi"], variables
        )
    root = unpack_package(f"lib{kind}-dev", user_cache())
    machine = sysconfig.get_config_var("MULTIARCH")
    libraries = f"{root}/usr/lib/{machine}"
    # Debian's packages are unpacked and not installed, so they must be told where their files are.
    variables |= {"LD_LIBRARY_PATH": libraries, "OPAL_DESTDIR": str(root), "PMIX_DESTDIR": str(root)}
    variables["PATH"] = f"{root}/usr/bin:{os.environ['PATH']}"
    if kind == "mpich":
        options = [f"-I{root}/usr/include/{machine}/mpich", f"{libraries}/libmpich.so.12"]
    else:
        options = [f"-I{libraries}/openmpi/include", f"{libraries}/libmpi.so.40"]
    return Mpi(f"{root}/usr/bin/mpirun.{kind}", [*options, f"-Wl,-rpath-link,{libraries}"], variables)
