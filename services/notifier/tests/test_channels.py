"""The operator's file, and what real servers receive through its channels."""

import asyncio
import html
import re
import time

import pytest
from apprise.plugins.slack import NotifySlack

from refab_common.contracts.health import Disk
from refab_common.errors import BadInput
from refab_notifier.alerts import DiskCheck
from refab_notifier.channels import Channel, NotificationsFile, read_notifications_file
from refab_notifier.delivery import Sender
from refab_notifier.store import Store
from refab_notifier.text import last_lines, title_of
from support.receivers.notifications import Receivers

MARKUP = "@channel <!here> <@U1> <script>alert(1)</script> [label](http://example.org)"


@pytest.fixture
def receivers():
    with Receivers() as servers:
        yield servers


@pytest.mark.parametrize("format", ["text", "html"])
def test_a_name_stays_text_in_a_mail(receivers, format):
    channel = Channel(url=f"{receivers.mail_url}{{address}}&format={format}", address="{user}@example.org")
    title = title_of("job", "1", "a\r\nBcc: eve@example.org\n\n=?utf-8?q?x=0Ay?= é")
    assert channel.send("ana+lab", title, MARKUP) is None
    [mail] = receivers.received
    assert (mail.to, mail.raw["Bcc"]) == ("ana+lab@example.org", None)
    assert mail.title.replace("\u200b", "") == "Job 1 (a Bcc: eve@example.org =?utf-8?q?x=0Ay?= é)"
    if format == "html":
        page = mail.raw.get_body(("html",)).get_content()
        assert "&lt;script&gt;" in page
        assert "<script" not in page
    else:
        assert (mail.raw.get_body(("html",)), mail.body.strip()) == (None, MARKUP)


def test_mentions_and_links_do_nothing_in_a_chat(receivers):
    assert Channel(url=f"{receivers.chat_url}token").send("ana", MARKUP, MARKUP) is None
    text = receivers.received[0].raw["text"]
    assert not re.search(r"@\w|<[!@\w/]|\]\(", text)
    assert text.replace("\u200b", "").count(MARKUP) == 2


def test_slack_gets_the_lines_of_a_message_and_no_mention_or_link(receivers, monkeypatch):
    monkeypatch.setattr(NotifySlack, "webhook_url", receivers.webhook_url.replace("json:", "http:") + "services")
    body = f'Cause: exited with 1\n    File "my_run_1.py", in __init__\n    {MARKUP}'
    assert Channel(url="slack://T1/B2/secret").send("ana", f"Job 1 (my_run_1) {MARKUP}", body) is None
    [message] = receivers.received
    assert message.to == "/services/T1/B2/secret"
    assert not re.search(r"@\w|<[!@\w/]|\]\(", message.title + message.body)
    assert html.unescape(message.title).startswith("Job 1 (my_run_1) ")
    assert html.unescape(message.body).replace("\u200b", "") == body


def test_a_webhook_for_a_program_gets_the_exact_text(receivers):
    assert Channel(url=f"{receivers.webhook_url}hook", exact_text=True).send("ana", "title", MARKUP) is None
    assert receivers.received[0][:3] == ("/hook", "title", MARKUP)


def test_output_is_shown_as_a_terminal_showed_it():
    output = b"old\nfirst\r\n\n10%\r100%\n\x1b[31mred\x1b[0m\x07 \xff\n" + b"x" * 1000
    assert last_lines(output, 4) == ["first", "100%", "red  \ufffd", "x" * 297 + "..."]


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("channels:\n  a: {url: 'nothing://me:hunter2@host'}", ":2: .*Apprise does not accept"),
        ("channels:\n  a: {url: 'json://localhost/{address}'}", ":2: .*needs `address`"),
        ("channels:\n  a: {ulr: 'json://localhost'}", ":2: unknown key 'ulr'"),
        ("channels: {}", "there is no channel"),
        ("operator_channels:\n  a: {url: 'json://localhost/{address}', address: a}", "has no user"),
        (
            "channels: {a: {url: 'json://localhost'}}\noperator_channels: {a: {url: 'json://localhost'}}",
            ":2: .*no other channel",
        ),
    ],
)
def test_a_mistake_in_the_file_is_named_without_the_password(tmp_path, text, error):
    (path := tmp_path / "notifications.yaml").write_text(text)
    with pytest.raises(BadInput, match=error) as raised:
        read_notifications_file(path)
    assert "hunter2" not in str(raised.value)


def test_retries_slow_down_and_end(receivers, tmp_path, monkeypatch):
    now = time.time()
    monkeypatch.setattr("refab_notifier.store.time", clock := type("Clock", (), {"time": lambda: now}))
    monkeypatch.setattr("refab_notifier.delivery.time", clock)
    store = Store(tmp_path / "store", now)
    sender = Sender("hook", Channel(url=receivers.webhook_url), retry_for=20)
    store.queue("key", ["hook"], "ana", "title", "body")
    receivers.is_refusing = True
    tried_at = []
    for second in range(100):
        asyncio.run(sender.send_due(store))
        tried_at += [second] * (receivers.refusals - len(tried_at))
        now += 1
    assert tried_at == [0, 1, 3, 7, 15, 31]
    assert (sender.given_up, store.waiting_messages()) == (1, {})
    assert "503" in sender.problem


def test_a_disk_is_reported_once_as_low_and_once_as_full_without_the_database(receivers, tmp_path, monkeypatch):
    channel = Channel(url=receivers.webhook_url)
    check = DiskCheck(None, tmp_path, NotificationsFile(operator_channels={"a": channel}), [Sender("a", channel, 1)])
    for free_mib, is_refusing in (
        (50_000, False),
        (900, True),
        (900, False),
        (50_000, False),
        (800, False),
        (1, False),
    ):

        async def disks(free_bytes=free_mib << 20):
            return {"worker:n1": Disk(folder="/data", free_bytes=free_bytes, total_bytes=10**11)}

        monkeypatch.setattr(check, "_disks", disks)
        receivers.is_refusing = is_refusing
        asyncio.run(check.run())
    assert [one.title.split(":")[2] for one in receivers.received] == ["n1 is nearly full", "n1 is full"]
