"""The dashboard's files. They hold no data, so they need no token; all that the page then asks for does."""

from pathlib import Path

from starlette.responses import Response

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


def load_pages() -> dict[str, Response]:
    """By their paths. No part of a request ever names a file."""
    files = {f"/dashboard/{file.relative_to(FOLDER)}": file for file in FOLDER.rglob("*") if file.suffix in _TYPES}
    files["/"] = files.pop("/dashboard/index.html")
    return {path: Response(file.read_bytes(), 200, _HEADERS, _TYPES[file.suffix]) for path, file in files.items()}
