"""The `locas` command. Torch is imported only inside the commands that need a model."""

import io
import re
import sys
from functools import cached_property
from typing import Any

import click

from locas import __version__
from locas.cli.allocator import limit_kernel_cache, reuse_freed_memory
from locas.cli.output import printable
from locas.errors import LocasError

_OUT_OF_MEMORY = "out of memory|can't allocate memory|not enough memory"
_RESUMABLE = ("read", "study", "sync", "eval", "forget", "rebuild")


def _all_commands() -> list[click.Command]:
    from locas.cli import (
        ask,
        evaluate,
        maintenance,
        manage,
        read,
        report,
        resident,
        search,
        serve,
        slots,
        statements,
        study,
        sync,
        write,
    )

    return [
        read.read,
        study.study,
        sync.sync,
        read.score,
        ask.ask,
        ask.chat,
        write.write,
        search.search,
        resident.resident,
        serve.serve,
        serve.keys,
        serve.mcp,
        manage.list_,
        manage.show,
        slots.slots,
        manage.cp,
        manage.rm,
        manage.save,
        manage.load,
        maintenance.history,
        maintenance.rollback,
        maintenance.check,
        maintenance.forget,
        statements.statements,
        maintenance.pin,
        maintenance.merge,
        maintenance.compress,
        maintenance.rebuild,
        manage.export,
        *evaluate.commands(),
        report.report,
    ]


class _Commands(click.Group):
    """Imports the commands on first use, and reports a user's error as one message."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        del self.commands  # click's empty table would hide the property

    @cached_property
    def commands(self) -> dict[str, click.Command]:  # type: ignore[override]
        return {str(command.name): command for command in _all_commands()}

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name != "ask":
            return super().get_command(ctx, cmd_name)
        from locas.cli.ask import ask  # alone, since the others would delay its first token

        return ask

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except LocasError as error:
            raise click.ClickException(printable(str(error))) from error
        except BrokenPipeError:
            raise  # click ends quietly when the reader of a pipe has gone
        except OSError as error:
            raise click.ClickException(printable(str(error))) from error
        except (MemoryError, RuntimeError) as error:
            if not isinstance(error, MemoryError) and not re.search(_OUT_OF_MEMORY, str(error)):
                raise
            advice = "Try --dtype int8, a smaller --window or --batch, or another --device."
            advice += " `locas resident --stop` frees any model that `locas ask` has kept."
            raise click.ClickException(f"The device ran out of memory. {advice}") from error
        except KeyboardInterrupt:
            resumes = " The same command resumes." if ctx.invoked_subcommand in _RESUMABLE else ""
            click.echo(f"\nStopped.{resumes}", err=True)
            sys.exit(130)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    name="locas",
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="locas")
def main() -> None:
    """Give a language model a memory in its weights.

    Memories are kept in your data folder, or in LOCAS_HOME if that is set.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # a Windows pipe can't take every character
        sys.stdout.reconfigure(errors="backslashreplace")
    reuse_freed_memory()
    limit_kernel_cache()
