"""transformers and Lightning, through the examples."""

import runpy

import accelerate
import pytest
import tokenizers
import torch
import transformers
from helpers import CPU, LAZY, ROOT, assert_matches_eager, assert_same, count, fallbacks

from torch_lazy.integrations.lightning import LazyStrategy

EXAMPLES = ROOT / "examples"

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


@pytest.fixture(autouse=True)
def accelerate_on_the_device(monkeypatch):
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "lazy")
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    """A folder with a random GPT-2, and a tokenizer for the words of the examples' text."""
    folder = tmp_path_factory.mktemp("model")
    words = ["?", *sorted(set((EXAMPLES / "lighthouse.txt").read_text().split()))]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="?")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    config = transformers.GPT2Config(
        vocab_size=len(words), n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return str(folder)


def test_generate_example_samples_the_cpus_text(backend, tiny_model):
    main = example("generate")["main"]
    texts = [main(["--model", tiny_model, "--tokens", "5", "--device", d]) for d in ("cpu", "lazy")]
    assert texts[0] == texts[1] and len(texts[0].split()) > 5
    assert count("lazy::addmm")


def test_trainer_example_saves_the_cpus_weights(backend, tiny_model, tmp_path):
    def program(device):
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        output = str(tmp_path / device.type)
        options = ["--model", tiny_model, "--steps", "10", "--device", device.type]
        trainer = example("trainer")["main"]([output, *options])
        assert trainer.model.device.type == device.type
        assert trainer.optimizer.param_groups[0]["fused"]
        saved = transformers.AutoModelForCausalLM.from_pretrained(output)
        return saved.state_dict(), [each.get("loss") for each in trainer.state.log_history]

    assert_matches_eager(program, atol=1e-4, rtol=1e-4)
    assert not fallbacks()
    assert count("CachedCompile") > count("UncachedCompile")


def test_trainer_evaluates_and_resumes(tiny_model, tmp_path):
    data = [{"input_ids": each, "labels": each} for each in torch.randint(50, (8, 6))]

    def train(**options):
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=4, save_steps=2, per_device_train_batch_size=2,
            gradient_accumulation_steps=2, gradient_checkpointing=True, learning_rate=0.01,
        )  # fmt: skip
        model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)
        trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data)
        trainer.train(**options)
        assert model.device.type == "lazy"
        return model.state_dict(), trainer.evaluate()["eval_loss"]

    whole = train()
    assert_same(train(resume_from_checkpoint=str(tmp_path / "checkpoint-2")), whole)


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_trainer_in_mixed_precision(tiny_model, tmp_path, monkeypatch, name, dtype):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", name)
    model, seen = transformers.AutoModelForCausalLM.from_pretrained(tiny_model), set()
    model.lm_head.register_forward_hook(lambda _, args, y: seen.add((y.device.type, y.dtype)))
    data = [{"input_ids": each, "labels": each} for each in torch.randint(50, (4, 6))]
    arguments = transformers.TrainingArguments(tmp_path, learning_rate=0.02, logging_steps=1)
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.train()
    first, _, last, _ = trainer.state.log_history
    assert seen == {("lazy", dtype)} and last["loss"] < first["loss"]


def test_from_pretrained_onto_the_device_keeps_weights_tied(tiny_model):
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(tiny_model, device_map="lazy")
    assert model.device.type == "lazy" and model.lm_head.weight is model.transformer.wte.weight
    assert_same(model.state_dict(), load(tiny_model).state_dict())


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_lightning_example_matches_the_cpu(backend, precision):
    def program(device):
        where = {CPU: {"accelerator": "cpu"}, LAZY: {"strategy": LazyStrategy()}}[device]
        fit = example("lightning_classifier")["fit"]
        trainer = fit(precision=precision, enable_progress_bar=False, **where)
        assert trainer.callback_metrics["accuracy"] > 0.9
        return trainer.model.state_dict()

    assert_matches_eager(program, atol=1e-4, rtol=1e-4)
    assert count("MarkStep") > 24 and count("UncachedCompile") < 12 and not fallbacks()


def test_lightning_scales_float16_gradients():
    fit = example("lightning_classifier")["fit"]
    trainer = fit(precision="16-mixed", enable_progress_bar=False, strategy=LazyStrategy())
    assert trainer.precision_plugin.scaler.state_dict()["_growth_tracker"] > 0


def test_lightning_refuses_other_devices():
    with pytest.raises(ValueError, match="needs a lazy device"):
        LazyStrategy("cpu")
    with pytest.raises(ValueError, match="trains on one device"):
        example("lightning_classifier")["fit"](strategy=LazyStrategy(), devices=2)
