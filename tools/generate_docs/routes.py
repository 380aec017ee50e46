"""Writes the table of HTTP routes in docs/reference/api.md, from the gateway's declarations of them."""

from pages import markdown_table, rewrite_section

from refab_gateway.application import ROUTES
from refab_gateway.http.io import BYTES
from refab_gateway.http.routing import ApiRoute


def table() -> str:
    """One table for each tag of the OpenAPI document."""
    rows: dict[str, list[list[str]]] = {}
    for route in ROUTES:
        rows.setdefault(str(route.tags[0]), []).append(_row(route))
    columns = ["Route", "Least role", "What it does", "Takes", "Gives"]
    return "\n\n".join(f"#### {tag}\n\n{markdown_table(columns, of_tag)}" for tag, of_tag in rows.items())


def _row(route: ApiRoute) -> list[str]:
    text = " ".join(f"{route.summary}. {route.description}".split())
    return [f"`{route.label}`", route.role, text, _takes(route), _gives(route)]


def _takes(route: ApiRoute) -> str:
    if route.takes_bytes:
        return f"`{BYTES}`"
    if route.input_model:
        names = list(route.input_model.model_json_schema()["properties"])
    else:
        names = [parameter.name for parameter in route.dependant.query_params]
    return ", ".join(f"`{name}`" for name in names)


def _gives(route: ApiRoute) -> str:
    if not route.response_model:
        return " or ".join(f"`{media_type}`" for media_type in route.media_types)
    fields = list(route.response_model.model_fields)
    # The name of a large model is of more use than a long list of its fields.
    return f"`{route.response_model.__name__}`" if len(fields) > 7 else f"`{{{', '.join(fields)}}}`"


if __name__ == "__main__":
    rewrite_section("docs/reference/api.md", "routes", table())
