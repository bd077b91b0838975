"""Arguments, exit codes and one-line errors. Each command is imported when it runs, since it may need an extra."""

import argparse
import importlib
import re
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

import wholebatch
from wholebatch._cli import models
from wholebatch._errors import plain
from wholebatch._exact.plan import budget

_EXTRAS = {"matplotlib": "plot"}


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, not {text!r}")
    return int(text)


def _shape(text: str) -> tuple[int, ...]:
    if re.fullmatch(r"\d{1,3},\d{3}", text.strip()):
        raise argparse.ArgumentTypeError(f"{text!r} may be one size or two. Write it with no comma, or with an x")
    try:
        return tuple(map(_positive, re.split(r"\s*[x×*,]\s*|\s+", text.lower().strip(" ()[]").rstrip(","))))
    except argparse.ArgumentTypeError:
        raise argparse.ArgumentTypeError(f"expected a shape such as 3x224x224, not {text!r}") from None


def _budget(text: str) -> str:
    try:
        budget.parse(text)
    except wholebatch.WholebatchError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {plain(message)} (see --help)\n")


def _about_a_model(command: argparse.ArgumentParser, shape: str | None) -> Callable[..., object]:
    add = command.add_argument
    add("model", metavar="MODEL", help=models.FORMS)
    add("--batch", type=_positive, default=32, metavar="N", help="samples per step (default: %(default)s)")
    add(
        "--input",
        type=_shape,
        default=shape,
        metavar="SHAPE",
        help=f"one sample's shape, or its tokens (default: {shape or 'the usual for the model'})",
    )
    add("--device", default="cpu", help="such as cuda:0 (default: %(default)s)")
    add("--json", action="store_true", help="print JSON in place of the table")
    return add


def _parser() -> argparse.ArgumentParser:
    codes = "Exit codes: 0 done, 1 failed, 2 bad arguments, 130 interrupted."
    parser = _Parser(prog="wholebatch", description=wholebatch.__doc__, epilog=codes)
    parser.add_argument("--version", action="version", version=f"wholebatch {wholebatch.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    about = "fit a step that stock PyTorch has no memory for, and compare the gradients"
    demo = commands.add_parser("demo", help=about, description=about)
    demo.add_argument("--steps", type=_positive, default=1, help="optimizer steps to take (default: %(default)s)")

    about = "measure what splitting the batch does to a model, and what each remedy costs"
    example = "Example: wholebatch compare torchvision:resnet50 --batch 32 --microbatch 2 --input 3x224x224"
    add = _about_a_model(commands.add_parser("compare", help=about, description=about, epilog=example), "3x224x224")
    add("--microbatch", type=_positive, default=2, metavar="N", help="samples per forward (default: %(default)s)")
    add(
        "--memory",
        type=_budget,
        metavar="SIZE",
        help="a budget for Exact, in place of --microbatch: 8GiB, 0.25 or auto",
    )
    add(
        "--spill", metavar="DIR", help="where Exact spills (default: host memory; on a CPU, a temporary folder or none)"
    )
    add("--plot", metavar="FILE", help="draw each layer's error to a .png, .svg or .pdf file")

    about = "show whether a step fits on a card and how fast it would be, without running it"
    example = "Example: wholebatch plan torchvision:resnet50 --batch 512 --gpu 4090"
    add = _about_a_model(commands.add_parser("plan", help=about, description=about, epilog=example), None)
    add(
        "--gpu",
        "--card",
        metavar="CARD",
        help="a name or a size: 4090, 'A100 80GB', 12GB (default: show a range of budgets)",
    )
    add(
        "--optimizer",
        type=str.lower,
        choices=("adamw", "adam", "sgd", "none"),
        default="adamw",
        help="whose state --gpu counts (default: %(default)s)",
    )
    add(
        "--precision",
        type=str.lower,
        choices=("mixed", "bf16", "fp32"),
        help="bf16 has 16-bit weights too (default: mixed with --gpu, or fp32)",
    )
    add("--spill", metavar="DIR", help="plan as if it could spill there (default: host memory; on a CPU, nowhere)")
    add("--plot", metavar="FILE", help="draw the table to a .png, .svg or .pdf file")

    about = "hold each feature and back end against stock PyTorch in float64 on this machine, and time them"
    check = commands.add_parser("check", help=about, description=about, epilog="It exits with 1 on any mismatch.")
    check.add_argument("--device", help="such as cuda:1 or cpu (default: the accelerator, if there is one)")
    check.add_argument("--json", action="store_true", help="print JSON in place of the report")

    about = "time stock, checkpointing and exact on this device, beside the projected times"
    bench = commands.add_parser("bench", help=about, description=about)
    bench.add_argument("--device", help="such as cuda:1 or cpu (default: the accelerator, if there is one)")

    about = "show versions, the back end in use, and why the native kernel is off if it is"
    commands.add_parser("env", help=about, description=about)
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
    print(f"wholebatch: error: {plain(message)}", file=sys.stderr)
    return 1
