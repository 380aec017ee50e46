import pytest
from pydantic import ValidationError

from refab_common.contracts.jobs import JobSpec
from refab_common.errors import BadInput
from refab_common.validation import describe_errors, parse_functions


def test_functions_default_to_one_and_add_up() -> None:
    assert parse_functions(["gzip", "sha256:2", "gzip:3"]) == {"gzip": 4, "sha256": 2}


@pytest.mark.parametrize(
    ("word", "cause"),
    [
        ("", "is not a function"),
        ("gzip:", "is not a function"),
        ("gzip:-1", "is not a function"),
        ("gzip:0", "gzip: must be at least 1"),
        ("gzip:2000", "gzip: must be at most 1024"),
        ("gzip,sha256", "is not a name"),
    ],
)
def test_bad_functions(word: str, cause: str) -> None:
    with pytest.raises(BadInput, match=cause):
        parse_functions([word])


def test_each_wrong_field_is_named_once() -> None:
    with pytest.raises(ValidationError) as raised:
        JobSpec.model_validate({"command": [1], "cpus": "many", "retries": -1, "colour": "red"})
    assert describe_errors(raised.value) == (
        "cpus: must be a number, not 'many'; command[0]: must be text, not 1; folder: is missing; add it; "
        "retries: must be at least 0, not -1; colour: is not a known key; remove it or check its spelling"
    )
