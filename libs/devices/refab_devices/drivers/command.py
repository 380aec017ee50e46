"""Drives any other hardware, through commands that the operator gives in the cluster file."""

import re
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field, model_validator

from refab_common.contracts.base import Text, UserModel
from refab_common.contracts.cluster import DeviceConfig
from refab_common.contracts.resources import Image
from refab_common.errors import BadInput
from refab_devices.formats.base import Contents
from refab_devices.tool_driver import ToolDriver
from refab_devices.tools import ToolResult

_PLACEHOLDER = re.compile(r"\{(\{\w+\})\}|(?<!\$)\{(\w+)\}")  # Doubled braces stand for plain ones.
_DEVICE_PLACEHOLDERS = ("device", "address", "region")
_IMAGE_PLACEHOLDERS = ("file", "image", "sha256", "uuid")
_SHELLS = re.compile(r"(?:.*/)?(?:(?:a|ba|c|da|fi|k|tc|z)?sh|su)")


def _placeholders(word: str) -> list[str]:
    return [name for _, name in _PLACEHOLDER.findall(word) if name]


def _allow_placeholders(*known: str) -> AfterValidator:
    """Returns a validator that refuses all placeholders but these."""

    def check(word: str) -> str:
        if unknown := [name for name in _placeholders(word) if name not in known]:
            raise BadInput(f"{{{unknown[0]}}} is not a placeholder here; use one of: {', '.join(known)}")
        return word

    return AfterValidator(check)


def _keeps_values_out_of_scripts(words: list[str]) -> list[str]:
    """Refuses a placeholder within the script of `sh -c`, where a file's name could inject code."""
    for index, script in enumerate(words[1:]):
        if re.fullmatch(r"-[a-z]*c[a-z]*", words[index]) and any(map(_SHELLS.fullmatch, words[:index])):
            if _placeholders(script):
                raise BadInput("""a shell would run the value as code; write [sh, -c, 'tool "$1"', sh, '{file}']""")
            break
    return words


_Word = Annotated[Text, _allow_placeholders(*_DEVICE_PLACEHOLDERS)]
_LoadWord = Annotated[Text, _allow_placeholders(*_DEVICE_PLACEHOLDERS, *_IMAGE_PLACEHOLDERS)]
_Command = Annotated[list[_Word], Field(min_length=1), AfterValidator(_keeps_values_out_of_scripts)]


class _Options(UserModel):
    """The commands and patterns that describe a device. docs/operations/devices.md explains each."""

    load: Annotated[list[_LoadWord], Field(min_length=1), AfterValidator(_keeps_values_out_of_scripts)]
    success: re.Pattern[str] | None = None
    identify: _Command | None = None
    health: _Command | None = None
    reset: _Command | None = None
    suffix: Annotated[str, Field(pattern=r"^(\.[A-Za-z0-9]+)+$")] | None = None
    device_files: list[_Word] = Field(default_factory=list)
    variables: dict[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], _Word] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _proves_a_load(self) -> "_Options":
        if not (self.identify or (self.success and self.success.pattern)):
            raise BadInput("exit status does not prove a load; give `identify`, or `success`: a pattern in its output")
        return self


def _normal_identity(identity: str) -> str:
    """Spells a UUID or a checksum in lower case and without dashes, so that two of them can be compared."""
    digits = identity.lower().replace("-", "")
    return digits if re.fullmatch("[0-9a-f]{32,}", digits) else identity


class CommandDriver(ToolDriver):
    """The driver that runs the operator's own commands, with placeholders such as `{file}` filled in."""

    Options = _Options
    most_regions = 64

    def __init__(self, config: DeviceConfig, folder: Path) -> None:
        super().__init__(config, folder)
        self._options = _Options.model_validate(config.options)
        self.reads_back = self._options.identify is not None

    def program(self, region: int, image: Image, contents: Contents, file: Path) -> None:
        file = file.rename(file.with_suffix(self._options.suffix or file.suffix))
        values = {"file": str(file), "image": image.name, "sha256": image.file or "", "uuid": image.uuid or ""}
        outcome = self._call(self._options.load, region, **values)
        if outcome.status or (self._options.success and not self._options.success.search(outcome.output)):
            raise outcome.error(f"did not load {image.name}")

    def read_identity(self, region: int) -> str | None:
        outcome = self._call(self._options.identify or [], region)
        identity = outcome.stdout.strip()
        if outcome.status or not re.fullmatch(r"[\w.+-]{0,128}", identity):
            raise outcome.error("did not print one word that identifies the image")
        return _normal_identity(identity) if identity.strip("0-") else None

    def holds(self, region: int, image: Image) -> bool:
        names = (image.file, image.uuid, image.name) if self.reads_back else (image.file,)
        return self.identity(region) in [_normal_identity(name) for name in names if name]

    def find_problem(self, region: int) -> str | None:
        if self._options.health and (outcome := self._call(self._options.health, region)).status:
            raise outcome.error("found a problem")
        return None

    def clear(self, region: int) -> None:
        if self._options.reset and (outcome := self._call(self._options.reset, region)).status:
            raise outcome.error("did not reset the region")

    def address(self, region: int, function: str | None = None, instance: int = 0) -> str:
        return self.card or self.config.name

    def device_files(self, region: int) -> list[Path]:
        return [Path(self._fill(path, region)) for path in self._options.device_files]

    def job_variables(self, regions: list[int]) -> dict[str, str]:
        return {
            name: ",".join(dict.fromkeys(self._fill(value, region) for region in regions))
            for name, value in self._options.variables.items()
        }

    def virtual_function_variables(self, region: int, address: str) -> dict[str, str]:
        own = {name: self._fill(value, region, address=address) for name, value in self._options.variables.items()}
        return super().virtual_function_variables(region, address) | own

    def _call(self, words: list[str], region: int, **values: str) -> ToolResult:
        return self.run(*(self._fill(word, region, **values) for word in words))

    def _fill(self, word: str, region: int, **values: str) -> str:
        values = {"device": self.config.name, "address": self.card, "region": str(region)} | values
        return _PLACEHOLDER.sub(lambda match: match[1] or values[match[2]], word)
