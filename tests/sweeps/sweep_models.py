"""Each architecture of transformers and diffusers that can be made tiny, compared with eager.

It compares the outputs, the gradients and `generate`, at batch sizes 1 and 2. What eager cannot run
is left out.
"""

import argparse
import collections
import copy
import functools
import logging
import os
import resource
import sys
import traceback
import warnings

os.environ.setdefault("USE_HUB_KERNELS", "0")
os.environ.setdefault("HF_HUB_OFFLINE", "1")

import tiny_diffusers
import tiny_transformers
import torch
from helpers import CPU, LAZY, count, use
from torch.utils._pytree import tree_leaves

import torch_lazy
from torch_lazy import system
from torch_lazy.runtime import cuts
from torch_lazy.testing.workers import run_all

LIBRARIES = {"transformers": tiny_transformers, "diffusers": tiny_diffusers}
MAX_PARAMETERS = 12_000_000
MAX_BYTES = 4 << 30
TOLERANCE = 2e-3
"""Of the largest value in a result."""
MATCHES, NOT_RUN = "matches", "not run in eager"


def tensors_in(output):
    return [x for x in tree_leaves(output) if isinstance(x, torch.Tensor)]


def forward(model, inputs):
    with torch.no_grad():
        return tensors_in(model.eval()(**inputs))


def backward(model, inputs):
    outputs = [x for x in tensors_in(model.train()(**inputs)) if x.requires_grad]
    loss = sum(x.nan_to_num(0, 0, 0).sin().mean() for x in outputs)
    loss.backward()
    # Together, since a gradient that should be zero is all rounding.
    return [loss, torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])]


def generate(model, inputs):
    prompt = {name: x for name, x in inputs.items() if name != "decoder_input_ids"}
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    options |= {"decoder_start_token_id": 0} if model.config.is_encoder_decoder else {}
    return tensors_in(model.eval().generate(**prompt, **options))


def run(action, model, inputs, device):
    model = copy.deepcopy(model).to(device)
    torch.manual_seed(0)
    results = action(model, {name: x.to(device, copy=True) for name, x in inputs.items()})
    return [each.detach().cpu() for each in results]


def first_that_runs(library, kind):
    """A model, and the number of the guess at its inputs."""
    for make in library.makers(kind):
        try:
            with torch.device("meta"):
                if sum(x.numel() for x in make().parameters()) > MAX_PARAMETERS:
                    continue
            torch.manual_seed(0)
            model = make()
            guesses = [*library.inputs_for(model, 1)]
        except Exception:
            continue
        for number, inputs in enumerate(guesses):
            try:
                if run(forward, model, inputs, CPU):
                    return model, number
            except Exception:
                pass
    raise LookupError(kind)


def assert_close(found, wanted):
    assert len(found) == len(wanted), f"{len(found)} results, not {len(wanted)}"
    for x, y in zip(found, wanted, strict=True):
        is_inexact = y.is_floating_point() and y.numel()
        scale = float(y.nan_to_num(0, 0, 0).abs().clamp_max(1e4).max()) if is_inexact else 0
        tolerance = TOLERANCE * bool(is_inexact)
        torch.testing.assert_close(x, y, rtol=tolerance, atol=tolerance * scale, equal_nan=True)


def check(task, backend, batches):
    """Whether it matches, and what was compared or what went wrong."""
    # A default config may tie sizes together that we do not know of, and so ask for any amount.
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    library, kind = LIBRARIES[task[0]], task[1]
    use(backend)
    cuts.cache.clear()
    torch_lazy.metrics.reset()
    try:
        model, number = first_that_runs(library, kind)
    except Exception:
        return NOT_RUN, ""
    compared = []
    for batch in batches:
        inputs = [*library.inputs_for(model, batch)][number]
        for action in (forward, backward, generate):
            try:
                wanted = run(action, model, inputs, CPU)
            except Exception:
                continue
            try:
                assert_close(run(action, model, inputs, LAZY), wanted)
            except Exception as error:
                frames = traceback.extract_tb(error.__traceback__)
                where = next(x for x in reversed(frames) if "/torch/" not in x.filename)
                what = f"{where.filename}:{where.lineno}: {error!r:.400}"
                return "differs", f"{action.__name__}, batch {batch}, {what}"
            compared.append(action.__name__)
    if backend != "interpreter" and count("ExecuteInterpreted"):
        return "differs", "some of it was interpreted"
    return MATCHES, " ".join(dict.fromkeys(compared))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="model types or classes; all, if there are none")
    parser.add_argument("--backend", default="interpreter")
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--jobs", type=int, default=system.cores())
    parser.add_argument("--timeout", type=float, default=900, help="seconds for each model")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", category=torch_lazy.UncompiledOpWarning)
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    torch_lazy.config.check = "off"
    tasks = [(name, kind) for name, library in LIBRARIES.items() for kind in library.classes()]
    if unknown := set(args.models) - {kind for _, kind in tasks}:
        parser.error(f"there is no model {unknown.pop()!r}")
    tasks = [each for each in tasks if each[1] in args.models or not args.models]
    work = functools.partial(check, backend=args.backend, batches=args.batches)
    tally = collections.Counter()
    for (library, kind), result in run_all(work, tasks, args.jobs, args.timeout, "fork"):
        outcome, details = ("differs", result) if isinstance(result, str) else result
        tally[library, outcome] += 1
        print(f"{kind}: {outcome}: {details}", flush=True)
    for (library, outcome), number in sorted(tally.items()):
        print(f"{library}, {outcome}: {number}")
    sys.exit(any(outcome == "differs" for _, outcome in tally))


if __name__ == "__main__":
    main()
