"""Small whole programs, written as their users would. Each takes a device and returns results.

Only some call `mark_step`: the rest are left as they would be for any other device.
"""

import copy
import itertools
import math

import torch
import transformers
from torch import distributions, nn, optim
from torch.nn import functional as F
from torch.nn.utils import rnn

import torch_lazy

PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def mlp(*widths):
    layers = [nn.Linear(widths[0], widths[1])]
    for before, after in itertools.pairwise(widths[1:]):
        layers += [nn.Tanh(), nn.Linear(before, after)]
    return nn.Sequential(*layers)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def language_model(device):
    config = transformers.LlamaConfig(
        vocab_size=40, hidden_size=16, intermediate_size=24, num_hidden_layers=1,
        num_attention_heads=4, num_key_value_heads=2, pad_token_id=0, initializer_range=0.5,
    )  # fmt: skip
    return transformers.LlamaForCausalLM(config).to(device)


def prompts(device):
    tokens = torch.tensor([[0, 0, 5, 9], [7, 3, 8, 4]], device=device)
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long()}


@program
def generation(device):
    model = language_model(device).eval()
    sampling = {"do_sample": True, "top_k": 8, "top_p": 0.9, "repetition_penalty": 1.3}
    return [
        model.generate(**prompts(device), max_new_tokens=3, **options)
        for options in ({}, sampling, {"cache_implementation": "static"})
    ]


@program
def beam_search(device):
    output = language_model(device).generate(
        **prompts(device), max_new_tokens=3, num_beams=3, num_return_sequences=2,
        no_repeat_ngram_size=2, output_scores=True, return_dict_in_generate=True,
    )  # fmt: skip
    return output.sequences, output.sequences_scores


@program
def fine_tuning(device):
    config = transformers.BertConfig(
        vocab_size=40, hidden_size=16, intermediate_size=24, num_hidden_layers=1,
        num_attention_heads=2, num_labels=3,
    )  # fmt: skip
    model = transformers.BertForSequenceClassification(config).to(device).train()
    model.bert.embeddings.requires_grad_(False)
    optimizer = optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01, eps=1e-4)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 1, 4)
    losses = []
    for _ in range(3):
        for _ in range(2):
            loss = model(**prompts(device), labels=torch.randint(3, (2,)).to(device)).loss
            (loss / 2).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        torch_lazy.mark_step()
        losses.append(loss.item())
    return losses, model.state_dict()


@program
def mixture_of_experts(device):
    router, experts = nn.Linear(6, 4), nn.ModuleList(mlp(6, 8, 6) for _ in range(4))
    model = nn.ModuleList([router, experts]).to(device)
    optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for _ in range(3):
        x = torch.randn(5, 6, device=device)
        probabilities = router(x).softmax(-1)
        weights, chosen = probabilities.topk(2)
        y = torch.zeros_like(x)
        for i, expert in enumerate(experts):
            token, rank = torch.where(chosen == i)
            if len(token):
                y.index_add_(0, token, expert(x[token]) * weights[token, rank, None])
        load = torch.bincount(chosen.flatten(), minlength=4) / chosen.numel()
        descend(optimizer, F.mse_loss(y, x.flip(1)) + (load * probabilities.mean(0)).sum())
    return model.state_dict()


@program
def speech_recogniser(device):
    lstm, head = nn.LSTM(4, 5, bidirectional=True).to(device), nn.Linear(10, 4).to(device)
    optimizer = optim.RMSprop([*lstm.parameters(), *head.parameters()], 0.01, eps=1e-3)
    lengths, targets = torch.tensor([3, 5, 4]), torch.tensor([1, 2, 3, 1, 2]).to(device)
    losses = []
    for _ in range(3):
        clips = rnn.pad_sequence([torch.randn(n, 4, device=device) for n in lengths])
        hidden, _ = lstm(rnn.pack_padded_sequence(clips, lengths, enforce_sorted=False))
        scores = head(rnn.pad_packed_sequence(hidden)[0]).log_softmax(-1)
        loss = F.ctc_loss(scores, targets, lengths, torch.tensor([1, 2, 2]), zero_infinity=True)
        losses.append(descend(optimizer, loss))
    return losses, scores[:, 1].argmax(-1).unique_consecutive(), lstm.state_dict()


