"""Users, their tokens, and logging in with one."""

import json as json_module
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from refab.home import login_file, saved_login
from refab_cli.output import JsonFlag, format_time, notice, print_fields, print_json, print_table, say
from refab_common.errors import BadInput

if TYPE_CHECKING:
    from refab import Client
    from refab.accounts import User

LONGEST_TOKEN = 4096

Name = Annotated[str, typer.Argument(metavar="NAME", hidden=True)]
UnixUser = Annotated[str | None, typer.Option(metavar="NAME", help="Whom a worker that is root runs their jobs as.")]
Namespaces = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="Where they submit and read. Repeatable; the first is their default."),
]
_ROLE = typer.Option(metavar="viewer|user|operator", help="Look only; run jobs too; or manage the cluster too.")

app, users, tokens = typer.Typer(), typer.Typer(), typer.Typer()


@app.command()
def login(
    url: Annotated[str, typer.Argument(metavar="URL", hidden=True)],
    ca: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The certificate of the cluster's own authority.")
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Use a cluster from now on, with a token that you type or pipe in."""
    from refab import Client
    from refab.transport import is_in_the_clear
    from refab_common.system.atomic_files import write_atomically

    url, authority = url.rstrip("/"), ca or os.environ.get("REFAB_TLS_CA")
    Client(url, ca=authority)  # A slip should show before the prompt does.
    if is_in_the_clear(url):
        notice("warning: this URL is not https://, so the token and your jobs cross the network unencrypted")
    identity = (client := Client(url, _read_token(), authority)).whoami()
    login_file().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    saved = {"url": url, "token": client.token, "ca": authority and os.path.abspath(authority)}
    write_atomically(login_file(), json_module.dumps(saved) + "\n", sync=False)
    if json:
        print_json({"url": url, **dict(identity)})
    else:
        say(f"Logged in to {url} as {identity.user.name} ({identity.user.role}).")
    if ((usual := Client()).url, usual.token) != (url, client.token):
        notice("warning: REFAB_URL or REFAB_TOKEN is set, and wins over this login; unset it")


def _read_token() -> str:
    from getpass import getpass

    try:
        token = getpass("Token: ") if os.isatty(0) else sys.stdin.readline(LONGEST_TOKEN)
    except (EOFError, UnicodeDecodeError):
        token = ""
    if not token.strip():
        raise BadInput("no token was given; an operator makes one with `refab tokens create NAME`")
    return token


@app.command()
def logout(
    revoke: Annotated[bool, typer.Option("--revoke", help="Also revoke the token, wherever else it is used.")] = False,
    json: JsonFlag = False,
) -> None:
    """Forget the saved login, and go back to the local cluster."""
    from refab import Client

    if revoke and (saved := saved_login()):
        if not (token := (client := Client(*saved)).whoami().token):
            raise BadInput("that is the gateway's REFAB_TOKEN, which only its settings change; leave out --revoke")
        client.revoke_token(token.id)
    if was_saved := login_file().exists():
        login_file().unlink()
    if json:
        print_json({"logged_out": was_saved})
    else:
        say("Logged out." if was_saved else "You were not logged in.")


@app.command()
def whoami(json: JsonFlag = False) -> None:
    """Show which cluster commands go to, and as whom."""
    from refab import Client

    identity = (client := Client()).whoami()
    user, token = identity.user, identity.token
    if json:
        print_json({"url": client.url, **dict(identity)})
        return
    who = {"User": user.name, "Role": user.role, "Unix user": user.unix_user, "Namespaces": _namespaces(user)}
    how = {"Token": token.id, "Expires": format_time(token.expires_at)} if token else {"Token": "the gateway's own"}
    print_fields({"URL": client.url} | who | how)


@users.callback(invoke_without_command=True)
def of_users(context: typer.Context, json: JsonFlag = False) -> None:
    """List, add, change and remove users."""
    if context.invoked_subcommand:
        context.default_map = {context.invoked_subcommand: {"json": json}}
    else:
        list_users(json)


@users.command("list")
def list_users(json: JsonFlag = False) -> None:
    """List users."""
    from refab import Client

    if json:
        print_json(Client().users())
    else:
        _print_users(Client().users())


@users.command()
def add(
    name: Name,
    unix_user: UnixUser = None,
    role: Annotated[str, _ROLE] = "user",
    namespace: Namespaces = None,
    json: JsonFlag = False,
) -> None:
    """Add a user, who then needs a token."""
    from refab import Client

    user = (client := Client()).add_user(name, unix_user=unix_user, role=role, namespaces=namespace or "default")
    _report(client, user, json)
    if not json:
        notice(f"Next, `refab tokens create {name}` makes a token for them.")


@users.command()
def change(
    name: Name,
    unix_user: UnixUser = None,
    role: Annotated[str | None, _ROLE] = None,
    namespace: Namespaces = None,
    json: JsonFlag = False,
) -> None:
    """Change what is given, at once and for all their tokens.

    The namespaces replace those that they had. An empty --unix-user removes that mapping.
    """
    from refab import Client

    given = {"unix_user": unix_user, "role": role, "namespaces": namespace or None}
    if not (changes := {field: value or None for field, value in given.items() if value is not None}):
        raise BadInput("there is nothing to change; give --role, --unix-user or --namespace")
    _report(client := Client(), client.change_user(name, **changes), json)


@users.command()
def remove(name: Name, json: JsonFlag = False) -> None:
    """Remove a user and revoke their tokens. Their jobs run on."""
    from refab import Client

    Client().remove_user(name)
    if json:
        print_json({"action": "remove", "user": name})
    else:
        say(f"Removed {name}. Their jobs run on; `refab jobs --user {name}` lists them.")


def _report(client: "Client", user: "User", json: bool) -> None:
    if json:
        print_json(user)
    else:
        _print_users([user])
    if user.role != "viewer" and not user.unix_user:
        notice(f"warning: {user.name} has no Unix user, so a worker that is root will not run their jobs")
    for name in sorted(set(user.namespaces) - {namespace.name for namespace in client.namespaces()}):
        notice(f"warning: there is no namespace {name} yet; `refab namespaces set {name}` makes it")


def _print_users(found: "list[User]") -> None:
    rows = [(user.name, user.role, user.unix_user, _namespaces(user)) for user in found]
    print_table(["USER", "ROLE", "UNIX USER", "NAMESPACES"], rows, wrap=["USER", "NAMESPACES"])


def _namespaces(user: "User") -> str:
    return "all" if user.role == "operator" else ", ".join(user.namespaces)


@tokens.callback(invoke_without_command=True)
def of_tokens(context: typer.Context, json: JsonFlag = False) -> None:
    """List, create and revoke tokens."""
    if context.invoked_subcommand:
        context.default_map = {context.invoked_subcommand: {"json": json}}
    else:
        list_tokens(None, json)


@tokens.command("list")
def list_tokens(
    user: Annotated[str | None, typer.Argument(metavar="[USER]", hidden=True)] = None, json: JsonFlag = False
) -> None:
    """List your tokens or, for an operator, everybody's."""
    from refab import Client

    found = Client().tokens(user)
    if json:
        print_json(found)
    else:
        rows = [(one.id, one.user, format_time(one.created_at), format_time(one.expires_at), one.note) for one in found]
        print_table(["ID", "USER", "CREATED", "EXPIRES", "NOTE"], rows, wrap=["USER", "NOTE"])


@tokens.command()
def create(
    user: Annotated[str | None, typer.Argument(metavar="[USER]", hidden=True)] = None,
    valid_for: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Such as 90d. Without it, until it is revoked.")
    ] = None,
    note: Annotated[str, typer.Option(metavar="TEXT", help="What it is for.")] = "",
    json: JsonFlag = False,
) -> None:
    """Print a new token, for you or, as an operator, for a user. It is shown this once."""
    from refab import Client

    made = (client := Client()).create_token(user, valid_for=valid_for, note=note)
    if json:
        print_json(made)
        return
    say(made.token)
    until = f", until {format_time(made.expires_at)}" if made.expires_at else ""
    notice(f"This is token {made.id} of {made.user}{until}. Give it to `refab login {client.url}`.")


@tokens.command()
def revoke(id: Annotated[str, typer.Argument(metavar="ID", hidden=True)], json: JsonFlag = False) -> None:
    """Revoke a token, at once."""
    from refab import Client

    client = Client()
    others = client.tokens()  # First, since this may be the token in use.
    token = client.revoke_token(id)
    if heirs := [one.id for one in others if token.id in one.made_with]:
        notice(f"Tokens that were made with it stay valid: {' '.join(heirs)}. If it has leaked, revoke them too.")
    if json:
        print_json(token)
    else:
        say(f"Revoked token {token.id} of {token.user}.")
