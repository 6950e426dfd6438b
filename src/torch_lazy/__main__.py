"""The command line: `python -m torch_lazy`."""

import argparse
import signal
import sys

from torch_lazy.backends.base import Backend
from torch_lazy.backends.registry import backend_named, backend_names
from torch_lazy.diagnostics import ops


def _print_ops(args: argparse.Namespace) -> None:
    backends: dict[str, Backend | None] = {}
    for name in args.backend or backend_names():
        try:
            backends[name] = backend_named(name)
        except (ImportError, RuntimeError, ValueError) as error:
            if args.backend:
                sys.exit(str(error))
            print(f"Left out: {error}", file=sys.stderr)
    table = list(ops.rows(args.patterns, backends))
    if len(table) == 1:
        sys.exit(f"no op matches {' or '.join(args.patterns)}")
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m torch_lazy")
    commands = parser.add_subparsers(required=True, metavar="command")
    listing = commands.add_parser("ops", help="show how each op is recorded and compiled")
    listing.add_argument("patterns", nargs="*", help="such as add, add.Tensor or 'linalg_*'")
    listing.add_argument("--backend", action="append", help="show only this one; may be repeated")
    listing.set_defaults(run=_print_ops)
    args = parser.parse_args()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # End quietly in a pipe to `head`.
    args.run(args)


if __name__ == "__main__":
    main()