@program
def gan_with_gradient_penalty(device):
    generator = nn.Sequential(
        nn.ConvTranspose2d(3, 4, 2, bias=False), nn.BatchNorm2d(4), nn.ReLU(inplace=True),
        nn.ConvTranspose2d(4, 1, 4, 2, 1), nn.Tanh(),
    ).to(device)  # fmt: skip
    critic = nn.Sequential(
        nn.utils.parametrizations.spectral_norm(nn.Conv2d(1, 3, 3)), nn.LeakyReLU(0.2, True),
        nn.Flatten(), nn.Linear(12, 1),
    ).to(device)  # fmt: skip
    optimizers = [optim.Adam(m.parameters(), 0.01, eps=1e-4) for m in (critic, generator)]
    for _ in range(3):
        real = torch.rand(4, 1, 4, 4).to(device)
        fake = generator(torch.randn(4, 3, 1, 1, device=device))
        mixed = real.lerp(fake.detach(), torch.rand(4, 1, 1, 1, device=device)).requires_grad_()
        (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
        penalty = (slope.flatten(1).norm(dim=1) - 1).square().mean()
        descend(optimizers[0], (critic(fake.detach()) - critic(real)).mean() + 10 * penalty)
        descend(optimizers[1], -critic(fake).mean())
    return generator.state_dict(), critic.state_dict()


@program
def physics_informed_lbfgs(device):
    model = mlp(1, 6, 1).to(device, torch.float64)
    t = torch.linspace(0, 1, 8, dtype=torch.float64, device=device)[:, None].requires_grad_()
    optimizer = optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        u = model(t)
        (rate,) = torch.autograd.grad(u, t, torch.ones_like(u), create_graph=True)
        loss = (rate + u).square().mean() + (u[0, 0] - 1) ** 2
        loss.backward()
        return loss

    return [optimizer.step(closure) for _ in range(2)], model.state_dict()


@program
def ppo(device):
    actor, critic = mlp(2, 6, 3).to(device), mlp(2, 6, 1).to(device)
    optimizer = optim.Adam([*actor.parameters(), *critic.parameters()], 0.01, eps=1e-4)
    states = torch.zeros(5, 2, 2, device=device)
    actions = torch.zeros(4, 2, dtype=torch.long, device=device)
    old, rewards, advantages = torch.zeros(3, 4, 2, device=device)
    with torch.no_grad():
        for t in range(4):
            policy = distributions.Categorical(logits=actor(states[t]))
            actions[t] = policy.sample()
            old[t] = policy.log_prob(actions[t])
            moves = actions[t].cpu().numpy() - 1.0
            states[t + 1] = states[t].roll(1, 1) + torch.as_tensor(moves, device=device)[:, None]
            rewards[t] = -states[t + 1].abs().sum(1)
        values, running = critic(states).squeeze(-1), 0
        for t in reversed(range(4)):
            advantages[t] = running = rewards[t] + 0.9 * values[t + 1] - values[t] + 0.8 * running
    returns = advantages + values[:-1]
    for batch in torch.randperm(4).split(2):
        policy = distributions.Categorical(logits=actor(states[batch]))
        ratio = (policy.log_prob(actions[batch]) - old[batch]).exp()
        gain = (advantages[batch] - advantages.mean()) / (advantages.std() + 1e-8)
        clipped = torch.min(ratio * gain, ratio.clamp(0.8, 1.2) * gain).mean()
        error = F.smooth_l1_loss(critic(states[batch]).squeeze(-1), returns[batch])
        descend(optimizer, error - clipped - 0.01 * policy.entropy().mean())
    return actions, actor.state_dict(), critic.state_dict()


@program
def graph_attention(device):
    points = torch.randn(8, 3).to(device)
    source, target = (torch.cdist(points, points) < 2).nonzero().t()
    labels, known = (points[:, 0] > 0).long(), torch.arange(8, device=device) % 3 > 0
    model = nn.ModuleList([nn.Linear(3, 4), nn.Linear(8, 1), nn.Linear(4, 2)]).to(device)
    embed, score, head = model
    optimizer = optim.Adagrad(model.parameters(), 0.1, eps=1e-3)
    for _ in range(3):
        h = embed(points)
        logits = F.leaky_relu(score(torch.cat([h[source], h[target]], 1))).squeeze(1)
        peak = h.new_zeros(8).scatter_reduce(0, target, logits, "amax", include_self=False)
        weights = (logits - peak[target]).exp()
        weights = weights / h.new_zeros(8).scatter_add_(0, target, weights)[target]
        h = torch.zeros_like(h).index_add(0, target, weights[:, None] * h.index_select(0, source))
        descend(optimizer, F.cross_entropy(head(F.elu(h))[known], labels[known]))
    return model.state_dict()


@program
def spectral_flow_solver(device):
    ky, kx = torch.meshgrid(
        torch.fft.fftfreq(8, 1 / 8, device=device),
        torch.fft.rfftfreq(8, 1 / 8, device=device),
        indexing="ij",
    )
    laplacian = -(kx**2 + ky**2)
    inverse = 1 / laplacian
    inverse[0, 0] = 0
    vorticity, energies = torch.fft.rfft2(torch.randn(8, 8, device=device)), []
    for _ in range(3):
        stream = -vorticity * inverse
        fields = 1j * ky * stream, -1j * kx * stream, 1j * kx * vorticity, 1j * ky * vorticity
        u, v, wx, wy = map(torch.fft.irfft2, fields)
        advection = torch.fft.rfft2(u * wx + v * wy)
        advection[(kx.abs() > 2) | (ky.abs() > 2)] = 0
        vorticity = (vorticity - 0.05 * advection) * torch.exp(0.005 * laplacian)
        energies.append((vorticity * vorticity.conj()).real.mean())
        torch_lazy.mark_step()
    return torch.stack(energies), torch.fft.irfft2(vorticity)


@program
def gaussian_process(device):
    x = torch.rand(7, 2, dtype=torch.float64).to(device)
    y, logs = (4 * x.sum(1)).sin(), x.new_zeros(3).requires_grad_()
    optimizer = optim.Adam([logs], 0.1)

    def covariance(a, b):
        return logs[0].exp() * torch.exp(-(a[:, None] - b).square().sum(-1) / logs[1].exp())

    for _ in range(3):
        noisy = covariance(x, x) + logs[2].exp() * torch.eye(7, device=device)
        prior = distributions.MultivariateNormal(torch.zeros_like(y), noisy)
        descend(optimizer, -prior.log_prob(y))
    with torch.no_grad():
        factor, cross = torch.linalg.cholesky(noisy), covariance(x, x[:3] + 0.1)
        mean = cross.T @ torch.cholesky_solve(y[:, None], factor)
        explained = torch.linalg.solve_triangular(factor, cross, upper=False).square().sum(0)
        return logs, mean, explained, torch.linalg.eigvalsh(noisy), torch.logdet(noisy)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.time = nn.Linear(4, 4)
        self.enter = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.SiLU())
        self.down = nn.Conv2d(4, 4, 3, stride=2, padding=1)
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)
        self.leave = nn.Conv2d(8, 1, 1)

    def forward(self, x, t):
        angles = t[:, None] * torch.exp(-torch.arange(2, device=x.device))
        skip = (
            self.enter(x) + self.time(torch.cat([angles.sin(), angles.cos()], 1))[..., None, None]
        )
        low = self.down(skip)
        tokens = low.flatten(2).transpose(1, 2)
        low = low + self.attention(tokens, tokens, tokens)[0].transpose(1, 2).reshape_as(low)
        return self.leave(torch.cat([F.interpolate(low, scale_factor=2), skip], 1))


