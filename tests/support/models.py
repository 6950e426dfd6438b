"""Three small models, each with its batches, and a training loop as users write it."""

import torch
import transformers
from torch import nn


def llama(width=32, layers=2, batch=2, length=12, vocabulary=96):
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        use_cache=False,
    )

    def next_batch():
        tokens = torch.randint(vocabulary, (batch, length))
        return {"input_ids": tokens, "labels": tokens}

    return transformers.LlamaForCausalLM(config), next_batch


def bert(width=32, layers=2, batch=2, length=12, vocabulary=96):
    config = transformers.BertConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        num_attention_heads=4,
        max_position_embeddings=length,
    )

    def next_batch():
        lengths = torch.randint(length // 2, length, (batch, 1))
        return {
            "input_ids": torch.randint(vocabulary, (batch, length)),
            "attention_mask": (torch.arange(length) < lengths).long(),
            "labels": torch.randint(2, (batch,)),
        }

    return transformers.BertForSequenceClassification(config), next_batch


class ConvNet(nn.Module):
    def __init__(self, width):
        super().__init__()

        def block(inputs):
            convolution = nn.Conv2d(inputs, width, 3, padding=1, bias=False)
            return nn.Sequential(convolution, nn.BatchNorm2d(width), nn.ReLU(inplace=True))

        self.stem = nn.Sequential(block(3), nn.MaxPool2d(2))
        self.residual = block(width)
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))

    def forward(self, images, labels):
        features = self.stem(images)
        logits = self.head(features + self.residual(features))
        return {"loss": nn.functional.cross_entropy(logits, labels)}


def conv_net(width=8, batch=4, size=12):
    def next_batch():
        return {"images": torch.randn(batch, 3, size, size), "labels": torch.randint(10, (batch,))}

    return ConvNet(width), next_batch


MODELS = {"llama": llama, "bert": bert, "conv_net": conv_net}


def training_losses(build, device, steps, end_step=lambda: torch.lazy.mark_step()):
    """Yields each step's loss. The step has clipping, AdamW and a learning-rate schedule."""
    torch.manual_seed(0)
    model, next_batch = build()
    model.to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        loss = model(**{name: x.to(device) for name, x in next_batch().items()})["loss"]
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        end_step()
        yield loss.item()
