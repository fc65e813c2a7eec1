"""`chervil dashboard`."""

from __future__ import annotations

import os
import secrets
from contextlib import suppress

import click

from chervil.admin.cli.options import Target
from chervil.admin.cli.worker import LOG_LEVELS

_SHORT_TOKEN = 16


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65_535), default=5555, show_default=True, help="0 for any.")
@click.option("--read-only", is_flag=True, help="Show everything, and change nothing.")
@click.option("--create", is_flag=True, help="Set the store up if it does not exist yet.")
@click.option(
    "--allow-host",
    "allowed_hosts",
    multiple=True,
    metavar="NAME",
    help="A host name by which it is reached, apart from localhost. Can be repeated.",
)
@click.option("-l", "--loglevel", type=LOG_LEVELS, default="WARNING", show_default=True)
@click.pass_obj
def dashboard(
    target: Target,
    /,
    host: str,
    port: int,
    read_only: bool,
    create: bool,
    allowed_hosts: tuple[str, ...],
    loglevel: str,
) -> None:
    """Serve the dashboard, the HTTP API and /metrics. The token is CHERVIL_TOKEN, or else a new one."""
    from chervil.admin.web import Dashboard
    from chervil.admin.web.dashboard import Server, listen
    from chervil.worker.logs import set_up_logging

    if create and read_only:
        raise click.UsageError("A --read-only dashboard cannot --create a store. Drop one of them.")
    app = target.app_for_operating(create)
    set_up_logging(app.conf, loglevel)
    given = os.environ.get("CHERVIL_TOKEN", "").strip()
    token = given or secrets.token_urlsafe(24)
    if len(token) < _SHORT_TOKEN:
        click.echo(f"CHERVIL_TOKEN could be guessed. Use {_SHORT_TOKEN} random characters or more.", err=True)
    server = Server(Dashboard(app, token=token, read_only=read_only, allowed_hosts=(host, *allowed_hosts)))
    with app, listen(host, port) as listener:
        app.client.store.now()  # a wrong address or password ends the command
        address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/"
        click.echo(f"Chervil dashboard on {app.client.store.location}{', read-only' if read_only else ''}")
        click.echo(f"  {address} (log in with CHERVIL_TOKEN)" if given else f"  {address}login?token={token}")
        click.echo("dashboard ready.")
        with suppress(KeyboardInterrupt):  # uvicorn raises it again once it has stopped
            server.run([listener])
