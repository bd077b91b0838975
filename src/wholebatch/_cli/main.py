"""Arguments, exit codes and one-line errors. Each command is imported when it runs, since it may need an extra."""

import argparse
import importlib
import sys
from collections.abc import Sequence

import wholebatch

_EXTRAS = {"rich": "demo", "sklearn": "demo"}


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, not {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="wholebatch", description=wholebatch.__doc__)
    parser.add_argument("--version", action="version", version=f"wholebatch {wholebatch.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    about = "train a small network on scikit-learn's digits, with and without wholebatch"
    demo = commands.add_parser("demo", help=about, description=about)
    demo.add_argument("--steps", type=_positive, default=60, help="optimizer steps per run (default: %(default)s)")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(argv))
    try:
        importlib.import_module(f"wholebatch._cli.{options.pop('command')}").run(**options)
    except KeyboardInterrupt:
        return 130
    except ModuleNotFoundError as error:
        package = str(error.name).partition(".")[0]
        if package not in _EXTRAS:
            raise
        return _fail(f"{package} is missing. In wholebatch's folder, run: pip install '.[{_EXTRAS[package]}]'")
    except wholebatch.WholebatchError as error:
        return _fail(str(error))
    return 0


def _fail(message: str) -> int:
    print(f"wholebatch: error: {message}", file=sys.stderr)
    return 1
