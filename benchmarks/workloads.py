"""The programs that `speed.py` times. Each is plain PyTorch, and knows nothing of what runs it.

A workload is a function of `scale`, which multiplies its batch size or its number of values.
"""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


@dataclass
class Workload:
    model: nn.Module
    """What `torch.compile` is given. It returns the loss, or whatever else the step reads."""
    next_batch: Callable[[], tuple[torch.Tensor, ...]]
    """The next step's inputs, on the host."""
    optimizer: Callable[..., torch.optim.Optimizer] | None = None
    """Made from the parameters. Without one, the step runs under `no_grad`."""
    calls: int = 1
    """How many times a step calls the model."""
    bytes_per_call: int | None = None
    """What a call must read and write, where that is the floor. Otherwise its products are."""
    autocast: bool = False
    """Whether the model runs under bfloat16 autocast."""
    generates: bool = False
    """Then the model is a `Generating`."""
    has_dropout: bool = False
    has_changing_sizes: bool = False


def scaled(size: int, scale: float) -> int:
    return max(2, round(size * scale))


class Classifier(nn.Sequential):
    def forward(self, inputs, labels):
        return F.cross_entropy(super().forward(inputs), labels)


def mlp(scale):
    batch, width = scaled(128, scale), 1024
    hidden = [layer for _ in range(3) for layer in (nn.Linear(width, width), nn.GELU())]

    def next_batch():
        features = torch.randn(batch, width)
        return features, features[:, :10].argmax(1)

    return Workload(Classifier(*hidden, nn.Linear(width, 10)), next_batch, torch.optim.AdamW)


class HandWrittenLSTM(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gates = nn.Linear(2 * width, 4 * width)

    def forward(self, sequence):
        hidden = cell = torch.zeros_like(sequence[0])
        for t in range(len(sequence)):
            write, forget, read, new = self.gates(torch.cat([sequence[t], hidden], 1)).chunk(4, 1)
            cell = forget.sigmoid() * cell + write.sigmoid() * new.tanh()
            hidden = read.sigmoid() * cell.tanh()
        return hidden


def lstm(scale):
    length, batch, width = 32, scaled(32, scale), 128

    def next_batch():
        sequence = torch.randn(length, batch, width)
        return sequence, sequence[-3:, :, :10].sum(0).argmax(1)

    model = Classifier(HandWrittenLSTM(width), nn.Linear(width, 10))
    return Workload(model, next_batch, torch.optim.Adam)


class Output(nn.Module):
    """A transformers model that takes positional arguments and returns one of its outputs."""

    def __init__(self, model, arguments, output):
        super().__init__()
        self.model, self.arguments, self.output = model, arguments, output

    def forward(self, *inputs):
        return self.model(**dict(zip(self.arguments, inputs, strict=True)))[self.output]


def llama(scale, layers=2):
    import transformers

    batch, length, vocabulary = scaled(4, scale), 64, 4096
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=256,
        intermediate_size=688,
        num_hidden_layers=layers,
        num_attention_heads=8,
        num_key_value_heads=4,
        use_cache=False,
    )

    def next_batch():
        # Some tokens are far more common than others, so there is something to learn.
        tokens = (torch.rand(batch, length) ** 4 * vocabulary).long()
        return tokens, tokens

    model = Output(transformers.LlamaForCausalLM(config), ("input_ids", "labels"), "loss")
    return Workload(model, next_batch, functools.partial(torch.optim.AdamW, lr=3e-4))


