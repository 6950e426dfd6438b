"""The demo, on a tiny model in a local folder."""

import runpy
import sys

import pytest
import tokenizers
import transformers
from helpers import ROOT, use

DEMO = ROOT / "examples" / "finetune.py"


@pytest.fixture
def demo(tmp_path, monkeypatch):
    words = ["?", *sorted(set(DEMO.with_name("lighthouse.txt").read_text().split()))]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "?")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    config = transformers.GPT2Config(
        vocab_size=len(words), n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)

    def run(*options):
        monkeypatch.setattr(sys, "argv", [str(DEMO), "--model", str(tmp_path), *options])
        runpy.run_path(str(DEMO), run_name="__main__")

    return run


@pytest.mark.parametrize(("compile", "compiles"), [("background", 0), ("blocking", 2)])
def test_it_prints_equal_losses_and_the_counts(demo, capsys, compile, compiles):
    use("checking", compile=compile)
    demo("--steps", "5", "--length", "8")
    lines = capsys.readouterr().out.splitlines()
    rows = [line.split() for line in lines if line[:4].strip().isdigit()]
    assert len(rows) == 5
    assert [float(row[1]) for row in rows] == pytest.approx(
        [float(row[2]) for row in rows], abs=1e-4
    )
    assert lines[-2:] == [f"Distinct graphs: 2; compiled: {compiles}", "Fallbacks: 0"]
    assert ("times as fast" if compiles else "ended before the compiles") in lines[-3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--text", "missing.txt"], "Cannot read missing.txt"),
        (["--length", "5000"], "fewer than --length 5000"),
        (["--model", str(DEMO.parent)], "Cannot load"),
    ],
)
def test_bad_input_is_named(demo, options, message):
    with pytest.raises(SystemExit, match=message):
        demo(*options)
