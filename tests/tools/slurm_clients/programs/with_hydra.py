"""A Hydra application that divides 60 by its setting `divisor`."""

import os
from pathlib import Path

import hydra


@hydra.main(version_base=None)
def divide_sixty(config):
    Path(f"quotient.{config.divisor}").write_text(f"{60 // config.divisor} {os.environ['REFAB_JOB_ID']}")


if __name__ == "__main__":
    divide_sixty()