def convolution(inputs, outputs, size, stride=1):
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class ResidualBlock(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.first = convolution(inputs, outputs, 3, stride)
        self.second = convolution(outputs, outputs, 3)
        self.shortcut = nn.Identity() if stride == 1 else convolution(inputs, outputs, 1, stride)

    def forward(self, x):
        return F.relu(self.second(F.relu(self.first(x))) + self.shortcut(x))


def resnet(scale):
    batch = scaled(32, scale)
    model = Classifier(
        convolution(3, 16, 3),
        nn.ReLU(inplace=True),
        ResidualBlock(16, 16, 1),
        ResidualBlock(16, 32, 2),
        ResidualBlock(32, 64, 2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, 10),
    )

    def next_batch():
        labels = torch.randint(10, (batch,))
        return torch.randn(batch, 3, 32, 32) + labels.view(-1, 1, 1, 1) / 10, labels

    return Workload(model, next_batch, functools.partial(torch.optim.SGD, lr=3e-3, momentum=0.9))


def bert(scale):
    import transformers

    batch, length, vocabulary = scaled(4, scale), 128, 8192
    config = transformers.BertConfig(
        vocab_size=vocabulary,
        hidden_size=384,
        intermediate_size=1536,
        num_hidden_layers=2,
        num_attention_heads=12,
    )

    def next_batch():
        lengths = torch.randint(length // 2, length, (batch, 1))
        return torch.randint(vocabulary, (batch, length)), (torch.arange(length) < lengths).long()

    classifier = transformers.BertForSequenceClassification(config)
    return Workload(Output(classifier, ("input_ids", "attention_mask"), "logits"), next_batch)


class HeatSweep(nn.Module):
    """One Jacobi sweep over a plate whose top edge is heated. Returns a row of probes."""

    def __init__(self, rows, columns):
        super().__init__()
        self.register_buffer("plate", torch.rand(rows, columns))

    def forward(self, edge):
        u = self.plate
        u[0] = edge
        u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
        return u[2, 1::64].clone()


def stencil(scale):
    model = HeatSweep(2 + scaled(2046, scale), 2048)
    return Workload(
        model, lambda: (torch.rand(2048),), calls=3, bytes_per_call=2 * model.plate.nbytes
    )


class OptionBook(nn.Module):
    """Prices European calls and puts by Black and Scholes. Returns their mean prices."""

    def __init__(self, options):
        super().__init__()
        self.register_buffer("strike", torch.empty(options).uniform_(60, 140))
        self.register_buffer("years", torch.empty(options).uniform_(0.1, 3))
        self.register_buffer("volatility", torch.empty(options).uniform_(0.1, 0.5))

    def forward(self, spot, rate):
        deviation = self.volatility * self.years.sqrt()
        drift = (rate + 0.5 * self.volatility**2) * self.years
        d1 = (torch.log(spot / self.strike) + drift) / deviation
        d2 = d1 - deviation
        discounted = self.strike * torch.exp(-rate * self.years)
        self.call = spot * normal_cdf(d1) - discounted * normal_cdf(d2)
        self.put = self.call - spot + discounted
        return torch.stack([self.call.mean(), self.put.mean()])


def normal_cdf(x):
    return 0.5 * (1 + torch.erf(x / math.sqrt(2)))


def pricing(scale):
    model = OptionBook(scaled(4_000_000, scale))

    def next_batch():
        return 90 + 20 * torch.rand(1), 0.05 * torch.rand(1)

    return Workload(model, next_batch, bytes_per_call=5 * model.strike.nbytes)


def feed_forward(width):
    layers = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
    return nn.Sequential(nn.LayerNorm(width), *layers)


class GuardedBlock(nn.Module):
    """Clamps its output if that threatens to overflow, which is rare."""

    def __init__(self, width):
        super().__init__()
        self.layers = feed_forward(width)

    def forward(self, x):
        x = x + self.layers(x)
        return x.clamp(-1e4, 1e4) if x.abs().max() > 1e4 else x


class Branching(nn.Module):
    """Each `if` depends on the data, and the one that picks a head goes both ways."""

    def __init__(self, width):
        super().__init__()
        self.blocks = nn.Sequential(*(GuardedBlock(width) for _ in range(3)))
        self.positive, self.negative = nn.Linear(width, 10), nn.Linear(width, 10)

    def forward(self, features):
        x = self.blocks(features)
        return self.positive(x) if features.mean() > 0 else self.negative(x)


def branching(scale):
    batch, width = scaled(256, scale), 256
    shifts = itertools.cycle((0.5, -0.5))

    def next_batch():
        features = torch.randn(batch, width) + next(shifts)
        return features, features[:, :10].argmax(1)

    return Workload(Classifier(Branching(width)), next_batch, torch.optim.AdamW)


class Tower(nn.Module):
    def __init__(self, width, checkpointed):
        super().__init__()
        self.blocks = nn.ModuleList(feed_forward(width) for _ in range(8))
        self.checkpointed = checkpointed

    def forward(self, x):
        for block in self.blocks:
            x = x + (checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x))
        return x


def tower(scale, checkpointed=False):
    """Activations take nearly all of its memory."""
    batch, width = scaled(16384, scale), 32

    def next_batch():
        features = torch.randn(batch, width)
        return features, features[:, :10].argmax(1)

    model = Classifier(Tower(width, checkpointed), nn.Linear(width, 10))
    return Workload(model, next_batch, functools.partial(torch.optim.SGD, lr=0.01))


SMALL_NETWORKS = {each.__name__: each for each in (mlp, lstm, llama, resnet, bert, branching)}
ELEMENTWISE = {each.__name__: each for each in (stencil, pricing)}
TOWERS = {"tower": tower, "tower_checkpointed": functools.partial(tower, checkpointed=True)}
