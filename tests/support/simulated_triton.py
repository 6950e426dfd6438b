"""A pytest plug-in that lets Inductor compile for the simulated GPU, as if that were an H100.

It needs PyTorch's CUDA build. Triton's interpreter runs the kernels. A process cannot both
interpret and compile them, so at the end this file runs as a script, which compiles each for sm90.
"""

import contextlib
import os
import subprocess
import sys
import types
from pathlib import Path

os.environ["TRITON_INTERPRET"] = "0" if __name__ == "__main__" else "1"

import numpy as np
import pytest
import torch
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import async_compile
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime import triton_helpers, triton_heuristics
from torch.utils import _triton
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder

H100 = types.SimpleNamespace(
    name="NVIDIA H100", major=9, minor=0, multi_processor_count=132, warp_size=32,
    regs_per_multiprocessor=65536, max_threads_per_multi_processor=2048, max_threads_per_block=1024,
    total_memory=80 << 30, L2_cache_size=50 << 20, shared_memory_per_block_optin=227 << 10,
    gcnArchName="NVIDIA H100",
)  # fmt: skip

# The interpreter lacks libdevice.
FUNCTIONS = {
    "erf": torch.erf, "exp": torch.exp, "expm1": torch.expm1, "floor": torch.floor,
    "isinf": torch.isinf, "isnan": torch.isnan, "log1p": torch.log1p, "pow": torch.pow,
    "rsqrt": torch.rsqrt, "sqrt": torch.sqrt, "tanh": torch.tanh, "signbit": torch.signbit,
    "trunc": torch.trunc, "log": torch.log, "sin": torch.sin, "cos": torch.cos,
}  # fmt: skip

kernels: dict[str, str] = {}
"""The name of each source."""


def _pretend_to_be_an_h100():
    target = GPUTarget("cuda", 90, 32)
    triton.runtime.driver.set_active(types.SimpleNamespace(get_current_target=lambda: target))
    triton_helpers.set_driver_to_gpu = lambda: None
    _triton.has_triton = lambda: True
    vars(torch.cuda).update(
        get_device_properties=lambda device=None: H100,
        get_device_capability=lambda device=None: (9, 0),
        is_bf16_supported=lambda including_emulation=True: True,
    )
    CudaInterface.get_device_properties = staticmethod(torch.cuda.get_device_properties)
    CudaInterface.current_device = staticmethod(torch.cuda.current_device)
    CudaInterface.is_bf16_supported = staticmethod(torch.cuda.is_bf16_supported)
    CudaInterface.is_available = staticmethod(lambda: True)
    select = torch._C._select_conv_backend

    def select_for_convolution(input, weight, *args, **options):
        """C++ asks the driver whether cuDNN takes bfloat16, and so which layout results have."""
        backend = select(input, weight, *args, **options)
        is_misled = input.is_cuda and input.dtype is torch.bfloat16 and backend.name == "Slow2d"
        return type(backend).Cudnn if is_misled else backend

    torch._C._select_conv_backend = select_for_convolution


def _in_numpy(function):
    def call(*operands):
        arrays = (torch.as_tensor(np.array(_data_of(x))) for x in operands)
        result = function(*arrays).numpy()
        like = next(x for x in operands if isinstance(x, triton.language.tensor))
        dtype = triton.language.int1 if result.dtype == bool else like.dtype
        kind = triton.language.block_type(dtype, list(result.shape)) if like.shape else dtype
        return triton.language.tensor(type(like.handle)(result, dtype), kind)

    return call


def _data_of(x):
    return x.handle.data if isinstance(x, triton.language.tensor) else x


def _run_kernels_on_the_host():
    import simulated_gpu

    load, run = async_compile.AsyncCompile.triton, triton_heuristics.CachingAutotuner.run

    def noting(self, name, source, device_str="cuda"):
        kernels[source] = name
        return load(self, name, source, device_str)

    def launch(kernel, *args, **options):
        with torch.no_grad(), np.errstate(all="ignore"):
            simulated_gpu.launch(lambda *given: run(kernel, *given, **options), args)

    def atomic(builder, op, *operands):
        """The interpreter's own reads a broadcast operand as if it were dense."""
        dense = (type(x)(np.ascontiguousarray(x.data), x.dtype) for x in operands[:3])
        return stock_atomic(builder, op, *dense, *operands[3:])

    def cast(builder, value, kind):
        """Its own cuts a bfloat16 short, where a GPU rounds to the nearest."""
        if kind.scalar != triton.language.bfloat16 or value.dtype.scalar == kind.scalar:
            return stock_cast(builder, value, kind)
        rounded = torch.as_tensor(np.array(value.data)).bfloat16().view(torch.uint16)
        return type(value)(rounded.numpy(), kind.scalar)

    def patch_tensor(tensor, scope):
        """Triton 3.6 makes an index of an array of one element, which NumPy 2.5 refuses."""
        stock_patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda x: int(x.handle.data.item()))

    stock_patch, interpreter._patch_lang_tensor = interpreter._patch_lang_tensor, patch_tensor
    stock_atomic, stock_cast = InterpreterBuilder.create_atomic_rmw, InterpreterBuilder.cast_impl
    InterpreterBuilder.create_atomic_rmw, InterpreterBuilder.cast_impl = atomic, cast
    async_compile.AsyncCompile.triton = noting
    triton_heuristics.CachingAutotuner.run = launch
    for name, function in FUNCTIONS.items():
        setattr(triton_helpers.libdevice, name, _in_numpy(function))
    torch._C._cuda_getCurrentRawStream = lambda index: 0
    torch._C._dynamo.guards._empty_strided_cuda = lambda size, stride, dtype: torch.empty_strided(
        size, stride, dtype=dtype, device="cuda"
    )
    torch.cuda._DeviceGuard = lambda index: contextlib.nullcontext()


@pytest.fixture(autouse=True, scope="session")
def every_kernel_compiles_for_sm90(tmp_path_factory):
    yield
    folder = tmp_path_factory.mktemp("kernels")
    for number, (source, name) in enumerate(kernels.items()):
        (folder / f"{name}.{number}").write_text(source)
    done = subprocess.run([sys.executable, __file__, folder], capture_output=True, text=True)
    assert done.returncode == 0 and int(done.stdout) == len(kernels), done.stderr[-5000:]


def _compile_all(folder):
    count = 0
    for path in folder.iterdir():
        kernel = getattr(PyCodeCache.load(path.read_text()), path.stem)
        kernel.configs = kernel.configs[:1]
        kernel.precompile(warm_cache_only=True)
        count += ".target sm_90" in kernel.compile_results[0].kernel.asm["ptx"]
    return count


if __name__ == "__main__":
    _pretend_to_be_an_h100()
    torch._inductor.config.use_static_cuda_launcher = False
    print(_compile_all(Path(sys.argv[1])))
else:
    _run_kernels_on_the_host()
    _pretend_to_be_an_h100()
