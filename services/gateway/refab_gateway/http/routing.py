"""Declares a route in one place: its path, the lowest role that may call it, its typed parameters and its reply."""

import inspect
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Literal, TypeVar

from fastapi import Request, Response
from fastapi.routing import APIRoute

from refab_common.contracts.api.accounts import Role
from refab_common.contracts.base import Model
from refab_gateway.auth.callers import CALLER
from refab_gateway.http.inputs import check_keys
from refab_gateway.http.io import BYTES, Failure, read_json_object

PREFIX = "/api/v1"

LeastRole = Role | Literal["anyone"]
"""A route for `anyone` takes no user's token. Its path must have no parameters."""

Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])


class ApiRoute(APIRoute):
    """A FastAPI route that states the least role that may call it. It cannot be made without one.

    FastAPI would read a body of any size before it runs a route's dependencies. This class therefore checks the role
    first, and then reads the body itself, within the limits. FastAPI validates the input and serialises the reply.

    The first line of the endpoint's docstring is the route's summary, and the rest is its description.

    The route's `operationId` is made from the endpoint's name and the path, and generated clients name their methods
    after it. If you rename the endpoint of a released route, pass its old name as `name`.
    """

    def __init__(
        self,
        path: str,
        endpoint: Callable[..., Any],
        *,
        role: LeastRole,
        refuses_job_tokens: bool = False,
        media_types: tuple[str, ...] = (),
        takes_bytes: bool = False,
        example: dict[str, Any] | None = None,
        read_body: Callable[[Request], Awaitable[dict[str, Any]]] = read_json_object,
        authenticate: Callable[[Request], Awaitable[object]] | None = None,
        **options: Any,
    ) -> None:
        """`media_types` describes a reply that is not a model, and `takes_bytes` a body that the endpoint streams.

        `read_body` reads the JSON object of the body, for a route that has to tolerate more than others do.
        `authenticate` checks a credential other than a user's token, before the body is read.
        `example` is a JSON body that works on any cluster. The dashboard's API page prints a curl command with it.
        """
        self.role = role
        self.refuses_job_tokens = refuses_job_tokens
        self.media_types = media_types
        self.takes_bytes = takes_bytes
        self._read_body = read_body
        self._authenticate = authenticate
        extra: dict[str, Any] = {"x-role": role}
        if takes_bytes:
            extra["requestBody"] = {"required": True, "content": {BYTES: {}}}
        if example is not None:
            extra["requestBody"] = {"content": {"application/json": {"example": example}}}
        if role == "anyone" and not authenticate:
            extra["security"] = []
        if media_types:
            options["response_class"] = Response
        summary, _, description = inspect.cleandoc(endpoint.__doc__ or "").partition("\n")
        super().__init__(
            path,
            endpoint,
            summary=summary.removesuffix("."),
            response_description="Done",
            responses={
                200: {"content": {media_type: {} for media_type in media_types}},
                "default": {"description": "Refused, or failed", "model": Failure},
            },
            openapi_extra=extra,
            strict_content_type=False,
            **options,
        )
        self.description = description.strip()

    @property
    def label(self) -> str:
        """The method and the path without the API's prefix, such as `GET /jobs/{id}`."""
        return f"{min(self.methods or ())} {self.path_format.removeprefix(PREFIX)}"

    @property
    def input_model(self) -> type[Model] | None:
        """The model of the route's JSON body or, if it has none, of its query string."""
        for field in [self.body_field] if self.body_field else self.dependant.query_params:
            annotation = field.field_info.annotation
            if isinstance(annotation, type) and issubclass(annotation, Model):
                return annotation
        return None

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        call_endpoint = super().get_route_handler()
        model = self.input_model
        label = self.label
        ignored_keys = set(getattr(model, "ignored_keys", ())) - set(model.model_fields if model else ())

        async def check(request: Request) -> tuple[Request, dict[str, Any]]:
            """Returns the request to pass to the endpoint, and the fields of its body that have an effect."""
            if self.role != "anyone":
                request.scope[CALLER].check_role(self.role)
            if self.refuses_job_tokens:
                request.scope[CALLER].check_not_job_token()
            if self._authenticate:
                await self._authenticate(request)
            if model and self.body_field:
                is_chunked = "transfer-encoding" in request.headers
                is_empty = request.headers.get("content-length", "0") == "0" and not is_chunked
                is_left_out = is_empty and not self.body_field.field_info.is_required()
                fields = {} if is_left_out else await self._read_body(request)
                check_keys(model, fields.keys())
                used = {name: value for name, value in fields.items() if name not in ignored_keys}
                return _ParsedRequest(request, fields), used
            if model:
                check_keys(model, request.query_params.keys())
            return request, {}

        async def handle(request: Request) -> Response:
            if auditor := request.app.state.auditor:
                response: Response = await auditor.serve(label, request, check, call_endpoint)
                return response
            return await call_endpoint((await check(request))[0])

        return handle


class _ParsedRequest(Request):
    """A request whose body has been read. It has no Content-Type, so FastAPI takes the body for JSON."""

    def __init__(self, request: Request, fields: dict[str, Any]) -> None:
        headers = [header for header in request.scope["headers"] if header[0] != b"content-type"]
        super().__init__({**request.scope, "headers": headers}, request.receive)
        self._fields = fields

    async def body(self) -> bytes:
        return b"{}"  # FastAPI only looks at whether there is one.

    async def json(self) -> dict[str, Any]:
        return self._fields


class RouteGroup:
    """The routes of one module, which the OpenAPI document lists under one tag. `ApiRoute` describes the options."""

    def __init__(self, tag: str) -> None:
        self._tag = tag
        self.routes: list[ApiRoute] = []

    def get(self, path: str, *, role: LeastRole, **options: Any) -> Callable[[Endpoint], Endpoint]:
        return self._add("GET", path, role=role, **options)

    def post(self, path: str, *, role: LeastRole, **options: Any) -> Callable[[Endpoint], Endpoint]:
        return self._add("POST", path, role=role, **options)

    def _add(self, method: str, path: str, prefix: str = PREFIX, **options: Any) -> Callable[[Endpoint], Endpoint]:
        def add(endpoint: Endpoint) -> Endpoint:
            self.routes.append(ApiRoute(prefix + path, endpoint, methods=[method], tags=[self._tag], **options))
            return endpoint

        return add
