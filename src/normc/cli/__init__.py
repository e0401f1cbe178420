"""The `normc` command."""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Sequence

from normc import __version__
from normc.bounds.graphs import RULES
from normc.cli import commands
from normc.jit.kernel import TARGETS
from normc_ir.core.errors import NormcError

_PROGRAM_HELP = (
    "a built-in (see `normc list`), file.py:function, an IR text file, "
    "model.onnx, or model.onnx:INDEX for one of its norms"
)
_ARGUMENT_HELP = (
    "a type ('x=f32[N,768]'), an array (x=x.npy, x=data.npz:key), a value (eps=1e-6, axis=1,2), "
    "or data.npz for all of its arrays under their own names"
)
_STOPS = "SIGTERM", "SIGHUP", "SIGQUIT"  # Windows has only the first
_EXAMPLE = "example: normc emit layer_norm 'x=f32[N,768]' 'gamma=f32[768]' eps=1e-6 -o ln.py"


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser(
        prog="normc", description="Compile normalization programs.", epilog=_EXAMPLE
    )
    parser.add_argument("--version", action="version", version=f"normc {__version__}")
    subparsers = parser.add_subparsers(metavar="command", required=True)

    def command(name: str, run: Callable[[argparse.Namespace], int]) -> argparse.ArgumentParser:
        sub = subparsers.add_parser(name, help=run.__doc__, description=run.__doc__)
        sub.set_defaults(run=run)
        if name != "list":
            sub.add_argument("program", help=_PROGRAM_HELP)
            sub.add_argument(
                "arguments", nargs="*", default=[], metavar="NAME=VALUE", help=_ARGUMENT_HELP
            )
            modes = sub.add_mutually_exclusive_group()
            modes.add_argument(
                "--jvp", action="store_true", help="the program's forward derivative"
            )
            modes.add_argument(
                "--vjp", action="store_true", help="the program's reverse derivative"
            )
            sub.add_argument(
                "--wrt", metavar="x,gamma", help="the inputs to differentiate by; default: all"
            )
        if name in ("emit", "check", "run", "bench"):
            usual = "auto" if name in ("run", "bench") else "numpy"
            sub.add_argument("--target", choices=TARGETS, default=usual, help=f"default: {usual}")
        if name in ("ir", "emit"):
            sub.add_argument("-o", "--output", metavar="FILE", help="default: standard output")
        return sub

    command("list", commands.list_programs).add_argument("model", nargs="?", help="an ONNX file")
    forms = command("ir", commands.show_ir).add_mutually_exclusive_group()
    forms.add_argument("--optimized", action="store_true", help="after the graph passes")
    forms.add_argument("--schedule", action="store_true", help="axes, passes and stages")
    forms.add_argument("--loops", action="store_true", help="what becomes machine code")
    forms.add_argument("--dot", action="store_true", help="a Graphviz drawing")
    command("emit", commands.emit)
    check = command("check", commands.check)
    check.add_argument("--file", help="a file from `emit`, perhaps edited, to run and check")
    check.add_argument("--seed", type=commands.natural, default=0, help="default: 0")
    command("run", commands.run).add_argument(
        "-o", "--output", metavar="FILE", required=True, help=".npy, or .npz for several outputs"
    )
    command("bench", commands.bench).add_argument(
        "--size", action="append", default=[], metavar="N=512", help="a symbolic size's value"
    )
    bounds = command("bounds", commands.bounds)
    bounds.add_argument("-o", "--output", metavar="FILE", required=True, help="a .npz file")
    bounds.add_argument("--method", choices=RULES, default="tight", help="default: tight")
    return parser, dict(subparsers.choices)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser, subparsers = _parsers()
    # Only a parser without subcommands can take options in between NAME=VALUE arguments.
    known = words and words[0] in subparsers
    options = (
        subparsers[words[0]].parse_intermixed_args(words[1:]) if known else parser.parse_args(words)
    )
    try:
        status: int = options.run(options)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (NormcError, OSError, MemoryError) as error:
        print(f"normc: error: {str(error) or 'out of memory'}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def command_line() -> None:
    # Being told to stop must also remove a half-written file.
    for stop in [getattr(signal, name) for name in _STOPS if hasattr(signal, name)]:
        if signal.getsignal(stop) is signal.SIG_DFL:  # under nohup, it is to be ignored
            signal.signal(stop, lambda number, frame: sys.exit(128 + number))
    sys.exit(main())
