"""The OpenAPI document, which FastAPI makes from the routes' declarations."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from fastapi.openapi.constants import REF_TEMPLATE
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from refab_gateway.http.io import Failure
from refab_gateway.http.routing import ApiRoute


def make_document(routes: Sequence[ApiRoute]) -> dict[str, Any]:
    document = get_openapi(
        title="Refab",
        version=version("refab"),
        description="Send your token as a bearer token. This reference is made from /api/v1/openapi.json.",
        routes=routes,
        separate_input_output_schemas=False,  # One schema for each model, under the model's name.
    )
    # FastAPI's own schemas lack the models of query strings, and call URL-safe base64 plain base64.
    models = [Failure, *(route.input_model for route in routes), *(route.response_model for route in routes)]
    _, schemas = models_json_schema([(model, "validation") for model in models if model], ref_template=REF_TEMPLATE)
    token = {"type": "http", "scheme": "bearer"}
    document["components"] = {"schemas": schemas["$defs"], "securitySchemes": {"token": token}}
    document["security"] = [{"token": []}]
    return document
