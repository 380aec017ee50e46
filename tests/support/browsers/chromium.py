"""Starts a headless Chromium: the machine's own, or else one that is unpacked from Debian's packages."""

import os
import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from refab_common.system.atomic_files import write_atomically
from refab_ops.programs.system_packages import unpack_package
from support.programs.debian_packages import library_variables, package_cache
from support.selection import require_servers

NAMES = ("chromium", "chromium-browser", "google-chrome")
TIMEOUT_MS = 60_000


@contextmanager
def chromium():
    require_servers("Chromium")
    program, variables = _find_chromium()
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, env=os.environ | variables)


def _find_chromium():
    """Returns the program, and the environment variables that it needs."""
    for name in NAMES:
        if program := shutil.which(name):
            return program, {}
    assert shutil.which("apt-get"), "the dashboard's tests need Chromium on the PATH"
    root = unpack_package("chromium-headless-shell", package_cache())
    folder = root / "usr/lib/chromium"
    if not (folder / "icudtl.dat").exists():
        # Chromium looks for its data files beside itself, but apt left them out because the machine has their package.
        data = unpack_package("chromium-common", package_cache())
        shutil.copytree(data / "usr/lib/chromium", folder, dirs_exist_ok=True)
    return folder / "chromium-headless-shell", library_variables(root) | font_variables()


def font_variables():
    """Returns the environment variables that give a browser a font. Without one, text counts as invisible."""
    fonts = unpack_package("fonts-dejavu-core", package_cache())
    font_settings = fonts / "fonts.conf"
    write_atomically(font_settings, f"<fontconfig><dir>{fonts}</dir><cachedir>{fonts}/cache</cachedir></fontconfig>\n")
    return {"FONTCONFIG_FILE": str(font_settings)}
