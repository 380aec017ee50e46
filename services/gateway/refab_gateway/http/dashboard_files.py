"""Serves the dashboard's files. They hold no data, so only the page's API requests need a token."""

from pathlib import Path

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

FOLDER = Path(__file__).parents[1] / "dashboard"
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def serve_dashboard(app: ASGIApp) -> ASGIApp:
    """The files are read once, here, so no part of a request ever names a file on the disk."""
    files = {f"/dashboard/{file.relative_to(FOLDER)}": file for file in FOLDER.rglob("*") if file.suffix in _TYPES}
    files["/"] = files.pop("/dashboard/index.html")
    pages = {path: Response(file.read_bytes(), 200, _HEADERS, _TYPES[file.suffix]) for path, file in files.items()}

    async def app_with_dashboard(scope: Scope, receive: Receive, send: Send) -> None:
        page = pages.get(scope["path"]) if scope["method"] in ("GET", "HEAD") else None
        await (page or app)(scope, receive, send)

    return app_with_dashboard
