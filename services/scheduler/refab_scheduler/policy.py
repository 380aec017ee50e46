"""The ways to name a policy: a built-in one, a YAML file, or JSON."""

from pathlib import Path

from pydantic import ValidationError

from refab_common.contracts.policy import Policy
from refab_common.errors import BadInput
from refab_common.text_files.yaml_file import YamlFile, suggest
from refab_common.validation import describe_errors
from refab_scheduler.lineup import BadPolicy, load_lineup
from refab_scheduler.plugins.presets import PRESETS


def find_policy(text: str) -> Policy:
    """The result is known to load."""
    if text in PRESETS:
        return Policy(extends=text)
    if text.lstrip().startswith("{"):
        try:
            policy = Policy.model_validate_json(text)
        except ValidationError as error:
            raise BadInput(f"policy: {describe_errors(error)}") from None
        load_lineup(policy)
        return policy
    if not Path(text).exists():
        raise BadInput(f"there is no policy or policy file {text!r}; {suggest(text, PRESETS)}")
    file = YamlFile(Path(text))
    policy = file.read(Policy)
    try:
        load_lineup(policy)
    except BadPolicy as error:
        raise file.error(error.at, error.cause) from None
    return policy
