"""Give pip to a virtual environment whose Python has no ensurepip. The Makefile runs this."""

import subprocess
import sys

from refab_common.errors import RefabError
from refab_ops.programs.system_packages import unpack_package, user_cache

try:
    wheel = max(unpack_package("python3-pip-whl", user_cache()).glob("usr/share/python-wheels/pip-*.whl"))
except (RefabError, OSError) as error:
    sys.exit(
        f"This Python has no ensurepip, and pip could not be fetched: {error}\nInstall python3-venv and try again."
    )
sys.exit(subprocess.call([sys.executable, wheel / "pip", "install", "--quiet", "--no-index", wheel]))
