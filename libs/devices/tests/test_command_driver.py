"""What is special to the driver that runs an operator's own commands."""

import pytest

from refab_common.errors import BadInput
from support.hardware.cards import BOARD_COMMANDS
from support.hardware.image_files import build_bit


def test_commands_get_each_value_as_one_word(host, drive, stored):
    load = ["boardctl", "load", "{region}", "{file}", "{image}", "at={address}", "{{kept}} ${HOME}"]
    extras = {"suffix": ".svf", "variables": {"BOARD": "{device}.{region}"}, "device_files": ["/dev/board{region}"]}
    driver = drive(host.add_board(**BOARD_COMMANDS | {"load": load} | extras), regions=2, address="a b; $(c) {file}")
    driver.load(1, *stored(build_bit(), "blink"))
    [call] = [call for call in host.calls if call[1] == "load"]
    assert (call[3][-4:], call[4:]) == (".svf", ["blink", "at=a b; $(c) {file}", "{kept} ${HOME}"])
    assert (driver.identity(0), driver.identity(1)) == (None, "blink")
    assert (driver.job_variables([0, 1]), str(*driver.device_files(1))) == ({"BOARD": "card.0,card.1"}, "/dev/board1")
    host.write("ill", "yes")
    assert driver.health(0) == "boardctl found a problem (exit status 1): too hot"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"load": ["x"]}, "exit status does not prove a load"),
        ({"load": "x {file}", "success": "ok"}, "load: must be a list"),
        ({"load": ["x", "{path}"], "success": "ok"}, "{path} is not a placeholder here"),
        ({"load": ["x"], "identify": ["x", "{file}"]}, "{file} is not a placeholder here"),
        ({"load": ["sudo", "/bin/bash", "-ec", "x {file}"], "success": "ok"}, "a shell would run the value"),
        ({"load": ["x"], "success": "("}, "success: must be a valid regular expression"),
    ],
)
def test_bad_commands_are_refused(host, drive, options, cause):
    with pytest.raises(BadInput) as raised:
        drive(host.add_board(**options))
    assert cause in str(raised.value)


def test_a_shell_may_take_values_as_arguments(host, drive, stored):
    driver = drive(host.add_board(load=["/bin/sh", "-c", 'echo "got $1"', "sh", "{image}"], success="got blink"))
    image, file = stored(build_bit(), "blink")
    driver.load(0, image, file)
    assert driver.holds(0, image)
