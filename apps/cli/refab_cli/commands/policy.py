"""The scheduler's plugins."""

import typer

from refab_cli.output import JsonFlag, print_json, print_table, say, to_json

app = typer.Typer()


@app.command()
def policy(json: JsonFlag = False) -> None:
    """Show the scheduler's plugins, in the order that it asks them."""
    from refab import Client

    view = Client().policy()
    if json:
        print_json(view)
        return

    def named(point: str, plugin: str) -> str:
        return f"{plugin} (weight {view.weights[plugin]:g})" if point == "score" and plugin in view.weights else plugin

    rows = [(point, ", ".join(named(point, name) for name in names) or None) for point, names in view.points.items()]
    print_table(["POINT", "PLUGINS"], rows, wrap=["PLUGINS"])
    if options := [
        (plugin, ", ".join(f"{name}={to_json(value)}" for name, value in values.items()))
        for plugin, values in view.options.items()
        if values
    ]:
        say()
        print_table(["PLUGIN", "OPTIONS"], options, wrap=["OPTIONS"])
