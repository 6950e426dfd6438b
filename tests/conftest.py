import os

# Or transformers would look on its hub for kernels to give the eager models.
os.environ.setdefault("USE_HUB_KERNELS", "0")
os.environ.setdefault("HF_HUB_OFFLINE", "1")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
# A mismatch also fails the processes that tests start.
os.environ["PYTHONWARNINGS"] = ",".join(
    f"error:backend '{name}' {fault}"
    for name in ("checking", "inductor", "torchscript", "xla")
    for fault in ("and the interpreter disagree", "failed to compile")
)

import contextlib
import gc
import signal
from types import SimpleNamespace

import pytest
import torch
from helpers import CheckingBackend, use

import torch_lazy
from torch_lazy.backends.base import unapplied_patches
from torch_lazy.graph import check
from torch_lazy.graph.node import map_values
from torch_lazy.native import build
from torch_lazy.runtime import cuts
from torch_lazy.runtime.cache import disk
from torch_lazy.runtime.compile import policy, queue
from torch_lazy.runtime.execute import interpreter, speed_check

USUAL_LIBRARY = f"{build.key()}{disk.LIBRARY_SUFFIX}"

gc.set_threshold(100_000)  # Imports and compiles would spend a quarter of their time collecting.
torch_lazy.register_backend("checking", CheckingBackend)


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "error::torch_lazy.MismatchWarning")
    config.addinivalue_line("filterwarnings", "error::torch_lazy.UncompiledOpWarning")
    # Before collection, which makes lazy tensors and so would load a library with the usual flags.
    if torch_lazy.config.native != "off":
        build.FLAGS += os.environ.get("NATIVE_FLAGS", "-Wall -Wextra -Werror").split()
        torch_lazy.config.cache_dir = config.cache.mkdir("native") / "cache"
        torch_lazy.config.native = "on"


def pytest_collection_finish():
    gc.freeze()


@pytest.hookimpl(trylast=True)
def pytest_runtest_logfinish():
    """Or each collection, and each search for poisoned state, would walk all that is imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def meta_kernels_are_asked_once():
    """The checking backend meets the same nodes again and again, and they are half of its time."""
    fake_results, known = check.fake_results, {}

    def remembered(op, args, kwargs, sizes):
        types = map_values(lambda x: [x.dtype, x.shape], (args, [*kwargs.items()]))
        key = op, repr((types, sizes, torch.get_default_dtype()))
        if key not in known:
            known[key] = fake_results(op, args, kwargs, sizes)
        return known[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(check, "fake_results", remembered)
        yield


@pytest.fixture(autouse=True)
def ctrl_c_works():
    """A shell starts a background job with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture(autouse=True)
def compiled_results_are_seen():
    """A checked run gives the interpreter's values, and a test would learn nothing from those."""
    torch_lazy.config.check = os.environ.get("TORCH_LAZY_CHECK", "off")


@pytest.fixture(autouse=True, scope="session")
def native_library():
    """Its file, which is kept between runs. Tests are on the native path unless that is off."""
    if torch_lazy.config.native == "off":
        return None
    torch.empty(0).to("lazy")
    return torch_lazy.config.cache_dir / f"{build.key()}{disk.LIBRARY_SUFFIX}"


@pytest.fixture(autouse=True)
def private_disk_cache(tmp_path_factory, native_library):
    folder = tmp_path_factory.mktemp("cache")
    torch_lazy.config.cache_dir = os.environ["TORCH_LAZY_CACHE_DIR"] = str(folder)
    if native_library:  # For the processes that the test starts.
        (folder / USUAL_LIBRARY).symlink_to(native_library)


@pytest.fixture(autouse=True)
def no_decisions_by_the_clock(monkeypatch):
    """Only `wait_compiles` starts a background compile, and no executable counts as slower."""
    monkeypatch.setattr(policy, "SECONDS_PER_GRAPH", 1e9)
    monkeypatch.setattr(speed_check, "SLACK_SECONDS", 1e9)


@pytest.fixture(autouse=True)
def fresh_device():
    """Each test starts on the interpreter, with nothing pending, cached or counted."""
    use("interpreter")
    cuts.cache.clear()
    CheckingBackend.graphs.clear()
    torch_lazy.metrics.reset()
    torch.manual_seed(0)
    yield
    use("interpreter")
    with contextlib.suppress(Exception):
        torch_lazy.mark_step(wait=True)
    queue.wait()
    queue.ended.clear()
    assert not unapplied_patches, "a patch does not fit the torch that the tests pin"


@pytest.fixture(params=["interpreter", "checking"])
def backend(request):
    """Run the test on the interpreter, and again through the pure IR. Neither needs a compiler."""
    use(request.param)
    return request.param


@pytest.fixture(params=["interpreter", "checking", "inductor"])
def every_backend(request):
    """As `backend`, and through Inductor too, which takes seconds for each graph."""
    use(request.param)
    return request.param


@pytest.fixture(scope="session")
def get_ranks(tmp_path_factory):
    """Call it for two processes in a gloo group. They are reused until a test breaks them."""
    if not torch.distributed.is_available():
        pytest.skip("this build of PyTorch has no torch.distributed")
    from ranks import Ranks

    pairs = []

    def sound_pair():
        if pairs and not pairs[0].is_sound:
            pairs.pop().close()
        if not pairs:
            pairs.append(Ranks(tmp_path_factory.mktemp("ranks")))
        return pairs[0]

    yield sound_pair
    for pair in pairs:
        pair.close()


@pytest.fixture
def ranks(get_ranks):
    return get_ranks()


@pytest.fixture
def native_setting(native_library):
    """For a test that turns the native path off and on."""
    if native_library is None:
        pytest.skip("the native path is off")
    yield
    torch_lazy.config.native = "on"


@pytest.fixture(params=["on", "off"], ids=["native", "python"])
def both_paths(request, native_setting):
    torch_lazy.config.native = request.param


@pytest.fixture
def python_interpreter(monkeypatch):
    """For a test that hooks into the interpreter's loop. Recording stays as it is."""
    monkeypatch.setattr(interpreter, "native", SimpleNamespace(is_on=False))
