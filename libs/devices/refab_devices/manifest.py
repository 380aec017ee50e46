"""Reads an image's manifest, which says what the file itself does not. The manifest of `top.bin` is `top.bin.yaml`."""

import os
from pathlib import Path

from refab_common.contracts.base import Name, Text, UserModel
from refab_common.contracts.resources import FunctionCounts, VirtualFunctionNames
from refab_common.text_files.yaml_file import YamlFile


class Manifest(UserModel):
    """The keys that a manifest may have."""

    type: Text | None = None
    functions: FunctionCounts | None = None
    virtual_functions: VirtualFunctionNames | None = None
    virtual_function_driver: Name | None = None


def read_manifest(image_file: Path) -> Manifest:
    """Returns an empty manifest if the file has none."""
    for suffix in (".yaml", ".yml"):
        if os.path.isfile(path := f"{image_file}{suffix}"):
            return YamlFile(Path(path)).read(Manifest)
    return Manifest()
