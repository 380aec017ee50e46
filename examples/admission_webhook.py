"""An admission webhook that needs only Python's standard library. See docs/operations/admission-webhook.md.

    REFAB_ADMISSION_SECRET=SECRET python examples/admission_webhook.py [PORT [ADDRESS]]

This site lets only operators raise a priority above 0, and lets no job run for more than a day.
"""

import hmac
import json
import os
import sys
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

DAY = 86400
OLDEST_REQUEST_SECONDS = 300


def judge(request: dict[str, Any], job: dict[str, Any]) -> dict[str, Any]:
    """A submission asks for all of its spec. An update or a rescue asks only for its changes."""
    asked = job["spec"] if request["operation"] == "submit" else job["changes"]
    if asked.get("priority", 0) > 0 and request["caller"]["role"] != "operator":
        return {"allowed": False, "message": "only operators may raise a priority; ask the help desk"}
    # Each rule looks at one field alone, so it also holds for changes to many jobs, which come without a spec.
    verdict = {"allowed": True, "for_any_spec": True}
    if "time_limit" in asked and (asked["time_limit"] is None or asked["time_limit"] > DAY):
        return verdict | {"changes": {"time_limit": DAY}, "message": "jobs here run for at most a day"}
    return verdict


def is_from_gateway(body: bytes, signature: str) -> bool:
    """The time is part of what is signed, so somebody who has recorded a request cannot send it again later."""
    expected = hmac.new(os.environ["REFAB_ADMISSION_SECRET"].encode(), body, "sha256").hexdigest()
    if not hmac.compare_digest(signature.encode(), f"sha256={expected}".encode()):
        return False
    age = datetime.now(UTC) - datetime.fromisoformat(json.loads(body)["sent_at"])
    return abs(age.total_seconds()) < OLDEST_REQUEST_SECONDS


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if not is_from_gateway(body, self.headers.get("Refab-Signature", "")):
            self.send_error(401)
            return
        request = json.loads(body)
        reply = json.dumps({"jobs": [judge(request, job) for job in request["jobs"]]}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)


class Server(ThreadingHTTPServer):
    request_queue_size = 128  # The default of 5 is too few when many people submit at once.


if __name__ == "__main__":
    if not os.environ.get("REFAB_ADMISSION_SECRET"):
        sys.exit("set REFAB_ADMISSION_SECRET to the value that the gateway has")
    port = int(sys.argv[1]) if len(sys.argv) > 1 else 8500
    server = Server((sys.argv[2] if len(sys.argv) > 2 else "127.0.0.1", port), Handler)
    print(f"listening on port {server.server_port}", flush=True)
    server.serve_forever()