@program
def diffusion(device):
    model = UNet().to(device)
    average = optim.swa_utils.AveragedModel(
        model, multi_avg_fn=optim.swa_utils.get_ema_multi_avg_fn(0.9)
    )
    optimizer = optim.AdamW(model.parameters(), 0.01, eps=1e-4)
    betas = torch.linspace(0.05, 0.3, 3, device=device)
    kept = (1 - betas).cumprod(0)
    for _ in range(3):
        images, t = torch.rand(2, 1, 4, 4).to(device), torch.randint(3, (2,), device=device)
        noise, signal = torch.randn_like(images), kept[t].view(-1, 1, 1, 1)
        noisy = signal.sqrt() * images + (1 - signal).sqrt() * noise
        descend(optimizer, F.mse_loss(model(noisy, t), noise))
        average.update_parameters(model)
    with torch.inference_mode():
        x = torch.randn(1, 1, 4, 4, device=device)
        for t in reversed(range(3)):
            noise = average.eval()(x, torch.full((1,), t, device=device))
            x = (x - betas[t] / (1 - kept[t]).sqrt() * noise) / (1 - betas[t]).sqrt()
            x += betas[t].sqrt() * torch.randn_like(x) * (t > 0)
    return x, average.state_dict()


@program
def image_classifier(device):
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2),
        nn.Dropout2d(0.2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3),
    ).to(device)  # fmt: skip
    data = torch.utils.data.TensorDataset(torch.randn(10, 3, 6, 6), torch.randint(3, (10,)))
    optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9, nesterov=True, weight_decay=0.01)
    schedule = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
    for images, labels in torch.utils.data.DataLoader(data, batch_size=4, shuffle=True):
        images = F.pad(images.to(device, non_blocking=True), (1, 1, 1, 1), "reflect").flip(3)
        descend(optimizer, F.cross_entropy(model(images), labels.to(device), label_smoothing=0.1))
        schedule.step()
    confusion, (images, labels) = torch.zeros(3, 3, device=device), data.tensors
    guesses = model.eval()(images.to(device)).argmax(1)
    confusion.index_put_((labels.to(device), guesses), torch.tensor(1.0), accumulate=True)
    return confusion, model.state_dict()


