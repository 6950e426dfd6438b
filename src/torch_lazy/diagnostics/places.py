"""Which of the logged events cost time, and what a user can do about each."""

from torch_lazy.diagnostics.summary import Finding, counted
from torch_lazy.runtime import events

_Places = dict[tuple[str, str, str], events.Tally]

_FIXES_BY_CAUSE = {
    events.READ: "Read the value after the step, with add_step_closure, or keep it on the device.",
    events.VALIDATION: "Pass validate_args=False to the distribution.",
    events.LONG_TAPE: "Call mark_step() once in each iteration, for a smaller graph.",
    events.FLAG: "Ops run under the flags of their call. Set each flag once, before the loop.",
}
_FIXES = {
    "cut": "This op needs its operands' values. Move it to the start or the end of the step.",
    "fallback": (
        "Use an op whose result's shape does not depend on data, such as torch.where for a mask. "
        "For a custom op, call register_shape_function."
    ),
    "backend fallback": "Use ops that the backend has: see python -m torch_lazy ops.",
    "recompile": "Nothing, if it happens once. Otherwise keep that the same in every step.",
    "not compiled": "It was interpreted. Keep that value fixed, or mend the compiler's error.",
    "mismatch": "Nothing: the results are right. Send the script to the compiler's makers.",
    "not checked": "Make room, in memory or in config.cache_dir's file system.",
}
_IN_BACKWARD = (
    "This is in the backward pass: change the forward op that it belongs to, or the hook or the "
    "autograd.Function that calls it."
)


def costly_places(places: _Places) -> list[Finding]:
    """It leaves out planned cuts, the read that ends each step, and what is outside the loop."""
    cuts = {key: tally.count for key, tally in places.items() if key[0] == "cut"}
    most = max(cuts.values(), default=0)
    regular = [key for key, count in cuts.items() if 2 * count >= most]
    findings = []
    for key, tally in places.items():
        kind, cause, site = key
        ends_step = regular == [key] and cause == events.READ
        is_set_up = kind in ("cut", "fallback") and tally.count == 1 < most
        is_covered = kind == "cut" and ("fallback", cause, site) in places
        if not (ends_step or is_set_up or is_covered or cause in events.PLANNED):
            findings.append(_finding(kind, cause, site, tally, places.get(("cut", cause, site))))
    return findings


def _finding(
    kind: str, cause: str, site: str, tally: events.Tally, cuts: events.Tally | None
) -> Finding:
    fix, seconds = _FIXES_BY_CAUSE.get(cause, _FIXES[kind]), tally.seconds
    if tally.is_in_backward and kind in ("cut", "fallback"):
        fix = _IN_BACKWARD
    cause, *details = cause.split("\n")
    summary = {
        "cut": f"{counted(tally.count, 'cut')} by {cause}",
        "fallback": f"{counted(tally.count, 'fallback')} of {cause}",
        "backend fallback": f"{counted(tally.count, 'fallback')} of {cause}, out of the backend",
        "recompile": f"{counted(tally.count, 'recompile')} of {cause}",
        "not compiled": f"{counted(tally.count, 'missed compile')} of {cause}",
        "mismatch": f"a mismatch in {cause}",
        "not checked": f"no check of {cause}",
    }[kind]
    if kind == "fallback" and cuts is not None:
        kind, seconds = "cut", seconds + cuts.seconds
        summary += f", with {counted(cuts.count, 'cut')}"
    return Finding(kind, site, summary, tuple(details), seconds, fix)
