"""Workloads on pretrained models, which are downloaded from Hugging Face."""

import functools

import torch
import transformers
from torch import nn
from workloads import Output, Workload, scaled


def distilgpt2(scale):
    """Fine-tuning."""
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")

    def next_batch():
        tokens = torch.randint(model.config.vocab_size, (scaled(2, scale), 64))
        return tokens, tokens

    optimizer = functools.partial(torch.optim.AdamW, lr=1e-4)
    return Workload(Output(model, ("input_ids", "labels"), "loss"), next_batch, optimizer)


def bert_base(scale):
    """Fine-tuning a classifier."""
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        "google-bert/bert-base-uncased"
    )

    def next_batch():
        batch = scaled(2, scale)
        return torch.randint(1000, 20000, (batch, 64)), torch.randint(2, (batch,))

    optimizer = functools.partial(torch.optim.AdamW, lr=2e-5)
    return Workload(Output(model, ("input_ids", "labels"), "loss"), next_batch, optimizer)


def resnet50(scale):
    """Classifying one image."""
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    size = max(1, round(scale)), 3, 224, 224
    return Workload(Output(model, ("pixel_values",), "logits"), lambda: (torch.randn(size),))


class Embedder(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(
            "sentence-transformers/all-MiniLM-L6-v2"
        )

    def forward(self, tokens):
        with torch.autocast(tokens.device.type, torch.bfloat16):
            return self.model(tokens).last_hidden_state.mean(1)


def minilm(scale):
    """Embedding a few sentences, under autocast."""
    return Workload(Embedder(), lambda: (torch.randint(1000, 20000, (scaled(4, scale), 32)),))


PRETRAINED = {each.__name__: each for each in (distilgpt2, bert_base, resnet50, minilm)}
