"""The `qdqtool` program."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import click

from qdqtool.cli import terminal
from qdqtool.cli.command import status_after

SUBCOMMANDS = (
    "calibrate",
    "quantize",
    "exclude",
    "build",
    "compare",
    "inspect",
    "package",
    "verify",
    "report",
    "autotune",
    "doctor",
)


class _Program(click.Group):
    """Finds each subcommand in the module of its name, and lists them in the order of use."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(SUBCOMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"qdqtool.cli.{cmd_name}").command if cmd_name in SUBCOMMANDS else None

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _honest_exit():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _honest_exit():
            return super().invoke(ctx)


@contextmanager
def _honest_exit() -> Iterator[None]:
    """Covers what Click prints itself, such as help and usage errors: if that fails, Click exits with 1."""
    try:
        yield
    except click.UsageError as error:
        try:
            error.show()
        except OSError:
            terminal.abandon(sys.stderr)
        raise click.exceptions.Exit(error.exit_code) from error
    except OSError as error:
        terminal.abandon(sys.stdout)
        raise click.exceptions.Exit(status_after(terminal.OutputLost(error))) from error


@click.group(
    cls=_Program,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="""\b
Example:
  qdqtool quantize model.onnx -d calib/
  qdqtool build model.int8.onnx --min-coverage 95

\b
Exit status: 0 done; 1 a gate or a verification failed; 2 bad input or usage, or too
little disk or memory; 3 a needed runtime is missing or broken; 4 a bug in qdqtool.

\b
Shell completion (bash; likewise zsh_source, fish_source):
  eval "$(_QDQTOOL_COMPLETE=bash_source qdqtool)"
""",
)
@click.version_option(package_name="qdqtool", prog_name="qdqtool", message="%(prog)s %(version)s")
def main() -> None:
    """Quantize ONNX models for TensorRT, and audit the engines built from them."""
    gc.set_threshold(20_000)  # a search copies graphs of many thousand objects, and Python's 700 takes a sixth of it
