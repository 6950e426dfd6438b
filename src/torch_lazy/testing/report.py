"""The known exceptions, and the summary of a run."""

import tomllib
from collections.abc import Iterable, Sequence
from pathlib import Path

from torch_lazy.testing.results import Result

_OUR_EXCEPTIONS = Path(__file__).with_name("exceptions.toml")
_FAILURES_SHOWN = 3


def exceptions_for(tables: Iterable[str], files: Iterable[Path]) -> dict[str, str]:
    """Why each subject is known to differ, from the tables of those names in each file."""
    reasons: dict[str, str] = {}
    for path in (_OUR_EXCEPTIONS, *files):
        try:
            listed = tomllib.loads(path.read_text())
        except tomllib.TOMLDecodeError as error:
            raise ValueError(f"{path} is not valid TOML: {error}") from None
        for title, table in listed.items():
            if not isinstance(table, dict) or not all(
                isinstance(reason, str) and reason for reason in table.values()
            ):
                raise ValueError(
                    f"{path}: {title!r} must be a table, named after a backend or [all], of lines "
                    f'such as "linalg.eig" = "the reason", with the name in quotes'
                )
        for title in tables:
            reasons |= listed.get(title, {})
    return reasons


def summarise(
    results: Sequence[Result], exceptions: dict[str, str], *, values_only: bool = False
) -> bool:
    """Print the figures and every difference. Gives whether the run passed.

    A run that is `values_only` counted no fallbacks, and left out cases that may need an exception.
    """
    ran = [each for each in results if each.cases or each.failures]
    known = [each for each in ran if each.failures and each.name in exceptions]
    failed = [each for each in ran if each.failures and each.name not in exceptions]
    stale = [each for each in ran if not each.failures and each.name in exceptions]
    stale = [] if values_only else stale
    for each in known:
        print(f"known  {each.name}: {exceptions[each.name]}")
    for each in failed:
        print(f"FAILED {each.name}")
        for failure in each.failures[:_FAILURES_SHOWN]:
            print(f"         {failure}")
        if len(each.failures) > _FAILURES_SHOWN:
            print(f"         and {len(each.failures) - _FAILURES_SHOWN} more")
    for each in stale:
        print(f"STALE  {each.name} matches eager now; remove it from the exceptions")

    titles = ("match eager", "no fallback", "in float32")[: 1 if values_only else None]
    print(f"\n{'':11}{'cases':>8}{''.join(f'{x:>20}' for x in titles)}")
    for suite in dict.fromkeys(each.suite for each in ran):
        own = [each for each in ran if each.suite == suite]
        # What raised or crashed may have had no chance to fall back, so it must match to count.
        shares = (
            _share([not x.failures for x in own]),
            _share([not x.failures and not x.fallbacks for x in own]),
            _share([not x.failures and not x.float32_fallbacks for x in own if x.float32_cases]),
        )[: len(titles)]
        print(f"{suite:11}{sum(x.cases for x in own):8}{''.join(f'{x:>20}' for x in shares)}")
    print(f"\n{len(failed)} failed, {len(known)} known exceptions, {len(stale)} stale exceptions")
    return bool(ran) and not failed and not stale


def _share(flags: list[bool]) -> str:
    return f"{sum(flags)}/{len(flags)} {sum(flags) / len(flags):6.1%}" if flags else "-"
