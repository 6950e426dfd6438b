"""As much of pytest as the GPU's cases use, for `gpu_report.py` on a machine that lacks it."""

import argparse
import contextlib
import importlib
import inspect
import itertools
import os
import re
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest import SkipTest, mock


def fixture(function=None, *, autouse=False, scope="function", params=None, ids=None):
    def marked(function):
        function.fixture = SimpleNamespace(autouse=autouse, scope=scope, params=params)
        return function

    return marked(function) if function else marked


def _noting(kind, note):
    def marked(test):
        vars(test).setdefault(kind, []).append(note)
        return test

    return marked


def _parametrize(names, values, ids=None):
    rows = [
        {names: x} if isinstance(names, str) else dict(zip(names, x, strict=True)) for x in values
    ]
    return _noting("tables", rows)


mark = SimpleNamespace(
    parametrize=_parametrize,
    skipif=lambda condition, reason: _noting("skips", condition and reason),
)


def hookimpl(**_):
    return lambda hook: hook


def skip(reason):
    raise SkipTest(reason)


def fail(reason):
    raise AssertionError(reason)


@contextlib.contextmanager
def raises(kinds, match=""):
    caught = SimpleNamespace()
    try:
        yield caught
    except kinds as error:
        caught.type, caught.value = type(error), error
        assert re.search(match, str(error)), f"the error does not match {match!r}"
    else:
        fail(f"it did not raise {kinds}")


@contextlib.contextmanager
def warns(kind, match=""):
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    assert any(isinstance(x.message, kind) and re.search(match, str(x.message)) for x in caught)


class MonkeyPatch(contextlib.ExitStack):
    @classmethod
    def context(cls):
        return cls()

    def setattr(self, target, *rest):
        self.enter_context((mock.patch if len(rest) == 1 else mock.patch.object)(target, *rest))

    def setenv(self, name, value):
        self.enter_context(mock.patch.dict(os.environ, {name: value}))


class Scope(contextlib.ExitStack):
    """The fixtures of one test, or without a `session` those that all tests share."""

    def __init__(self, fixtures, values, session=None):
        super().__init__()
        self.fixtures, self.values, self.session = fixtures, values, session or self

    def call(self, function, param=None):
        request = SimpleNamespace(param=param)
        names = inspect.signature(function).parameters
        return function(*(request if name == "request" else self.value(name) for name in names))

    def value(self, name):
        if name not in self.values:
            function = self.fixtures[name]
            if function.fixture.scope != "function" and self.session is not self:
                return self.session.value(name)
            made = self.call(function, self.values.get(f"{name} param"))
            if inspect.isgenerator(made):
                self.callback(next, made, None)
            self.values[name] = next(made) if inspect.isgenerator(made) else made
        return self.values[name]


def cases(test, fixtures):
    """Each one's name, with its parameters in pytest's order, and their values."""
    used = (x for x in inspect.signature(test).parameters if x in fixtures)
    params = {name: fixtures[name].fixture.params for name in used}
    tables = [[{f"{name} param": x} for x in each] for name, each in params.items() if each]
    for rows in itertools.product(*tables, *getattr(test, "tables", ())):
        values = {name: x for row in rows for name, x in row.items()}
        words = (x if isinstance(x, str | int) else name for name, x in values.items())
        yield f"{test.__name__}[{'-'.join(map(str, words))}]", values


def is_selected(name, selection):
    def truth(word):
        return word[0] if word[0] in ("and", "or", "not") else str(word[0] in name)

    return eval(re.sub(r"[^\s()]+", truth, selection) or "True")


def outcome_of(test, scope, errors):
    try:
        for reason in filter(None, getattr(test, "skips", ())):
            skip(reason)
        with warnings.catch_warnings(), scope:
            for kind in errors:
                warnings.simplefilter("error", kind)
            scope.values["monkeypatch"] = scope.enter_context(MonkeyPatch())
            scope.values["tmp_path_factory"] = folders = scope.session.value("tmp_path_factory")
            scope.values["tmp_path"] = folders.mktemp("test")
            for name in (x for x in scope.fixtures if scope.fixtures[x].fixture.autouse):
                scope.value(name)
            scope.call(test)
    except SkipTest:
        return "skipped"
    except Exception:
        traceback.print_exc(file=sys.stdout)
        return "failed"
    return "passed"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("-k", default="")
    parser.add_argument("-o", help="ignored")
    parser.add_argument("-p", help="a module to import first")
    args, _ = parser.parse_known_args()
    if args.p:
        importlib.import_module(args.p)
    sys.path[:0] = map(str, args.file.parents[:2])
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as root:

        def folder(name):
            return Path(tempfile.mkdtemp(prefix=name, dir=root))

        def add_filter(_, line):
            module, _, kind = line.removeprefix("error::").rpartition(".")
            errors.append(getattr(importlib.import_module(module), kind))

        conftest, errors, counts = importlib.import_module("conftest"), [], Counter()
        cache = SimpleNamespace(mkdir=folder)
        conftest.pytest_configure(SimpleNamespace(addinivalue_line=add_filter, cache=cache))
        names = vars(conftest) | vars(importlib.import_module(args.file.stem))
        functions = {name: x for name, x in names.items() if inspect.isfunction(x)}
        fixtures = {name: x for name, x in functions.items() if hasattr(x, "fixture")}
        with Scope(fixtures, {"tmp_path_factory": SimpleNamespace(mktemp=folder)}) as session:
            for test in (x for name, x in functions.items() if name.startswith("test_")):
                for name, values in cases(test, fixtures):
                    if is_selected(name, args.k):
                        outcome = outcome_of(test, Scope(fixtures, values, session), errors)
                        counts[outcome] += 1
                        print(outcome, name)
    print(", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items())))
    sys.exit(bool(counts["failed"]) or not counts)


if __name__ == "__main__":
    main()
