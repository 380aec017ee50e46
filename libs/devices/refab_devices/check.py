"""Try drivers end to end on this machine, and keep what the tools said."""

import logging
import platform
from collections.abc import Callable, Sequence
from importlib.metadata import version
from logging.handlers import BufferingHandler
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, TypeVar

from refab_common.contracts.base import Model
from refab_common.contracts.cluster import DeviceConfig, ImageConfig, NodeConfig
from refab_common.contracts.resources import Gpu, Image
from refab_common.errors import BadInput, RefabError
from refab_devices import nvidia, tools
from refab_devices.discovery import resolve_device
from refab_devices.driver import DeviceError, Driver, driver_class, driver_names, open_driver
from refab_devices.images import default_name, describe_image

NVIDIA = "nvidia"
_TIMEOUT = 60.0
_KEPT_CHARACTERS = 20_000

T = TypeVar("T")


class Step(Model):
    subject: str
    """A driver or a device."""
    step: str
    result: Literal["ok", "failed", "skipped"]
    detail: str
    transcript: tuple[str, ...] = ()


class Report(Model):
    ok: bool
    refab: str
    system: str
    steps: tuple[Step, ...]


def check_devices(node: NodeConfig | None, driver: str | None, device: str | None, image_file: Path | None) -> Report:
    """Without a node, try every driver that can discover. Only `image_file` changes anything."""
    if driver not in (None, NVIDIA, *driver_names()):
        raise BadInput(f"unknown driver {driver!r}; use one of: {', '.join([*driver_names(), NVIDIA])}")
    listed = [one for one in (node.devices if node else ()) if driver in (None, one.driver)]
    if node:
        listed = [one for one in listed if one.name == device] or listed
        discovering = [name for name in node.discover if driver in (None, name)]
    else:
        discovering = [name for name in driver_names() if driver == name or (not driver and _discovers(name))]
    trial = _Trial()
    devices = trial.find(listed, discovering, required=bool(node or driver))
    if device:
        known = ", ".join(one.name for one in devices) or "(none was found)"
        devices = [one for one in devices if one.name == device]
        if not devices and trial.ok:
            raise BadInput(f"there is no device {device!r}; use one of: {known}")
    image = _image_for(devices, image_file) if image_file and (devices or trial.ok) else None
    for config in devices:
        with TemporaryDirectory(prefix="refab-check-") as folder:
            trial.try_device(config, Path(folder), image, image_file)
    if driver == NVIDIA or not (driver or device or image_file or (node and node.gpus is not None)):
        trial.try_gpus(required=driver == NVIDIA)
    if not trial.steps:
        raise BadInput(f"node {node and node.name} has no such device to check; list it under `devices`")
    return Report(ok=trial.ok, refab=version("refab"), system=platform.platform(), steps=tuple(trial.steps))


def _discovers(driver: str) -> bool:
    return driver_class(driver).discovers


def _image_for(devices: Sequence[DeviceConfig], file: Path) -> Image:
    if len(devices) != 1:
        names = ", ".join(device.name for device in devices)
        advice = f"give --device one of: {names}" if devices else "none was found; run this without --image to see why"
        raise BadInput(f"--image reprograms one device; {advice}")
    if devices[0].fixed:
        raise BadInput(f"device {devices[0].name} is fixed, so it is never reprogrammed; leave out --image")
    config = ImageConfig(name=default_name(file), file=file)
    if devices[0].driver in ("emulated", "simulated"):
        config = config.model_copy(update={"type": devices[0].type})
    return describe_image(config, need_functions=False)


