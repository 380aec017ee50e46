"""The tutorial's commands work, and print what it shows. The designer's part is in tests/hdl."""

import pytest

from support.command_line.tutorial import follow_tutorial

pytestmark = pytest.mark.heavy


def test_a_researcher_rescues_an_array(tmp_path):
    follow_tutorial("From a first job to a rescued array", tmp_path)


def test_a_developer_fixes_a_plugin_from_an_export(tmp_path):
    follow_tutorial("From an export to a fix", tmp_path)
