"""The backend contract, through backends that use only public names."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import (
    LAZY,
    ROOT,
    SUPPORT,
    assert_matches_eager,
    assert_same,
    count,
    fallbacks,
    ramp,
    run_script,
    use,
)

import torch_lazy
from torch_lazy import config, mark_step, metrics

aten = torch.ops.aten


class Plain(torch_lazy.Backend):
    def compile(self, graph):
        return graph.to_fx()


class Box:
    """Data that the core cannot look into."""

    def __init__(self, tensor):
        self.tensor, self.ready = tensor, False


class Owner(torch_lazy.Backend):
    def __init__(self):
        self.graphs, self.results = [], []

    def upload(self, tensor, device):
        return Box(tensor)

    def download(self, data):
        return data.tensor

    def wait(self, data):
        data.ready = True

    def compile(self, graph):
        graph.check()
        self.graphs.append(graph)
        module = graph.to_fx()

        def run(*boxes):
            self.results = [Box(x) for x in module(*(box.tensor for box in boxes))]
            return self.results

        return run


def install(backend, compile="blocking"):
    torch_lazy.register_backend("mine", lambda: backend)
    use("mine", compile)
    return backend


def descend(device, steps=4):
    weight = ramp(3, 3).to(device).requires_grad_()
    for step in range(steps):
        (weight @ weight).sigmoid().cumsum(0).sum().backward()
        weight.data.sub_(weight.grad, alpha=0.1 / (step + 1))
        weight.grad = None
        mark_step()
        torch_lazy.wait_compiles()
    return weight


def test_one_method_is_enough():
    install(Plain())
    assert_matches_eager(descend)
    assert (count("BackendCompile"), count("ExecuteCompiled"), count("ExecuteInterpreted")) == (
        1,
        4,
        0,
    )


def test_owned_data_stays_in_the_backend_and_is_never_interpreted():
    install(Owner(), compile="background")
    assert_matches_eager(descend)
    assert (count("BackendUpload"), count("BackendDownload"), count("ExecuteInterpreted")) == (
        1,
        1,
        0,
    )


def test_an_owner_may_allow_interpreting():
    class Relaxed(Owner):
        may_interpret = True

    install(Relaxed(), compile="background")
    assert_matches_eager(descend)
    assert (count("ExecuteInterpreted"), count("ExecuteCompiled")) == (2, 2)


def test_scalars_are_uploaded_by_their_own_method():
    seen = []

    class Scalars(Owner):
        def upload_scalars(self, values, dtype, device):
            seen.append((list(values), dtype))
            return super().upload_scalars(values, dtype, device)

    install(Scalars())
    assert_same(ramp(2).to(LAZY) * 0.25 + 4.0, ramp(2) * 0.25 + 4.0)
    assert seen == [([0.25, 4.0], torch.float32)]


def test_only_a_wait_waits_for_results():
    backend = install(Owner())
    x = ramp(2).to(LAZY) + 1
    mark_step()
    assert [box.ready for box in backend.results] == [False]
    torch_lazy.wait_device_ops(["lazy"])
    assert [box.ready for box in backend.results] == [True]
    x += 1
    mark_step(wait=True)
    assert [box.ready for box in backend.results] == [True]


def test_fallbacks_and_failures_reach_owned_data():
    install(Owner())

    def program(device):
        x = ramp(6).to(device) + 0
        found = x.nonzero()
        x[1:5:2].copy_(x[:4:3])  # Too tangled to record: it writes to the data at once.
        mark_step()
        with pytest.raises(IndexError):
            x[torch.tensor([6])].tolist()
        return found, x * 2

    assert_matches_eager(program)


def test_changing_the_backend_carries_tensors_over():
    torch_lazy.register_backend("first", Owner)
    torch_lazy.register_backend("second", Owner)

    def program(device):
        x = ramp(2, 3).to(device).t()
        row = x[1]
        for name in ("first", "second", "checking", "xla", "interpreter", "first", "torchscript"):
            use(name)
            x.mul_(1.5).add_(1)
            mark_step()
        return x, row

    assert_matches_eager(program)


@pytest.mark.parametrize("base", [Plain, Owner])
def test_unsupported_nodes_run_on_the_fallback_device_and_are_counted(base):
    compiled = []

    class Partial(base):
        accepts_donations = True

        def supports(self, node):
            return node.op not in (aten.sigmoid.default, aten.cumsum.default)

        def compile(self, graph):
            compiled.append(graph)
            return super().compile(graph)

    backend = install(Partial())
    assert_matches_eager(descend)
    assert (count("aten::sigmoid"), count("aten::cumsum")) == (4, 4)
    assert fallbacks() == ["aten::cumsum", "aten::sigmoid"]
    assert len(compiled) == 2
    assert all(backend.supports(node) for graph in compiled for node in graph.nodes)


def test_a_backend_that_supports_nothing_still_gives_answers():
    class Nothing(Owner):
        def supported_ops(self):
            return ()

    install(Nothing())
    assert_matches_eager(descend)
    assert count("BackendCompile") == 0


def test_a_decomposition_is_used_only_if_all_of_it_is_supported():
    class Simple(Owner):
        def supported_ops(self):
            return {
                aten.exp.default,
                aten.neg.default,
                aten.add.Tensor,
                aten.reciprocal.default,
                aten.clone.default,
            }

        def decompositions(self):
            return {
                aten.sigmoid.default: lambda x: x.neg().exp().add_(1).reciprocal(),
                aten.tan.default: lambda x: x.sin() / x.cos(),
                aten.ceil.default: lambda x: NotImplemented,
                aten.abs.default: lambda x: x,
            }

    install(Simple())

    def program(device):
        x = ramp(5).exp().to(device)
        same = x.abs()
        results = x.sigmoid(), x.tan(), x.ceil(), same
        mark_step()
        same.neg_()
        return results, x

    assert_matches_eager(program)
    assert fallbacks() == ["aten::ceil", "aten::tan"]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda outputs: outputs * 2, "'mine' must return a sequence of 1 results.*returned 2"),
        (lambda outputs: outputs[0], "'mine' must return a sequence of 1 results.*Tensor"),
        (
            lambda outputs: [outputs[0][:1]],
            r"'mine' returned float32\[1\] for output 0.*float32\[3\]",
        ),
        (lambda outputs: [outputs[0].double()], r"'mine' returned float64\[3\]"),
        (lambda outputs: [outputs[0].tolist()], "'mine' returned a list"),
    ],
)
def test_wrong_results_are_reported_by_name_and_nothing_is_lost(spoil, message):
    class Faulty(Plain):
        def compile(self, graph):
            return lambda *inputs: spoil(graph.to_fx()(*inputs))

    install(Faulty())
    x = ramp(3).to(LAZY) + 1
    with pytest.raises(RuntimeError, match=message):
        mark_step()
    assert_same(x, ramp(3) + 1)


def test_wrong_results_of_a_stage_are_reported_by_name():
    class Faulty(Plain):
        def supports(self, node):
            return node.op is not aten.add.Tensor

        def compile(self, graph):
            return lambda *inputs: [x[:1] for x in graph.to_fx()(*inputs)]

    install(Faulty())
    x = ramp(3).to(LAZY)
    with pytest.raises(RuntimeError, match=r"'mine' returned float32\[1\] for output 0"):
        (x.neg() + x).cpu()


def test_a_backend_that_drops_clones_makes_no_aliases():
    class Thrifty(Plain):
        def compile(self, graph):
            return lambda x: [x] * len(graph.outputs)

    for _ in range(2):
        install(Thrifty())
        x = ramp(3).to(LAZY)
        y, z = x.clone(), x.clone()
        mark_step()
        use("interpreter")
        assert_same([y.add_(1), x, z], [ramp(3) + 1, ramp(3), ramp(3)])


def test_a_wrong_opaque_result_is_reported_on_download():
    class Faulty(Owner):
        def compile(self, graph):
            return lambda *inputs: [Box(torch.zeros(7))]

    install(Faulty())
    with pytest.raises(RuntimeError, match=r"'mine' returned float32\[7\] for a download"):
        (ramp(3).to(LAZY) + 1).cpu()


class Broken(Plain):
    def compile(self, graph):
        raise NotImplementedError("no such instruction")


def test_a_failed_compile_raises_when_blocking():
    install(Broken())
    x = ramp(3).to(LAZY) + 1
    with pytest.raises(NotImplementedError, match="no such instruction"):
        mark_step()
    assert_same(x, ramp(3) + 1)


def test_a_failed_compile_warns_once_by_default():
    install(Broken(), compile="background")
    with pytest.warns(UserWarning, match="'mine' failed.*no such instruction") as caught:
        assert_matches_eager(descend)
    assert len(caught) == 1


def test_a_crash_after_donation_poisons_instead_of_giving_half_an_update():
    class Crashing(Plain):
        accepts_donations = True

        def compile(self, graph):
            def run(x):
                x[0] = 99
                raise MemoryError("out of memory")

            return run

    install(Crashing())
    x = ramp(3).to(LAZY).neg_()
    with pytest.raises(RuntimeError, match="are lost: MemoryError"):
        mark_step()
    with pytest.raises(RuntimeError, match="'mine' failed in mid-run"):
        x.cpu()


def test_without_a_cpp_compiler_it_warns_once_and_interprets(tmp_path):
    done = run_script(
        """
        import torch, torch_lazy, warnings
        warnings.simplefilter("always", UserWarning)
        for size in (2, 2, 3, 3, 3):
            print((torch.ones(size, device="lazy") + 1).sum().item(), end=" ")
            torch_lazy.wait_compiles()
        print(torch_lazy.metrics.counter_value("ExecuteCompiled"))
        """,
        CXX=str(tmp_path / "no-compiler"),
    )
    assert done.stdout == "4.0 4.0 6.0 6.0 6.0 None\n"
    assert done.stderr.count("needs a C++ compiler") == 1


def test_the_backend_takes_each_seed_once():
    seeds = []

    class Seeded(Plain):
        def set_seed(self, seed):
            seeds.append(seed)

    install(Seeded())
    for seed in (5, 5, 6):
        torch.manual_seed(seed)
        descend(LAZY, steps=2)
    assert seeds == [5, 5, 6]


def test_a_backends_metrics_appear_with_the_cores():
    class Counting(Plain):
        def compile(self, graph):
            metrics.increment("ChipNodes", 3)
            with metrics.timed("ChipLinkTime"):
                return super().compile(graph)

    install(Counting())
    descend(LAZY)
    report = metrics.metrics_report()
    assert "Counter: ChipNodes\n  Value: 3\n" in report
    assert "Counter: MarkStep\n  Value: 4\n" in report
    assert "Metric: ChipLinkTime\n  TotalSamples: 1\n" in report
    metrics.reset()
    assert metrics.counter_value("MarkStep") is None
    assert "Chip" not in metrics.metrics_report()


def test_devices_of_any_type_with_a_default_that_is_not_the_first():
    done = run_script(
        """
        import pytest, torch, torch_lazy
        from torch_lazy import Device, config, mark_step, metrics

        runs = []

        class Chip(torch_lazy.Backend):
            def devices(self):
                return [Device("dsp", 0), Device("npu", 0), Device("npu", 1), Device("npu", 2)]

            def default_device(self):
                return Device("npu", 1)

            def compilation_devices(self, device):
                return [device, Device("npu", 2)]

            def compile(self, graph):
                return lambda *inputs: runs.append(graph) or graph.to_fx()(*inputs)

            def close(self):
                print("closed")

        torch_lazy.register_backend("chip", Chip)
        config.backend, config.compile = "chip", "blocking"
        with pytest.raises(ValueError, match="choose from 'dsp', 'npu'"):
            config.device_type = "cpu"
        a, b = torch.ones(2, device="lazy") + 1, torch.ones(2).to("lazy:0") + 2
        assert (str(a.device), str(b.device), config.device_type) == ("lazy:1", "lazy:0", "npu")
        assert (torch.lazy.device_count(), torch.lazy.current_device()) == (3, 1)
        assert a.to("lazy") is a

        mark_step("lazy:0")
        assert [(g.device, g.devices) for g in runs] == [(("npu", 0), (("npu", 0), ("npu", 2)))]
        mark_step("lazy")
        assert runs[-1].device == ("npu", 1) and len(runs) == 2
        with pytest.raises(RuntimeError, match="lazy:1 and lazy:0"):
            a + b
        assert (a.to("lazy:0") + b).tolist() == [5, 5]
        assert a.copy_(b).tolist() == [3, 3]
        with pytest.raises(ValueError, match="fixed at 'npu'"):
            config.device_type = "dsp"
        with pytest.raises(RuntimeError, match="no device lazy:3"):
            a.to("lazy:3")

        torch_lazy.add_step_closure(lambda: print("closure"))
        config.backend = "torchscript"
        assert ((a * 2).tolist(), (b * 2).tolist()) == ([6, 6], [6, 6])
        """
    )
    assert done.stdout == "closure\nclosed\n"


def test_backends_are_imported_only_when_chosen_and_a_missing_one_names_its_extra():
    run_script(
        """
        import sys, pytest, torch, torch_lazy
        (torch.ones(2, device="lazy") + 1).tolist()
        assert not {"jax", "torch._inductor.compile_fx"} & sys.modules.keys()
        sys.modules["jax"] = None
        with pytest.raises(ImportError, match=r"'xla' needs jax.*torch-lazy\\[xla\\]"):
            torch_lazy.config.backend = "xla"
        assert torch_lazy.config.backend == "inductor"
        """
    )


def test_bad_registrations_are_refused():
    with pytest.raises(TypeError, match="must be callable"):
        torch_lazy.register_backend("mine", Plain())
    with pytest.raises(ValueError, match="cannot be the name"):
        torch_lazy.register_backend("interpreter", Plain)
    torch_lazy.register_backend("mine", dict)
    with pytest.raises(TypeError, match=r"not a torch_lazy\.Backend"):
        config.backend = "mine"


def test_the_numpy_example_installs_as_a_plug_in_and_trains(tmp_path):
    example = ROOT / "examples" / "numpy_backend"
    source = (example / "torch_lazy_numpy.py").read_text()
    assert len(source.splitlines()) < 70
    assert source[source.index("import numpy") :] in (ROOT / "docs" / "backends.md").read_text()
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
    ]
    subprocess.run([*pip, "--quiet", "--target", tmp_path, example], check=True)
    run_script(
        f"""
        import sys
        sys.path += [{str(tmp_path)!r}, {str(SUPPORT)!r}, {str(Path(__file__).parent)!r}]
        import torch
        from helpers import assert_matches_eager, count, fallbacks, ramp
        from test_backends import descend

        assert_matches_eager(descend)
        assert count("NumpyKernels") > 0 and count("ExecuteCompiled") == 4
        assert "aten::sigmoid" in fallbacks() and "aten::mm" not in fallbacks()
        assert_matches_eager(lambda d: [*torch.cat([ramp(2, 3).to(d)] * 2, 1).max(1)])
        assert count("NumpyKernels") == 2 and not fallbacks()
        """,
        TORCH_LAZY_BACKEND="numpy",
    )


def test_torchscript_text_has_scalars_as_inputs():
    backend = install(Owner())
    (ramp(3).to(LAZY) * 0.123).cpu()
    text = torch_lazy.get_backend("torchscript").text(backend.graphs[0])
    assert "aten::mul(" in text
    assert "0.123" not in text


def test_a_torch_without_torchscript_is_reported(monkeypatch):
    from torch_lazy.backends.torchscript import TorchScriptBackend

    monkeypatch.delattr(torch._C, "_create_function_from_graph")
    with pytest.raises(RuntimeError, match="has dropped TorchScript"):
        TorchScriptBackend()
