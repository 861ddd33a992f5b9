"""What a command is made of, and how its words are read."""

import os
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace, RawDescriptionHelpFormatter
from collections.abc import Callable
from typing import Any, NoReturn
lazy from difflib import get_close_matches

from backend.model.errors import CorralError, UsageError

Options = Namespace
Run = Callable[[Options], int | None]


class Argument:
    """The arguments of `add_argument`. `read` turns the word into a value, or raises CorralError."""

    def __init__(self, *names: str, read: Callable[[str], object] | None = None, **settings: Any) -> None:
        self.names = names
        self.settings = settings
        if read:
            settings["type"] = _for_argparse(read)


def flag(*names: str, help: str) -> Argument:
    return Argument(*names, action="store_true", help=help)


def _for_argparse(read: Callable[[str], object]) -> Callable[[str], object]:
    def convert(word: str) -> object:
        try:
            return read(word)
        except CorralError as error:
            raise ArgumentTypeError(str(error)) from None

    return convert


JSON = flag("--json", help="print JSON")
CONFIG = Argument("--config", metavar="FILE", help="the configuration file")
JOB = Argument("id", metavar="ID", help="the job")
NODES = Argument("nodes", metavar="NODESET", help="such as n[01-16,20]")
FOLLOW = flag("-f", "--follow", help="go on as more arrives")


class _Formatter(RawDescriptionHelpFormatter):
    def __init__(self, prog: str) -> None:
        # Left to find the width itself, argparse imports shutil and three compressors.
        columns = os.get_terminal_size().columns if sys.stdout.isatty() else 0
        super().__init__(prog, max_help_position=30, width=min(columns or 100, 100) - 2)


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message.removeprefix('argument ')}\nSee `{self.prog} --help`.")


class Command:
    """`run`'s docstring is its help. With `program`, the words after `--` become `options.program`."""

    def __init__(
        self, run: Run, arguments: tuple[Argument, ...], examples: tuple[str, ...], program: bool
    ) -> None:
        self.run = run
        self.arguments = arguments
        self.examples = examples
        self.program = program

    def parse(self, name: str, words: list[str]) -> Options:
        parser = self._parser(name)
        if any(argument.settings.get("metavar") == "FILTER" for argument in self.arguments):
            words = [self._as_filter_term(word) for word in words]
        if not self.program:
            options, extra = parser.parse_known_intermixed_args(words)
        elif "--" in words:
            cut = words.index("--")
            options, extra = parser.parse_known_args(words[:cut])
            options.program = words[cut + 1 :]
            words = words[:cut]
        else:
            options, extra = parser.parse_known_args(words)
            # Without `--`, an option after the program's name could be the program's own.
            if not extra or (words[-len(extra) :] == extra and not extra[0].startswith("-")):
                options.program, extra = extra, []
                words = words[: len(words) - len(options.program)]
        if extra:
            parser.error(self._explain(extra[0]))
        if self.program and not options.program:
            parser.error(f"give the command to run, as in `{self.examples[0]}`")
        if not _is_text(words):
            raise UsageError("an argument is not UTF-8 text")
        return options

    def _as_filter_term(self, word: str) -> str:
        """`-idle` turns a term round, as `!idle` does, but argparse would take it for an option."""
        negation = len(word) > 2 and word[0] == "-" and word[1] != "-" and f"-{word}" not in self.long_options
        return f"!{word[1:]}" if negation else word

    @property
    def long_options(self) -> list[str]:
        names = (name for argument in (*self.arguments, CONFIG) for name in argument.names)
        return ["--help", *(name for name in names if name.startswith("--"))]

    def _explain(self, word: str) -> str:
        if not word.startswith("-"):
            return "put -- before the command to run" if self.program else f"unexpected argument {word!r}"
        close = get_close_matches(word.partition("=")[0], self.long_options, n=1)
        return f"unknown option {word}" + (f"; did you mean {close[0]}?" if close else "")

    def _parser(self, name: str) -> ArgumentParser:
        positional = [_usage(argument) for argument in self.arguments if argument.names[0][0] != "-"]
        usage = ["%(prog)s [OPTIONS]", *positional, *(["-- CMD..."] if self.program else [])]
        parser = _Parser(
            prog=f"corral {name}".strip(),
            usage=" ".join(usage),
            description=self.run.__doc__,
            epilog="\n  ".join(["examples:", *self.examples]) if self.examples else None,
            formatter_class=_Formatter,
            allow_abbrev=False,
        )
        for argument in (*self.arguments, CONFIG):
            parser.add_argument(*argument.names, **argument.settings)
        return parser


def _usage(argument: Argument) -> str:
    name = argument.settings["metavar"]
    return {"?": f"[{name}]", "*": f"[{name}...]"}.get(argument.settings.get("nargs", ""), str(name))


def _is_text(words: list[str]) -> bool:
    try:
        "".join(words).encode()
    except UnicodeEncodeError:
        return False
    return True


def command(
    *arguments: Argument, examples: tuple[str, ...] = (), program: bool = False
) -> Callable[[Run], Command]:
    return lambda run: Command(run, arguments, examples, program)
