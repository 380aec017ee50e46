"""PostgreSQL's programs: the machine's own, else unpacked into a cache."""

import shutil
import subprocess
from pathlib import Path

from refab_common.system.file_locks import locked
from refab_ops.programs.system_packages import unpack_package
from support.programs.debian_packages import library_variables, package_cache

_DEBIAN_INITDB = "usr/lib/postgresql/*/bin/initdb"


def find_postgres() -> tuple[Path, dict[str, str]]:
    """Return the folder of `initdb` and `postgres`, and the variables that they need."""
    if initdb := max(Path("/").glob(_DEBIAN_INITDB), default=None) or shutil.which("initdb"):
        return Path(initdb).resolve().parent, {}
    cache = package_cache()
    if shutil.which("apt-get"):
        root = unpack_package("postgresql", cache)
        return max(root.glob(_DEBIAN_INITDB)).parent, library_variables(root)
    if shutil.which("micromamba"):
        return _from_conda_forge(cache) / "bin", {}
    raise RuntimeError("the tests need PostgreSQL: put its initdb on the PATH, or start a Docker engine")


def _from_conda_forge(cache: Path) -> Path:
    prefix = cache / "postgresql-conda"
    cache.mkdir(parents=True, exist_ok=True)
    with locked(cache / "postgresql-conda.lock"):
        if not (prefix / "complete").exists():
            shutil.rmtree(prefix, ignore_errors=True)
            subprocess.run(["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", "postgresql"], check=True)
            (prefix / "complete").touch()
    return prefix
