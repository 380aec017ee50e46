"""The guided tour."""

import typer

from refab_cli.output import JsonFlag

app = typer.Typer()


@app.command()
def demo(json: JsonFlag = False) -> None:
    """Run an example workload on a throwaway cluster."""
    from refab_cli.demo.tour import run_demo

    run_demo(json)
