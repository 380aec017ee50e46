import gzip
import hashlib
import json

import pytest

from refab_common.contracts.cluster import ImageConfig
from refab_devices.discovery import resolve_device
from refab_devices.driver import open_driver
from refab_devices.images import describe_image
from support.cards import host  # noqa: F401
from support.shared import shared_path


@pytest.fixture
def stored(tmp_path):
    """An image and its file, as a worker has it: named by its checksum, and here also gzipped."""

    def store(data, name="design", type=None):
        packed = gzip.compress(data, mtime=0)
        file = tmp_path / hashlib.sha256(packed).hexdigest()
        file.write_bytes(packed)
        return describe_image(ImageConfig(name=name, type=type, file=file), need_functions=False), file

    return store


@pytest.fixture
def drive(tmp_path):
    """A second call for one device is its worker starting again."""
    drivers = []

    def open_device(config, **changes):
        config = resolve_device(config.model_copy(update=changes))
        drivers.append(open_driver(config, tmp_path / "devices" / config.name))
        return drivers[-1]

    yield open_device
    for driver in drivers:
        driver.close()


@pytest.fixture
def samples():
    """The real files whose names start with a prefix, each with its right values."""
    folder = shared_path("data/devices")

    def starting_with(prefix):
        expected = json.loads((folder / "expected.json").read_text())
        found = [
            (folder / sample["file"], sample["values"]) for sample in expected if sample["file"].startswith(prefix)
        ]
        assert found
        return found

    return starting_with
