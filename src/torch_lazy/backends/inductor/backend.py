"""The backend contract, on Inductor's code generator."""

import contextlib
import functools
import importlib.util
import os
import pickle
import shutil
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from torch_lazy import worker
from torch_lazy._torch.dispatch import aten
from torch_lazy._torch.inductor import user_config
from torch_lazy._torch.modes import no_user_modes
from torch_lazy._torch.pickling import dumps
from torch_lazy.backends import settings
from torch_lazy.backends.base import Backend, BackendUnavailable, Executable, unapplied_patches
from torch_lazy.backends.inductor.cpu.executable import Built, InductorExecutable, build_library
from torch_lazy.backends.inductor.cuda.executable import Module, TritonExecutable, build_module
from torch_lazy.backends.inductor.passes.channels_last import with_channels_last
from torch_lazy.backends.inductor.passes.decompositions import improved, improved_for_cpu
from torch_lazy.backends.inductor.passes.own_kernels import with_own_kernels
from torch_lazy.backends.inductor.passes.padding import with_matmuls_padded
from torch_lazy.backends.inductor.passes.prepack import with_weights_prepared
from torch_lazy.backends.inductor.passes.stencils import with_stencils_out_of_place
from torch_lazy.backends.inductor.passes.workarounds import gets_wrong, reworded
from torch_lazy.config import config
from torch_lazy.graph import Device, Graph, Node
from torch_lazy.graph.passes.narrowing import with_matmuls_narrowed
from torch_lazy.graph.passes.pipeline import run_passes
from torch_lazy.graph.passes.sums import with_summed_matmuls_joined
from torch_lazy.graph.sizes import sizes_at
from torch_lazy.memory import hardware

if TYPE_CHECKING:
    from torch_lazy._torch.inductor.codegen import Code

OPTIMISATIONS = {
    "narrowing": with_matmuls_narrowed,
    "sums": with_summed_matmuls_joined,
    "stencils": with_stencils_out_of_place,
    "own_kernels": with_own_kernels,
    "prepack": with_weights_prepared,
    "padding": with_matmuls_padded,
    "channels_last": with_channels_last,
}
"""The passes that `config.skip_passes` can turn off, in order."""
_CPU_ONLY = ("own_kernels", "prepack")

_OPTIONS = {
    # Round to bfloat16 and float16 wherever eager does.
    "emulate_precision_casts": True,
    # Without these, an ATen kernel whose strides differ from its meta kernel's is misread.
    "size_asserts": True,
    # We take the Python wrapper's text, and build the kernels in it ourselves.
    "cpp_wrapper": False,
    "compile_threads": 1,
    # It would put off each weight's gradient until the optimizer, keeping every activation.
    "reorder_for_locality": False,
    # It would time matmuls on the GPU, beside the training.
    "shape_padding": False,
}


class InductorBackend(Backend):
    accepts_donations = True
    accepts_regions = True
    accepts_sizes = True
    _takes_recurrent_ops = True
    _serves_any_gpu = True

    def supports(self, node: Node) -> bool:
        # A worker does not know the user's custom ops.
        is_known = node.op.namespace in ("aten", "torch_lazy") or worker.local.worker is None
        return is_known and not gets_wrong(node)

    def compile(self, graph: Graph) -> Executable:
        return _loaded(_in_a_safe_place(_build, graph), graph)

    def text(self, graph: Graph) -> str:
        """The graph, and then the code that Inductor generates for it."""
        try:
            return f"{graph}\n\n{_in_a_safe_place(_source, graph)}"
        except Exception as error:
            return f"{graph}\n\nInductor generated no code: {error}"

    def fits_sizes(self, executable: Executable, sizes: Sequence[int]) -> bool:
        return isinstance(executable, _Loaded) and executable.fits(sizes)

    def serialize(self, executable: Executable) -> bytes | None:
        # A subclass or an executor may have wrapped it.
        return pickle.dumps(executable.built) if isinstance(executable, _Loaded) else None

    def deserialize(self, payload: bytes, graph: Graph) -> Executable:
        return _loaded(pickle.loads(payload), graph)

    def cache_key(self) -> str:
        return repr((_variables(), user_config.overrides()))

    def devices(self) -> Sequence[Device]:
        return hardware.devices()


