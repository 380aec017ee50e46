"""Fixtures that build designs with the real HDL tools, and load them onto a simulated device."""

import os
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from refab_common.contracts.cluster import DeviceConfig
from refab_common.contracts.resources import Image
from refab_devices.driver import open_driver
from refab_devices.hdl.recipes import built_in_recipe
from refab_devices.images import checksum


class BuildFailed(Exception):
    pass


def _run_recipe(name, top, sources):
    """Runs the recipe as a job would: with a plain PATH, and not as root. `sources` maps paths to texts."""
    recipe = built_in_recipe(name, list(sources), top)
    user = {"user": "nobody", "group": "nogroup", "extra_groups": []} if os.getuid() == 0 else {}
    with TemporaryDirectory(prefix="refab hdl ", dir="/tmp") as folder:
        os.chmod(folder, 0o777)
        for path, text in sources.items():
            Path(folder, path).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, path).write_text(text)
        before = set(os.listdir(folder))
        done = subprocess.run(
            recipe.command, cwd=folder, env={"PATH": os.environ["PATH"]}, capture_output=True, text=True, **user
        )
        assert set(os.listdir(folder)) - before == (set() if done.returncode else {recipe.output})
        if done.returncode:
            raise BuildFailed(done.stderr)
        return Path(folder, recipe.output).read_bytes()


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """Gives the image file of a design. Each design is built once, because some builds are slow."""
    built = {}

    def build(recipe, top, sources):
        key = (recipe, top, *sources.items())
        if key not in built:
            file = tmp_path_factory.mktemp("image") / "image"
            file.write_bytes(_run_recipe(recipe, top, sources))
            built[key] = file
        return built[key]

    return build


@pytest.fixture
def build_error():
    def build_error(recipe, top, sources):
        with pytest.raises(BuildFailed) as raised:
            _run_recipe(recipe, top, sources)
        return str(raised.value)

    return build_error


@pytest.fixture
def open_device(tmp_path):
    """A second call stands for the device's worker starting again."""
    drivers = []

    def open_device(**options):
        config = DeviceConfig(name="sim0", driver="simulated", type="sim", regions=2, options=options)
        drivers.append(open_driver(config, tmp_path / "device"))
        return drivers[-1]

    yield open_device
    for driver in drivers:
        driver.close()


@pytest.fixture
def load(open_device):
    """Loads an image file into region 0 as two instances of the function `f`, and gives the driver and the image."""

    def load(file, **options):
        driver = open_device(**options)
        image = Image(name="design", type="sim", functions={"f": 2}, file=checksum(file))
        driver.load(0, image, file)
        return driver, image

    return load
