"""Every field of JobSpec is either an option that all interfaces offer, or says why it is not."""

import inspect
import re
from typing import get_type_hints

import pytest
import typer

from refab import Client, JobSpec
from refab_cli.main import app
from refab_common.job_options.declaration import INTERFACES, Declaration
from refab_common.submission.job_option_table import JOB_OPTIONS
from refab_jobfiles.yaml_job import JobKeys
from refab_jobfiles.yaml_workflow import NodeKeys

NOT_OPTIONS = {"admission_notes", "call", "command", "image", "image_path", "stored_inputs", "templated", "variables"}
NOT_OPTIONS |= {
    "after_any",
    "comment",
    "deadline",
    "exit_rules",
    "folder_inode",
    "folder_machine",
    "slurm_names",
    "tasks",
}
LEFT_OUT = {
    "submit": {"folder", "send_program", "terminal"},
    "run": {"folder", "hold", "send_program", "terminal"},
    "python": {"send_program"},
    "yaml": {"terminal"},
    "node": {"after", "name", "terminal"},
}


def offered(interface):
    commands = typer.main.get_command(app).commands
    if interface in commands:
        return {parameter.name for parameter in commands[interface].params}
    keys = {"python": inspect.signature(Client.submit).parameters, "yaml": JobKeys.model_fields}
    return set(keys.get(interface, NodeKeys.model_fields))


def test_every_field_is_an_option_or_says_why_not():
    declarations = {name: field.json_schema_extra for name, field in JobSpec.model_fields.items()}
    assert [name for name, one in declarations.items() if not isinstance(one, Declaration)] == []
    assert {name for name, one in declarations.items() if one.not_in == INTERFACES} == NOT_OPTIONS
    assert {option.field for option in JOB_OPTIONS.values()} - {None} == declarations.keys() - NOT_OPTIONS


@pytest.mark.parametrize("interface", LEFT_OUT)
def test_every_interface_offers_every_option(interface):
    assert JOB_OPTIONS.keys() - offered(interface) == LEFT_OUT[interface]


def test_the_help_of_every_option_is_whole_sentences():
    assert [key for key, option in JOB_OPTIONS.items() if not re.fullmatch(r"[A-Z].* .*\.", option.declared.help)] == []


def test_the_client_shows_the_defaults_and_types_of_its_keywords():
    parameters = inspect.signature(Client.submit).parameters
    shown = {"cpus": None, "require": (), "retries": 0, "rerun": True, "new_files": "none", "on_cpu_overuse": None}
    assert {name: parameters[name].default for name in shown} == shown
    assert get_type_hints(Client.submit)["memory"] == str | float | None


@pytest.mark.parametrize("keyword", ["memroy", "memory_bytes", "templated", "send_program"])
def test_an_unknown_keyword_is_a_type_error(keyword):
    with pytest.raises(TypeError, match=f"Client.submit\\(\\) got an unexpected keyword argument '{keyword}'"):
        Client("http://127.0.0.1:1", "token").submit("true", **{keyword: 1})