_Loaded = InductorExecutable | TritonExecutable


def _loaded(built: Built | Module, graph: Graph) -> Executable:
    unapplied_patches.update(built.unapplied)
    if isinstance(built, Module):
        return TritonExecutable(built, graph)
    return InductorExecutable(built)


@functools.cache
def _variables() -> list[tuple[str, str]]:
    """Inductor's, less those that change no code. It reads them once, as we do."""
    ignored = ("TORCHINDUCTOR_CACHE_DIR", "TORCHINDUCTOR_COMPILE_THREADS")
    names = [x for x in os.environ if x.startswith("TORCHINDUCTOR_") and x not in ignored]
    # A process whose compiler is missing builds nothing, and takes what the usual one has built.
    compiler = [("CXX", path)] if (path := shutil.which(os.environ.get("CXX", ""))) else []
    return [(name, os.environ[name]) for name in sorted(names)] + compiler


def _rewritten(graph: Graph) -> Graph:
    skipped = settings.of_this_compile().skip_passes + _CPU_ONLY * (graph.device.type == "cuda")
    return run_passes(graph, {**OPTIMISATIONS, "workarounds": reworded}, skipped)


def _prepared(graph: Graph) -> Graph:
    # This takes seconds, which a program that compiles nothing should not pay.
    from torch_lazy._torch.inductor import codegen

    if not codegen.has_cpp_compiler():
        raise BackendUnavailable(
            "Inductor needs a C++ compiler and found none; install g++ or name one in CXX"
        )
    return _rewritten(graph)


def _generate(graph: Graph) -> "Code":
    from torch_lazy._torch.inductor import codegen

    gpu = torch.device(*graph.device) if graph.device.type == "cuda" else None
    if gpu and importlib.util.find_spec("triton") is None:
        raise BackendUnavailable("Inductor needs Triton for a GPU; pip install triton")

    def make_inputs(symbols: Sequence[Any]) -> list[torch.Tensor]:
        return [
            torch.empty_strided(
                *sizes_at((value.shape, stride), symbols), dtype=value.dtype, device=gpu
            )
            for value, stride in zip(graph.inputs, graph.input_strides, strict=True)
        ]

    module = _writing_in_place(graph)
    with torch.cuda.device(gpu) if gpu else contextlib.nullcontext():
        return codegen.generate(
            module, make_inputs, graph.symbols, _OPTIONS, improved if gpu else improved_for_cpu
        )


def _build(graph: Graph) -> Built | Module:
    graph = _prepared(graph)
    return (build_module if graph.device.type == "cuda" else build_library)(_generate(graph), graph)


def _source(graph: Graph) -> str:
    with no_user_modes():
        return _generate(_prepared(graph)).source


def _in_a_safe_place(work: Callable[[Graph], Any], graph: Graph) -> Any:
    """Never on a thread beside the user's: Inductor patches PyTorch and rewinds its generator."""
    if worker.local.worker is None:
        return work(graph)
    if config.print_passes:
        _rewritten(graph)  # Nobody sees what a worker prints.
    # A function, such as a custom pass, may not exist there.
    chosen = {name: x for name, x in user_config.overrides().items() if not callable(x)}
    job = functools.partial(_in_worker, work, graph, settings.of_this_compile(), chosen)
    return worker.local.worker.call(dumps(job))


def _in_worker(
    work: Callable[[Graph], Any], graph: Graph, users: settings.Settings, chosen: dict[str, Any]
) -> bytes:
    users.apply()
    with no_user_modes(), user_config.overriding(chosen):
        return pickle.dumps(work(graph))


def _writing_in_place(graph: Graph) -> torch.fx.GraphModule:
    """The graph with each donated output copied into its donor, and no longer returned.

    Inductor turns such a final copy into a store by the kernel that computes the value.
    """
    module = graph.to_fx()
    inputs = module.graph.find_nodes(op="placeholder")
    end = module.graph.output_node()
    outputs = list(end.args[0])  # type: ignore[arg-type]
    with module.graph.inserting_before(end):
        for output, donor in graph.donations.items():
            module.graph.call_function(aten.copy_.default, (inputs[donor], outputs[output]))
    end.args = (tuple(node for i, node in enumerate(outputs) if i not in graph.donations),)
    module.recompile()
    return module
