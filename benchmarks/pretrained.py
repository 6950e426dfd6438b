"""Workloads on pretrained models, which are downloaded from Hugging Face."""

import functools

import torch
import transformers
from torch import nn
from workloads import Output, Workload, scaled

FINE_TUNING = functools.partial(torch.optim.AdamW, lr=2e-5)


def draws():
    """Batches have a generator of their own, since systems differ in what dropout draws."""
    return torch.Generator().manual_seed(0)


def tokens(generator, *shape):
    return torch.randint(1000, 20000, shape, generator=generator)


def padded_tokens(generator, batch, length):
    """With their mask. The first sequence is the longest, as a tokenizer pads them."""
    lengths = torch.randint(length // 2, length, (batch, 1), generator=generator)
    lengths[0] = length
    mask = (torch.arange(length) < lengths).long()
    return tokens(generator, batch, length) * mask, mask


def load(kind, name):
    return getattr(transformers, f"AutoModel{kind}").from_pretrained(name, dtype=torch.float32)


def language_model(name, length, scale):
    model, generator = load("ForCausalLM", name), draws()

    def next_batch():
        return (tokens(generator, scaled(2, scale), length),) * 2

    model = Output(model, ("input_ids", "labels"), "loss")
    return Workload(model, next_batch, FINE_TUNING, has_dropout=True)


def bert_base(scale):
    model, generator = load("ForSequenceClassification", "google-bert/bert-base-uncased"), draws()

    def next_batch():
        batch = scaled(4, scale)
        labels = torch.randint(2, (batch,), generator=generator)
        return *padded_tokens(generator, batch, 64), labels

    model = Output(model, ("input_ids", "attention_mask", "labels"), "loss")
    return Workload(model, next_batch, FINE_TUNING, has_dropout=True)


class Generating(nn.Module):
    """Greedy decoding of a fixed number of tokens."""

    def __init__(self, model, count):
        super().__init__()
        self.model = model
        self.options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}

    def forward(self, prompt):
        return self.model.generate(prompt, **self.options)


def generating(kind, name, make_prompt, count=32):
    model, generator = Generating(load(kind, name), count), draws()
    return Workload(model, lambda: (make_prompt(generator),), generates=True)


def smollm2(scale):
    size = max(1, round(scale)), 16
    return generating("ForCausalLM", "HuggingFaceTB/SmolLM2-135M", lambda x: tokens(x, *size))


def t5_small(scale):
    size = max(1, round(scale)), 64
    return generating("ForSeq2SeqLM", "google-t5/t5-small", lambda x: tokens(x, *size))


def whisper_tiny(scale):
    """The features of 30 s of sound."""
    noise = functools.partial(torch.randn, max(1, round(scale)), 80, 3000)
    workload = generating("ForSpeechSeq2Seq", "openai/whisper-tiny", lambda x: noise(generator=x))
    workload.model.options |= {"language": "en", "task": "transcribe"}
    return workload


def image_classifier(name, batch, scale):
    model, generator = load("ForImageClassification", name), draws()
    size = max(1, round(batch * scale)), 3, 224, 224
    model = Output(model, ("pixel_values",), "logits")
    return Workload(model, lambda: (torch.randn(size, generator=generator),))


class Embedder(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.model = load("", name)

    def forward(self, tokens, mask):
        states = self.model(tokens, mask).last_hidden_state
        return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def e5_small(scale):
    generator = draws()

    def next_batch():
        length = int(torch.randint(24, 128, (), generator=generator))
        return padded_tokens(generator, scaled(8, scale), length)

    return Workload(Embedder("intfloat/e5-small-v2"), next_batch, has_changing_sizes=True)


def minilm(scale):
    generator, model = draws(), Embedder("sentence-transformers/all-MiniLM-L6-v2")
    return Workload(model, lambda: padded_tokens(generator, scaled(4, scale), 32), autocast=True)


def checkpointed(workload):
    workload.model.model.activation_checkpointing_enable()
    return workload


PRETRAINED = {
    "gpt2": functools.partial(language_model, "openai-community/gpt2", 128),
    "bert_base": bert_base,
    "smollm2": smollm2,
    "t5_small": t5_small,
    "whisper_tiny": whisper_tiny,
    "vit_base": functools.partial(image_classifier, "google/vit-base-patch16-224", 1),
    "resnet18": functools.partial(image_classifier, "microsoft/resnet-18", 8),
    "e5_small": e5_small,
}
CHECKPOINTED = {
    "gpt2_checkpointed": lambda scale: checkpointed(PRETRAINED["gpt2"](scale)),
    "bert_checkpointed": lambda scale: checkpointed(bert_base(scale)),
}
QUICK_PRETRAINED = {
    "distilgpt2": functools.partial(language_model, "distilbert/distilgpt2", 64),
    "resnet50": functools.partial(image_classifier, "microsoft/resnet-50", 1),
    "minilm": minilm,
}
"""For the benchmarks that compile each model many times."""
