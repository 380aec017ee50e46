"""A real mail server and a real web server on loopback, which keep the notifications that they receive."""

import email
import email.policy
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from aiosmtpd.controller import Controller

from refab_ops.local_cluster.ports import free_port
from support.waiting import wait_until


class Received(NamedTuple):
    to: str
    """A mail's recipients, or the path of a request."""
    title: str
    body: str
    raw: object


def _title_and_body(data):
    if "mrkdwn" in data:  # Slack
        return data["attachments"][0]["title"], data["attachments"][0]["text"]
    if "text" in data:  # Mattermost gets the title as the first line of its text.
        return data["text"].partition("\r\n")[::2]
    return data["title"], data["message"]


class Receivers:
    """While `is_refusing` is set, both servers answer with a temporary error, and count that in `refusals`."""

    def __init__(self):
        self.received = []
        self.is_refusing = False
        self.refusals = 0

    def __enter__(self):
        receivers = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                data = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                is_taken = receivers._take(Received(self.path, *_title_and_body(data), data))
                self.send_response(200 if is_taken else 503)
                self.end_headers()
                self.wfile.write(b"ok" if "mrkdwn" in data else b"")  # That is how Slack answers.

            def log_message(self, *args):
                pass

        self._web = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=self._web.serve_forever, args=(0.05,), daemon=True).start()
        self._mail = Controller(self, hostname="127.0.0.1", port=free_port(), server_hostname="localhost")
        self._mail.start()
        self.mail_url = f"mailto://127.0.0.1:{self._mail.port}?smtp=127.0.0.1&from=refab@example.org&to="
        self.webhook_url = f"json://127.0.0.1:{self._web.server_port}/"
        self.chat_url = f"mmost://127.0.0.1:{self._web.server_port}/"
        return self

    def __exit__(self, *error):
        self._mail.stop()
        self._web.shutdown()
        self._web.server_close()

    async def handle_DATA(self, server, session, envelope):
        mail = email.message_from_bytes(envelope.content, policy=email.policy.default)
        body = mail.get_body(("plain",)).get_content().replace("\r\n", "\n")
        is_taken = self._take(Received(",".join(envelope.rcpt_tos), str(mail["Subject"]), body, mail))
        return "250 OK" if is_taken else "451 Try again later"

    def _take(self, message):
        if self.is_refusing:
            self.refusals += 1
            return False
        self.received.append(message)
        return True

    def about(self, text):
        return [one for one in self.received if text in one.title or text in one.body]

    def await_about(self, text, count=1):
        wait_until(lambda: len(self.about(text)) >= count, f"{count} message(s) about {text!r}")
        return self.about(text)
