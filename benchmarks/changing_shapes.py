"""Training steps whose shapes depend on data, against eager, with the default settings.

Each model trains for some rounds with a `wait_compiles()` after each. Then it takes turns with its
eager twin, in one process, on batches that neither has seen.
"""

import argparse
import copy
import functools
import os
import time

os.environ.setdefault("USE_HUB_KERNELS", "0")

import torch
import torch.nn.functional as F
from torch import nn
from turns import spread

import torch_lazy

WARM_UP_ROUNDS, STEPS = 5, 20


class RoutedExperts(nn.Module):
    def __init__(self, width=128, experts=4):
        super().__init__()

        def expert():
            return nn.Sequential(
                nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
            )

        self.router = nn.Linear(width, experts)
        self.experts = nn.ModuleList(expert() for _ in range(experts))

    def forward(self, x, target, mask):
        weight, choice = self.router(x).softmax(-1).max(-1)
        y = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows = (choice == number).nonzero().squeeze(1)
            y = y.index_add(0, rows, expert(x[rows]) * weight[rows, None])
        return F.mse_loss(y[mask], target[mask])


def routed_experts():
    return RoutedExperts(), lambda: (*torch.randn(2, 512, 128), torch.rand(512) < 0.8)


class Mixtral(nn.Module):
    def __init__(self, implementation):
        import transformers

        super().__init__()
        config = transformers.MixtralConfig(
            vocab_size=512, hidden_size=128, intermediate_size=256, num_hidden_layers=2,
            num_attention_heads=4, num_key_value_heads=2, num_local_experts=4, use_cache=False,
            experts_implementation=implementation,
        )  # fmt: skip
        self.model = transformers.MixtralForCausalLM(config)

    def forward(self, tokens):
        return self.model(tokens, labels=tokens).loss


def mixtral(implementation):
    return Mixtral(implementation), lambda: (torch.randint(512, (4, 32)),)


class Tagger(nn.Module):
    def __init__(self, words=1000, width=128):
        super().__init__()
        self.embedding, self.head = nn.Embedding(words, width), nn.Linear(width, words)
        self.lstm = nn.LSTM(width, width, 2, batch_first=True)

    def forward(self, tokens, labels):
        scores = self.head(self.lstm(self.embedding(tokens))[0])
        return F.cross_entropy(scores.flatten(0, 1), labels.flatten())


def lstm():
    """On 40 lengths."""
    return Tagger(), lambda: torch.randint(1000, (2, 16, int(torch.randint(10, 50, ())))).unbind()


WORKLOADS = {
    "routed_experts": routed_experts,
    **{
        f"mixtral:{x}": functools.partial(mixtral, x) for x in ("eager", "batched_mm", "grouped_mm")
    },
    "lstm": lstm,
}


def trainer(model, device):
    model = copy.deepcopy(model).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def train(batches):
        """Gives a step's seconds, and the last loss."""
        start = time.perf_counter()
        for batch in batches:
            loss = model(*(each.to(device) for each in batch))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            value = loss.item()
        return (time.perf_counter() - start) / len(batches), value

    return train


def count(name):
    return torch_lazy.metrics.counter_value(name) or 0


def measure(name, rounds):
    torch.manual_seed(0)
    torch_lazy.metrics.reset()
    model, next_batch = WORKLOADS[name]()
    eager, lazy = trainer(model, "cpu"), trainer(model, "lazy")
    times = []
    for number in range(WARM_UP_ROUNDS + rounds):
        if number == WARM_UP_ROUNDS:
            compiles = count("BackendCompile") + count("DiskCacheHit")
            torch_lazy.metrics.reset()
        batches = [next_batch() for _ in range(STEPS)]
        (theirs, wanted), (ours, loss) = eager(batches), lazy(batches)
        torch.testing.assert_close(loss, wanted, rtol=0.02, atol=0)
        times += [(theirs, ours)] * (number >= WARM_UP_ROUNDS)
        torch_lazy.wait_compiles()
    cuts = count("CachedCompile") + count("UncachedCompile")
    cells = (
        name,
        spread([1e3 * theirs for theirs, _ in times], 1),
        spread([theirs / ours for theirs, ours in times]),
        f"{compiles}; {count('BackendCompile')}",
        f"{cuts / rounds / STEPS:.1f}; {count('ExecuteCompiled') / cuts:.0%}",
    )
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=[*WORKLOADS])
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    print("| Step | Eager, ms | Speed over eager | Compiles; once warm | Cuts a step; compiled |")
    print("|---|---|---|---|---|")
    for name in args.workloads:
        measure(name, args.rounds)


if __name__ == "__main__":
    main()
