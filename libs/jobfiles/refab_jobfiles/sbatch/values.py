"""Reads the values of the options that `sbatch` and `srun` share."""

import re

from refab_common.errors import BadInput


def parse_count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise BadInput(f"{text!r} is not a whole number")
    return int(text)


def parse_integer(text: str) -> int:
    return -parse_count(text[1:]) if text.startswith("-") else parse_count(text)


def parse_time_limit(text: str) -> int | None:
    """Returns seconds, or None for no limit."""
    if text.lower() in ("unlimited", "infinite", "-1"):
        return None
    if not (match := re.fullmatch(r"(?:([0-9]{1,5})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})", text)):
        raise BadInput(f"{text!r} is not a time; write minutes, MM:SS, HH:MM:SS, D-HH, D-HH:MM or D-HH:MM:SS")
    parts = list(map(int, match[2].split(":")))
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False)) or None


def parse_node_range(text: str) -> tuple[int, int]:
    """Returns the least and the most nodes in `2` or `2-4`. Of a list such as `2,4`, it takes the first."""
    least, _, most = text.partition(",")[0].partition("-")
    numbers = max(1, parse_count(least)), max(1, parse_count(most or least))
    if numbers[0] > numbers[1]:
        raise BadInput(f"the range {text} must count upwards")
    return numbers


def parse_gpus(text: str) -> tuple[str, int]:
    """Returns the model and the count in `[MODEL:]COUNT`. A model alone means one GPU."""
    model, _, count = text.rpartition(":") if re.search(r"(^|:)[0-9]+$", text) else (text, "", "1")
    return model, parse_count(count)


def names_storage(name: str) -> bool:
    """Whether a site's name for a generic resource or a license, such as `tmpspace`, stands for disk space."""
    return bool(re.search("tmp|scratch|disk|storage|ssd|nvme|^(cfs|cvmfs|hpss|project)", name, re.IGNORECASE))


def split_resources(text: str) -> list[tuple[str, str]]:
    """Splits `--gres` or `--tres-per-task` into names and the rest. `gres/gpu:a100=2` gives ("gpu", "a100:2")."""
    parts = (re.sub("^gres[/:]", "", part).replace("=", ":").partition(":") for part in text.split(",") if part)
    return [(name.lower(), rest) for name, _, rest in parts]
