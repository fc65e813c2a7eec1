"""The `chervil` command."""

from __future__ import annotations

from typing import Any

import click

from chervil import __version__
from chervil.app import Chervil
from chervil.cli.beat import beat
from chervil.cli.target import Target
from chervil.cli.worker import worker
from chervil.exceptions import ChervilError


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        """Our errors name their cause and their fix, so a traceback would only bury them."""
        try:
            return super().invoke(ctx)
        except ChervilError as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "-A", "--app", "app_name", envvar="CHERVIL_APP", metavar="MODULE[:NAME]", help="Where the app is."
)
@click.option("--store", metavar="URL", help="Use this store, whatever the app names.")
@click.version_option(__version__)
@click.pass_context
def main(ctx: click.Context, app_name: str | None, store: str | None) -> None:
    """Run and look after Chervil's workers and jobs."""
    ctx.obj = Target(app_name, store, ctx.obj if isinstance(ctx.obj, Chervil) else None)


main.add_command(worker)
main.add_command(beat)
