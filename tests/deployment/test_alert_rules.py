"""The alert rules under the real `promtool`."""

import shutil
import subprocess

import pytest
import yaml

from refab_ops.programs.system_packages import unpack_package
from support.deployment.compose import REPOSITORY
from support.programs.debian_packages import package_cache


@pytest.mark.parametrize("words", ["check rules alerts.yml", "test rules alerts.test.yml"])
def test_promtool_accepts_the_alert_rules(words):
    promtool = shutil.which("promtool") or unpack_package("prometheus", package_cache()) / "usr/bin/promtool"
    subprocess.run([promtool, *words.split()], cwd=REPOSITORY / "deploy", check=True)


def test_each_alert_rule_is_seen_firing():
    rules = yaml.safe_load((REPOSITORY / "deploy/alerts.yml").read_text())["groups"][0]["rules"]
    tests = yaml.safe_load((REPOSITORY / "deploy/alerts.test.yml").read_text())["tests"]
    fired = {case["alertname"] for test in tests for case in test.get("alert_rule_test", ()) if case["exp_alerts"]}
    assert fired == {rule["alert"] for rule in rules}
