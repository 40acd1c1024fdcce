"""Extends argparse so that errors take one line and no flag is silently dropped."""

import argparse
from typing import Any, NoReturn


class _StoreOnce(argparse.Action):
    """Stores a flag's value, and refuses a second, different one. argparse's own would silently drop the first."""

    def __call__(
        self, parser: argparse.ArgumentParser, args: argparse.Namespace, values: Any, flag: Any = None
    ) -> None:
        given = vars(args).setdefault("_given", {})
        if flag is not None and given.setdefault(self.dest, values) != values:
            parser.error(f"{self.option_strings[0]} is given twice; give it once")
        setattr(args, self.dest, values)


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.register("action", None, _StoreOnce)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}; see `{self.prog} --help`\n")

    def parse_with_files_last(self, arguments: list[str]) -> argparse.Namespace:
        """Parses the arguments, and also accepts files after a flag, as in `RUN --words FILE`.

        argparse alone would not: it has already given FILE... no values by the time it meets FILE.
        """
        args, extra = self.parse_known_args(arguments)
        if extra:
            has_option = any(word.startswith("-") and word != "-" for word in extra)
            if has_option or not hasattr(args, "files"):
                self.error(f"unrecognized arguments: {' '.join(extra)}")
            args.files = [*args.files, *extra]
        return args
