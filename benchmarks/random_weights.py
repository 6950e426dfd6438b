"""Workloads for a GPU, which download nothing. Below a scale of 1 the models shrink too."""

import torch
import transformers
from pretrained import FINE_TUNING, Generating, draws
from workloads import Output, Workload, scaled


def sizes(layers, heads, words, scale):
    """The depth, the heads of 64 features, and the vocabulary."""
    share = min(scale, 1)
    return (
        max(1, round(layers * share)),
        2 * max(1, round(heads * share / 2)),
        scaled(words, share**2),
    )


def language_model(model, scale, **options):
    generator, shape = draws(), (scaled(4, scale), scaled(512, min(scale, 1)))

    def next_batch():
        return (torch.randint(model.config.vocab_size, shape, generator=generator),) * 2

    model.config.use_cache = False
    step = Output(model, ("input_ids", "labels"), "loss")
    return Workload(step, next_batch, FINE_TUNING, **options)


def gpt2(scale):
    layers, heads, words = sizes(12, 12, 50257, scale)
    config = transformers.GPT2Config(
        vocab_size=words, n_embd=64 * heads, n_layer=layers, n_head=heads
    )
    return language_model(transformers.GPT2LMHeadModel(config), scale, has_dropout=True)


def llama_model(scale):
    layers, heads, words = sizes(8, 16, 32000, scale)
    config = transformers.LlamaConfig(
        vocab_size=words, hidden_size=64 * heads, intermediate_size=176 * heads,
        num_hidden_layers=layers, num_attention_heads=heads, num_key_value_heads=heads // 2,
        eos_token_id=None, pad_token_id=0,
    )  # fmt: skip
    return transformers.LlamaForCausalLM(config)


def resnet50(scale):
    share, generator = min(scale, 1), draws()
    config = transformers.ResNetConfig(
        embedding_size=4 * scaled(16, share),
        hidden_sizes=[4 * scaled(each, share) for each in (64, 128, 256, 512)],
        depths=[max(1, round(each * share)) for each in (3, 4, 6, 3)],
        num_labels=1000,
    )
    batch, side = scaled(32, scale), max(40, round(224 * share))

    def next_batch():
        images = torch.randn(batch, 3, side, side, generator=generator)
        return images, torch.randint(1000, (batch,), generator=generator)

    model = transformers.ResNetForImageClassification(config)
    return Workload(Output(model, ("pixel_values", "labels"), "loss"), next_batch, FINE_TUNING)


def generate(scale):
    model, generator = llama_model(scale).bfloat16(), draws()

    def next_batch():
        return (torch.randint(1, model.config.vocab_size, (1, 16), generator=generator),)

    count = max(6, round(32 * min(scale, 1)))
    return Workload(Generating(model, count), next_batch, generates=True)


RANDOM_WEIGHTS = {
    "random_gpt2": gpt2,
    "random_llama": lambda scale: language_model(llama_model(scale), scale),
    "random_resnet50": resnet50,
    "random_generate": generate,
}
