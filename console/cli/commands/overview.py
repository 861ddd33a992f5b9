"""The list of commands."""

from backend.model.errors import UsageError
from console.cli import catalogue
from console.cli.command import Argument, Options, command
from console.cli.terminal import BOLD, paint

_INTRODUCTION = """\
usage: corral [--read-only] [--host HEAD] [--config FILE] [--version]
       corral COMMAND [OPTIONS]

Watch a cluster's jobs, suspend and resume them, and heal its nodes."""

_CLOSING = """\
examples:
  corral demo
  corral run --cpus 4 --mem 8G --time 2h -- ./simulate input.dat
  corral suspend --for 10m --where 'user:ana node:n[01-04]'

`corral COMMAND --help` shows a command's options and examples."""


@command(Argument("words", metavar="COMMAND", nargs="*", help="the command to explain"))
def show_help(options: Options) -> None:
    """List the commands, or explain one."""
    wanted = " ".join(options.words)
    if wanted and wanted in catalogue.LISTED:
        catalogue.load(wanted).parse(wanted, ["--help"])
    if wanted and wanted not in catalogue.GROUPS:
        raise UsageError(catalogue.explain_unknown(wanted))
    print(f"usage: corral {wanted} COMMAND [OPTIONS]" if wanted else _INTRODUCTION)
    for title, section in catalogue.SECTIONS.items():
        lines = [
            f"  {name or '(none)':<14}{summary}"
            for name, (_, summary) in section.items()
            if not wanted or name.startswith(f"{wanted} ")
        ]
        if lines:
            print("", paint(f"{title}:", BOLD), *lines, sep="\n")
    print("\n" + (_CLOSING.rpartition("\n")[2] if wanted else _CLOSING))
