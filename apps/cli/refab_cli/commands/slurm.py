"""The command `refab slurm-path`."""

import typer

from refab.home import refab_home
from refab_cli.output import print_result
from refab_cli.parameters import JsonFlag
from refab_common.system.slurm_programs import write_slurm_programs

app = typer.Typer()


@app.command("slurm-path")
def slurm_path(json: JsonFlag = False) -> None:
    """Print the folder that holds sbatch, squeue and the rest.

    To use them, run: export PATH="$(refab slurm-path):$PATH"
    """
    refab_home().mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = str(write_slurm_programs(refab_home()))
    print_result(json, {"path": folder}, folder)
