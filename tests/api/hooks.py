"""What Schemathesis changes in its requests: ids that exist, streams that end, and nothing that acts outside Refab."""

import json
import os
import random

import schemathesis

KNOWN = json.loads(os.environ["KNOWN_VALUES"])


@schemathesis.hook
def before_call(context, case, kwargs):
    chance = random.Random(ascii((case.path, case.path_parameters, case.query, case.body)))
    for name in case.path_parameters or {}:
        if (known := KNOWN.get(f"{case.path.split('/')[3]} {name}")) and chance.random() < 0.8:
            case.path_parameters[name] = chance.choice(known)
    if isinstance(case.query, dict) and "follow" in case.query:
        case.query["follow"] = "false"
    _confine(case.body)


def _confine(value):
    """No pool gets a provider that exists, and no workflow reads a file but the test's own."""
    if isinstance(value, dict):
        for key, harmless in (("provider", "none"), ("path", KNOWN["file"])):
            if isinstance(value.get(key), str):
                value[key] = harmless
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _confine(inner)
