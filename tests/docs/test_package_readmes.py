"""Each package's README maps all of its folders, and a service's README lists its events and requests.

`test_references.py` checks the other direction, which is that the paths in a README exist.
"""

import re
from pathlib import Path

import pytest

from refab_common.contracts.catalogue import event_types

ROOT = Path(__file__).resolve().parents[2]
PACKAGES = {
    str(file.parents[1].relative_to(ROOT)): file.parent
    for top in ("apps", "libs", "services")
    for file in sorted((ROOT / top).glob("*/refab*/__init__.py"))
}
SERVICES = [name for name in PACKAGES if name.startswith("services/")]

HANDLED_CLASS = re.compile(r"@handles\s+(?:async )?def \w+\(\s*self,\s+\w+: (?:\w+\.)*(\w+)")
CALLED_CLASS = re.compile(r"\b([A-Z]\w+)\(")
WIRE_TYPE = re.compile(r'^class (\w+)\([^:]*?wire_type="([\w-]+)"', re.MULTILINE)


def source_in(folder):
    return "\n".join(file.read_text() for file in folder.rglob("*.py"))


def words_in_backquotes(package):
    quoted = re.findall(r"`([^`\n]+)`", (ROOT / package / "README.md").read_text())
    return set(re.findall(r"[\w-]+", " ".join(quoted)))


@pytest.fixture(scope="module")
def wire_types():
    """The wire type of each event and request, by the name of its class."""
    found = dict(WIRE_TYPE.findall(source_in(PACKAGES["libs/common"] / "contracts")))
    assert set(event_types()) <= set(found.values())
    return found


@pytest.mark.parametrize("package", PACKAGES)
def test_the_map_names_every_folder_and_every_module_at_the_top(package):
    folders = {file.parent.name for file in PACKAGES[package].glob("*/**/__init__.py")}
    modules = {file.stem for file in PACKAGES[package].glob("[!_]*.py")}
    assert (folders | modules) - words_in_backquotes(package) == set()


@pytest.mark.parametrize("service", SERVICES)
def test_a_service_lists_the_messages_that_it_handles_and_the_events_that_it_emits(service, wire_types):
    source = source_in(PACKAGES[service])
    handled = {wire_types[name] for name in HANDLED_CLASS.findall(source) if name in wire_types}
    emitted = {wire_types.get(name) for name in CALLED_CLASS.findall(source)} & event_types().keys()
    assert (handled | emitted) - words_in_backquotes(service) == set()