@program
def variational_autoencoder(device):
    encoder, decoder = mlp(6, 5, 4).to(device), mlp(2, 5, 6).to(device)
    optimizer = optim.NAdam([*encoder.parameters(), *decoder.parameters()], 0.01, eps=1e-4)
    bounds = []
    for step in range(3):
        x = torch.rand(4, 6, device=device).round()
        mean, spread = encoder(x).chunk(2, 1)
        posterior = distributions.Normal(mean, F.softplus(spread))
        likelihood = distributions.Bernoulli(logits=decoder(posterior.rsample())).log_prob(x)
        divergence = distributions.kl_divergence(posterior, distributions.Normal(0.0, 1.0))
        bounds.append(f"{descend(optimizer, step / 2 * divergence.sum() - likelihood.sum()):.2f}")
    return bounds, decoder.state_dict()


@program
def meta_learning(device):
    model = mlp(1, 5, 1).to(device)
    optimizer = optim.SGD(model.parameters(), 0.05)

    def error(params, x, y):
        return F.mse_loss(torch.func.functional_call(model, params, x), y)

    def adapted_error(x, y):
        params = dict(model.named_parameters())
        slopes = torch.func.grad(error)(params, x[:3], y[:3])
        return error({k: p - 0.1 * slopes[k] for k, p in params.items()}, x[3:], y[3:])

    for _ in range(3):
        x = torch.randn(2, 6, 1, device=device)
        y = torch.sin(x + math.pi * torch.rand(2, 1, 1, device=device))
        descend(optimizer, torch.vmap(adapted_error)(x, y).mean())
    return model.state_dict()


@program
def translation(device):
    embed = nn.Embedding(9, 8, padding_idx=0, max_norm=2.0).to(device)
    model = nn.Transformer(8, 2, 1, 1, 12, batch_first=True, device=device)
    optimizer = optim.SGD([*embed.parameters(), *model.parameters()], 0.1)
    tokens = torch.tensor([[3, 5, 2, 0], [4, 8, 1, 7]], device=device)
    causal = model.generate_square_subsequent_mask(3, device=device)
    padding = {"src_key_padding_mask": tokens == 0, "memory_key_padding_mask": tokens == 0}

    def logits():
        hidden = model(embed(tokens), embed(tokens[:, :-1]), tgt_mask=causal, **padding)
        return hidden @ embed.weight.T

    for _ in range(2):
        descend(optimizer, F.cross_entropy(logits().mT, tokens[:, 1:], ignore_index=0))
    model.eval()
    with torch.no_grad():
        return logits(), model.state_dict()


@program
def momentum_contrast(device):
    encoder = mlp(4, 6, 3).to(device)
    follower = copy.deepcopy(encoder).requires_grad_(False)
    queue = F.normalize(torch.randn(3, 6, device=device), dim=0)
    optimizer = optim.SGD(encoder.parameters(), 0.1)
    for step in range(4):
        x = torch.randn(2, 4, device=device)
        for slow, fast in zip(follower.parameters(), encoder.parameters(), strict=True):
            slow.data = slow.data * 0.9 + fast.data * 0.1
        query, key = F.normalize(encoder(x)), F.normalize(follower(F.dropout(x, 0.2)))
        logits = torch.cat([torch.einsum("nc,nc->n", query, key)[:, None], query @ queue], 1)
        descend(optimizer, F.cross_entropy(logits / 0.2, x.new_zeros(2, dtype=torch.long)))
        start = 2 * step % 6
        queue[:, start : start + 2] = key.T
    return queue, follower.state_dict()


@program
def clustering(device):
    points = torch.randn(20, 4).to(device)
    _, strengths, axes = torch.linalg.svd(points - points.mean(0), full_matrices=False)
    points = points @ axes[:2].T
    centres = points[torch.randperm(20)[:3]]
    while True:
        nearest = torch.cdist(points, centres).argmin(1)
        moved = torch.stack([points[nearest == k].mean(0) for k in range(3)])
        if torch.allclose(moved, centres):
            return strengths, nearest.unique(return_counts=True), centres.norm(dim=1).sort()[:]
        centres = moved


@program
def non_maximum_suppression(device):
    corners = torch.rand(8, 2, device=device)
    boxes, order = torch.cat([corners, corners + 0.5], 1), torch.rand(8, device=device).argsort()
    kept = []
    while order.numel():
        best, order = order[0], order[1:]
        kept.append(int(best))
        low = torch.maximum(boxes[best, :2], boxes[order, :2])
        shared = (torch.minimum(boxes[best, 2:], boxes[order, 2:]) - low).clamp(min=0).prod(1)
        order = order[shared / (0.5 - shared) < 0.3]
    return kept, boxes[kept]


@program
def heat_equation(device):
    u = torch.zeros(8, 8, device=device)
    u[0], u[3:5, 3:5] = 1, torch.rand(2, 2)
    for sweep in range(6):
        u[1:-1, 1:-1] = (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]) / 4
        u[:, -1] = u[:, -2]
        u.diagonal()[sweep] += 0.1
        torch_lazy.mark_step()
    return u
