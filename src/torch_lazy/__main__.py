"""The command line: `python -m torch_lazy`."""

import argparse
import importlib
import runpy
import signal
import sys
import traceback
from pathlib import Path

from torch_lazy.backends.base import Backend
from torch_lazy.backends.registry import backend_named, backend_names
from torch_lazy.config import config
from torch_lazy.diagnostics import ops
from torch_lazy.diagnostics.report import explain
from torch_lazy.diagnostics.summary import counted
from torch_lazy.runtime import closures
from torch_lazy.runtime.cache import disk


def _print_ops(args: argparse.Namespace) -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # End quietly in a pipe to `head`.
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


def _run_script(args: argparse.Namespace) -> None:
    """Whatever ends the script goes on to Python after the report, so the exit status is kept."""
    if not args.script.is_file():
        sys.exit(f"cannot run {args.script}: there is no such file")
    page = args.html and args.html.absolute()  # The script may change the directory.
    if page and (page.is_dir() or not page.parent.is_dir()):
        sys.exit(f"cannot write {args.html}: give a file in a folder that exists")
    importlib.import_module("torch_lazy.compat")
    sys.argv = [str(args.script), *args.arguments]
    sys.path[0] = str(args.script.resolve().parent)
    try:
        runpy.run_path(str(args.script), run_name="__main__")
    finally:
        try:
            closures.finish()
        except BaseExceptionGroup:
            traceback.print_exc()
        report = explain()
        try:
            print(f"\n{report}", flush=True)
        finally:  # A pipe to `head` may have closed.
            if page:
                page.write_text(report.html(), encoding="utf-8")


def _manage_cache(args: argparse.Namespace) -> None:
    sizes = disk.sizes()
    held = f"{counted(len(sizes), 'executable')}, {counted(sum(sizes), 'byte')}"
    if args.action == "clear":
        try:
            disk.clear()
        except OSError as error:
            sys.exit(f"cannot clear {config.cache_dir}: {error.strerror}")
        print(f"Removed {held}, from {config.cache_dir}")
        return
    print(
        f"Folder: {config.cache_dir}\nHolds: {held}\nLimit: {counted(config.cache_bytes, 'byte')}"
    )
    if reason := disk.refusal():
        print(f"Not in use: {reason}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m torch_lazy")
    commands = parser.add_subparsers(required=True, metavar="command")
    listing = commands.add_parser("ops", help="show how each op is recorded and compiled")
    listing.add_argument("patterns", nargs="*", help="such as add, add.Tensor or 'linalg_*'")
    listing.add_argument("--backend", action="append", help="show only this one; may be repeated")
    listing.set_defaults(run=_print_ops)
    running = commands.add_parser("run", help="run a script with the device loaded, and explain it")
    running.add_argument("--html", type=Path, metavar="FILE", help="write the report as a page too")
    running.add_argument("script", type=Path)
    running.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the script")
    running.set_defaults(run=_run_script)
    cache = commands.add_parser("cache", help="show or empty the disk cache")
    cache.add_argument("action", choices=["info", "clear"])
    cache.set_defaults(run=_manage_cache)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
