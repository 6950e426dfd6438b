"""Our changes to Inductor: what happens if one does not fit, and who else sees them."""

import pytest
import torch
from helpers import (
    INDUCTOR,
    LAZY,
    CheckingBackend,
    assert_matches_eager,
    count,
    ramp,
    run_script,
    use,
)

import torch_lazy
from torch_lazy.backends.base import unapplied_patches


@pytest.fixture
def tuning():
    from torch_lazy._torch.inductor import tuning

    yield tuning
    unapplied_patches.clear()
    tuning.unapplied.clear()


def test_a_tuning_patch_that_does_not_fit_is_left_out_and_reported(tuning, monkeypatch):
    def with_an_old_signature(select):
        return select()

    selector = "codegen.cpp:TilingSelect"
    monkeypatch.setitem(tuning.PATCHES, "moved", ("codegen.gone:Class", "method", print))
    monkeypatch.setitem(tuning.PATCHES, "renamed", (selector, "old_name", print))
    monkeypatch.setitem(
        tuning.PATCHES, "changed", (selector, "select_tiling", with_an_old_signature)
    )
    when_building = "cpp_builder", "_get_torch_related_args", lambda arguments: None
    monkeypatch.setitem(tuning.PATCHES, "building", when_building)
    use("inductor")
    assert_matches_eager(lambda device: ramp(40).to(device).sin())
    assert count("ExecuteCompiled") == 1
    findings = [x.summary for x in torch_lazy.explain().findings if x.kind == "untuned"]
    assert findings == [f"no {x} patch" for x in ("moved", "renamed", "changed", "building")]
    assert "old_name" in str(torch_lazy.explain())


def test_a_correctness_patch_that_does_not_fit_stops_the_compile(monkeypatch):
    from torch._inductor.codegen import cpp

    from torch_lazy._torch.inductor import codegen  # noqa: F401

    monkeypatch.delattr(cpp.CppScheduling, "try_loop_split")
    use("inductor")
    x = ramp(3).to(LAZY).sin()
    with pytest.raises(AttributeError, match="try_loop_split"):
        torch_lazy.mark_step()
    assert torch.equal(x.cpu(), ramp(3).sin()) and not count("ExecuteCompiled")


def test_a_build_that_is_cut_short_leaves_nothing_to_be_taken_for_finished(tuning, tmp_path):
    from torch._inductor import cpp_builder

    library = tmp_path / "a library.so"
    with tuning.tuned():
        with pytest.raises(Exception, match="C\\+\\+ compile error"):
            command = f"sh -c 'echo half > \"$2\"; kill -9 $$' g++ -o '{library}'"
            cpp_builder.run_compile_cmd(command, str(tmp_path))
        assert not library.exists()
        cpp_builder.run_compile_cmd(command.replace("kill -9 $$", ""), str(tmp_path))
    assert library.read_text() == "half\n"


def test_the_backends_text_has_the_generated_code(monkeypatch):
    from torch_lazy._torch.inductor import codegen

    use("checking")
    ramp(40).to(LAZY).sin().cpu()
    backend, (graph,) = torch_lazy.get_backend("inductor"), CheckingBackend.graphs
    text = backend.text(graph)
    assert text.startswith(str(graph)) and ".sin()" in text and "def call(" in text
    monkeypatch.setattr(codegen, "has_cpp_compiler", lambda: False)
    assert backend.text(graph).startswith(f"{graph}\n\nInductor generated no code: Inductor needs")


def test_stock_torch_compile_generates_the_same_code_beside_us():
    run_script(
        """
        import re, torch
        from torch._inductor.utils import get_code

        torch._inductor.config.fx_graph_cache = False
        torch._functorch.config.enable_autograd_cache = False

        def f(x):
            pooled = torch.nn.functional.max_pool1d(x, 2)
            return (x // 0.1).atanh().argmax() + (x @ x).softmax(1) @ x + pooled.var(1)

        def stock_code():
            torch._dynamo.reset()
            code = "".join(get_code(torch.compile(f), torch.ones(8, 8)))
            return re.sub(r"(?m)^# AOT ID.*", "", code)

        before = stock_code()
        import torch_lazy

        class Generating(torch_lazy.Backend):
            def compile(self, graph):
                texts.append(torch_lazy.get_backend("inductor").text(graph))
                return graph.to_fx()

        texts = []
        torch_lazy.register_backend("generating", Generating)
        torch_lazy.config.backend, torch_lazy.config.compile = "generating", "blocking"
        f(torch.ones(8, 8, device="lazy")).cpu()
        assert ".atanh()" in texts[0] and ".atanh()" not in before
        assert stock_code() == before
        """,
        preloaded=INDUCTOR,
    )
