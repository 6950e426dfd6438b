"""Hugging Face's libraries and Lightning, partly through the examples."""

import runpy

import accelerate
import peft
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from helpers import (
    CPU,
    INDUCTOR,
    LAZY,
    ROOT,
    assert_matches_eager,
    assert_same,
    count,
    fallbacks,
    run_script,
)
from safetensors import safe_open

import torch_lazy
from torch_lazy.integrations.lightning import LazyStrategy

EXAMPLES = ROOT / "examples"

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


@pytest.fixture(autouse=True)
def fresh_accelerate():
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
        model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model).to(LAZY)
        trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data)
        trainer.train(**options)
        assert model.device.type == "lazy"
        return model.state_dict(), trainer.evaluate()["eval_loss"]

    whole = train()
    assert_same(train(resume_from_checkpoint=str(tmp_path / "checkpoint-2")), whole)


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_trainer_in_mixed_precision(tiny_model, tmp_path, name, dtype):
    model, seen = transformers.AutoModelForCausalLM.from_pretrained(tiny_model).to(LAZY), set()
    model.lm_head.register_forward_hook(lambda _, args, y: seen.add((y.device.type, y.dtype)))
    data = [{"input_ids": each, "labels": each} for each in torch.randint(50, (4, 6))]
    arguments = transformers.TrainingArguments(
        tmp_path, learning_rate=0.02, logging_steps=1, **{name: True}
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.train()
    first, _, last, _ = trainer.state.log_history
    assert seen == {("lazy", dtype)} and last["loss"] < first["loss"]


def trainer_for(folder, device, output, steps=6, **options):
    # For fused attention, or without a mask, the model itself would read to choose its kernel.
    load = transformers.AutoModelForCausalLM.from_pretrained
    model, mask = load(folder, attn_implementation="eager").to(device), torch.ones(6).long()
    rows = torch.arange(48).view(8, 6)
    data = [{"input_ids": each, "labels": each, "attention_mask": mask} for each in rows]
    arguments = transformers.TrainingArguments(
        output, max_steps=steps, per_device_train_batch_size=2, save_strategy="no", **options
    )
    return transformers.Trainer(model, arguments, train_dataset=data)


def test_a_trainers_step_is_one_graph(tiny_model, tmp_path):
    def cuts(steps):
        torch_lazy.metrics.reset()
        trainer_for(tiny_model, LAZY, tmp_path, steps).train()
        return count("CachedCompile") + count("UncachedCompile")

    assert cuts(7) - cuts(3) == 4


def test_trainer_leaves_a_bad_loss_out_of_its_log_as_in_eager(tiny_model, tmp_path):
    def program(device):
        trainer, offsets = trainer_for(tiny_model, device, tmp_path, 3), [0, torch.inf, 0]
        compute = trainer.compute_loss
        trainer.compute_loss = lambda *args, **kwargs: compute(*args, **kwargs) + offsets.pop()
        loss = trainer.train().training_loss
        assert loss < 10 and trainer.args.logging_nan_inf_filter is True
        return loss

    assert_matches_eager(program, atol=1e-4, rtol=1e-4)


def test_trainer_follows_each_model_and_still_refuses_bf16_on_the_cpu(tiny_model, tmp_path):
    load = transformers.AutoModelForCausalLM.from_pretrained
    arguments = transformers.TrainingArguments(tmp_path)
    for device in (LAZY, CPU):
        given = transformers.Trainer(load(tiny_model).to(device), arguments)
        assert given.model.device.type == given.accelerator.device.type == device.type
        made = transformers.Trainer(None, arguments, model_init=lambda: load(tiny_model).to(device))  # noqa: B023
        assert made.model.device.type == made.accelerator.device.type == device.type
    assert trainer_for(tiny_model, LAZY, tmp_path, use_cpu=True).model.device == CPU
    with pytest.raises(ValueError, match="doesn't support bf16"):
        trainer_for(tiny_model, CPU, tmp_path, bf16=True)


def test_safetensors_loads_onto_the_device(tiny_model, tmp_path):
    file = f"{tiny_model}/model.safetensors"
    wanted, loaded = (safetensors.torch.load_file(file, device=x) for x in ("cpu", "lazy"))
    assert_same(dict(sorted(loaded.items())), dict(sorted(wanted.items())))
    assert {x.device.type for x in loaded.values()} == {"lazy"}
    with safetensors.safe_open(file, "pt", "lazy") as ours, safe_open(file, "pt") as theirs:
        name = ours.keys()[0]
        assert_same(ours.get_slice(name)[1:3], theirs.get_slice(name)[1:3])
        assert ours.get_slice(name)[:].device.type == "lazy" and isinstance(theirs, safe_open)

    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)
    empty = accelerate.load_checkpoint_and_dispatch(type(model)(model.config), file, {"": "lazy"})
    assert empty.device.type == "lazy"
    assert_same(empty.transformer.state_dict(), model.transformer.state_dict())

    tuned = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False))
    tuned.save_pretrained(tmp_path)
    again = peft.PeftModel.from_pretrained(empty, tmp_path, torch_device="lazy")
    tokens = torch.arange(6)[None]
    assert_same(again(tokens.to(LAZY)).logits, tuned.eval()(tokens).logits)


def test_libraries_that_were_imported_first_are_patched_and_hub_kernels_skipped(tiny_model):
    run_script(
        f"""
        from safetensors import safe_open
        from transformers import AutoModelForCausalLM, GPT2Model
        import torch_lazy

        with safe_open("{tiny_model}/model.safetensors", "pt", device="lazy") as file:
            assert file.get_tensor(file.keys()[0]).device.type == "lazy"
        model = AutoModelForCausalLM.from_pretrained({tiny_model!r}, device_map="lazy").train()
        assert model.use_kernels and model.device.type == "lazy"
        """,
        USE_HUB_KERNELS="1",
        preloaded=INDUCTOR,
    )


def test_watermarking_draws_from_a_generator_for_the_device(tiny_model):
    def program(device):
        model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model).to(device)
        watermark = transformers.WatermarkingConfig(bias=9.0)
        prompt = torch.arange(1, 4)[None].to(device)
        return model.generate(prompt, watermarking_config=watermark, max_new_tokens=4)

    assert_matches_eager(program)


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