class _Trial:
    def __init__(self) -> None:
        self.steps: list[Step] = []

    @property
    def ok(self) -> bool:
        return all(step.result != "failed" for step in self.steps)

    def find(self, listed: Sequence[DeviceConfig], discovering: Sequence[str], required: bool) -> list[DeviceConfig]:
        devices: list[DeviceConfig] = []
        for name in dict.fromkeys([*(device.driver for device in listed), *discovering]):
            devices += self._find_of(name, [one for one in listed if one.driver == name], name in discovering, required)
        return devices

    def _find_of(self, name: str, listed: list[DeviceConfig], discover: bool, required: bool) -> list[DeviceConfig]:
        if self._step(name, "tools", lambda: driver_class(name).versions(_TIMEOUT), _pairs, required) is None:
            return []
        devices = [found for one in listed if (found := self._resolve(one))]
        if discover:
            cards = self._step(name, "discover", lambda: _some(driver_class(name).discover(_TIMEOUT), required), _cards)
            others = [card for card in cards or () if card.address not in {one.address for one in devices}]
            devices += others
        return devices

    def _resolve(self, device: DeviceConfig) -> DeviceConfig | None:
        return self._step(device.name, "resolve", lambda: resolve_device(device), lambda found: _cards([found]))

    def try_device(self, config: DeviceConfig, folder: Path, image: Image | None, file: Path | None) -> None:
        driver = self._step(config.name, "open", lambda: open_driver(config, folder), _abilities)
        if driver is None:
            return
        try:
            for region in range(config.regions):
                self._try_region(driver, region, image if region == 0 else None, file)
        finally:
            driver.close()

    def _try_region(self, driver: Driver, region: int, image: Image | None, file: Path | None) -> None:
        subject = f"{driver.config.name}/{region}"
        self._step(subject, "identity", lambda: driver.identity(region) or "blank or unknown")
        self._step(subject, "health", lambda: _sound(driver.health(region)))
        if image and self._step(subject, "load", lambda: _load(driver, region, image, file)):
            self._step(subject, "read back", lambda: _read_back(driver, region, image))
            self._step(subject, "health", lambda: _sound(driver.health(region)))
        self._step(subject, "access", lambda: _access(driver.device_files(region), driver.job_variables([region])))

    def try_gpus(self, required: bool) -> None:
        if self._step(
            NVIDIA, "tools", lambda: tools.tool_version([nvidia.TOOL, "--version"], _TIMEOUT), _pairs, required
        ):
            for gpu in self._step(NVIDIA, "discover", lambda: _some(nvidia.discover_gpus(), required), _gpus) or ():
                self._try_gpu(gpu)

    def _try_gpu(self, gpu: Gpu) -> None:
        self._step(gpu.name, "health", lambda: _sound(nvidia.gpu_problems([gpu]).get(gpu.name)))
        variables = {"CUDA_VISIBLE_DEVICES": gpu.address}
        self._step(gpu.name, "access", lambda: _access(nvidia.gpu_device_files(gpu), variables))

    def _step(
        self, subject: str, name: str, action: Callable[[], T], show: Callable[[T], str] = str, required: bool = True
    ) -> T | None:
        """None unless it succeeded."""
        calls, level = BufferingHandler(capacity=10_000), tools.log.level
        tools.log.addHandler(calls)
        tools.log.setLevel(logging.DEBUG)
        value = None
        result: Literal["ok", "failed", "skipped"]
        try:
            value = action()
            result, detail = "ok", show(value)
        except RefabError as error:
            result = "skipped" if isinstance(error, tools.MissingTool) and not required else "failed"
            detail = str(error)
        except Exception as error:  # A driver's bug is just what the report is for.
            result, detail = "failed", f"the driver crashed: {error!r}"
        finally:
            tools.log.removeHandler(calls)
            tools.log.setLevel(level)
        transcript = tuple(record.getMessage()[:_KEPT_CHARACTERS] for record in calls.buffer)
        self.steps.append(Step(subject=subject, step=name, result=result, detail=detail, transcript=transcript))
        return value


def _some(found: list[T], required: bool) -> list[T]:
    if required and not found:
        raise DeviceError("no card was found")
    return found


def _sound(problem: str | None) -> str:
    if problem:
        raise DeviceError(problem)
    return "no problem"


def _load(driver: Driver, region: int, image: Image, file: Path | None) -> str:
    driver.load(region, image, file)
    return image.name


def _read_back(driver: Driver, region: int, image: Image) -> str:
    if not driver.holds(region, image):
        raise DeviceError(f"the region holds {driver.identity(region) or 'nothing'}, not {image.name}")
    return f"{driver.identity(region)}{'' if driver.reads_back else ' (remembered, not read)'}"


def _abilities(driver: Driver) -> str:
    identity = "reads its image back" if driver.reads_back else "remembers its image, which the card cannot tell"
    interfaces = " or ".join(driver.interface_uuids())
    return f"{identity}; takes images that were built for interface {interfaces}" if interfaces else identity


def _access(files: list[Path], variables: dict[str, str]) -> str:
    return " ".join([*map(str, files), *(f"{name}={value}" for name, value in variables.items())]) or "nothing needed"


def _pairs(versions: dict[str, str]) -> str:
    return ", ".join(f"{tool} {number}" for tool, number in versions.items()) or "none of its own"


def _cards(cards: list[DeviceConfig]) -> str:
    described = (f"{card.name} (type {card.type or 'unknown'}, address {card.address or 'none'})" for card in cards)
    return ", ".join(described) or "no card"


def _gpus(gpus: list[Gpu]) -> str:
    return ", ".join(f"{gpu.name} ({gpu.model})" for gpu in gpus) or "no GPU"
