"""Stand-ins for the kernels that only CUDA has, or that differ there, for `simulated_gpu`.

They insist on the layouts and the forms of seeds that the real ones need, by PyTorch's source.
"""

import warnings
from concurrent.futures import ThreadPoolExecutor

import torch
from torch._prims_common import suggest_memory_format
from torch.nn.attention import SDPBackend

aten = torch.ops.aten
_select_on_cpu = torch._C._select_batch_norm_backend


class Philox:
    """As CUDA's generator: a seed and an offset, in a state that generators can share."""

    def __init__(self, state=None):
        self.state = state or [0, 0]

    def manual_seed(self, seed):
        self.state[:] = seed % 2**63, 0

    def get_state(self):
        return torch.tensor(self.state, device="cpu").view(torch.uint8)

    def set_state(self, state):
        self.state[:] = state.view(torch.int64).tolist()

    def get_offset(self):
        return self.state[1]

    def set_offset(self, offset):
        self.state[1] = offset

    def clone_state(self):
        return Philox([*self.state])

    def graphsafe_get_state(self):
        return Philox(self.state)

    def graphsafe_set_state(self, other):
        self.state = other.state

    def take(self, count):
        self.state[1] += count
        return self.state[0], self.state[1] - count


generator = Philox()


def choose_attention(query, key, value, mask, p, is_causal, *, scale, enable_gqa):
    cuda, is_half = torch.backends.cuda, query.itemsize == 2
    suits = {
        SDPBackend.FLASH_ATTENTION: cuda.flash_sdp_enabled() and is_half and mask is None,
        SDPBackend.CUDNN_ATTENTION: cuda.cudnn_sdp_enabled() and is_half,
        SDPBackend.EFFICIENT_ATTENTION: cuda.mem_efficient_sdp_enabled(),
    }
    return next((x for x, is_suited in suits.items() if is_suited), SDPBackend.MATH).value


def check_places(name, args, is_captured):
    if name.endswith("efficient_attention_backward") and args[9]:
        assert args[7].is_cuda == args[8].is_cuda == is_captured, "its seeds are in the wrong place"
    if name.endswith("cudnn_attention_backward"):
        assert args[6].is_cuda and args[7].is_cuda


def _weights(query, key, value, bias, p, is_causal, scale, seeds):
    """The probabilities, what dropout multiplies them by, and what else both passes use."""
    assert all(x.stride(-1) == 1 for x in (query, key, value))
    repeats, scale = query.shape[1] // key.shape[1], scale or query.shape[-1] ** -0.5
    key, value = (x.float().repeat_interleave(repeats, 1) for x in (key, value))
    scores = query.float() @ key.mT * scale + (0 if bias is None else bias)
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    kept = 1.0
    if p:
        draws = torch.Generator().manual_seed(hash(tuple(map(int, seeds))) % 2**63)
        kept = (torch.rand(scores.shape, generator=draws) >= p) / (1 - p)
    return scores, kept, key, value, scale


def _attend(query, key, value, bias, p, is_causal, scale):
    seeds = generator.take(4 * query.numel()) if p else (0, 0)
    scores, kept, _, value, _ = _weights(query, key, value, bias, p, is_causal, scale, seeds)
    return (scores.softmax(-1) * kept) @ value, scores.logsumexp(-1), torch.tensor(seeds)


def _gradients(grad, query, key, value, bias, output, log_sum, p, is_causal, scale, seeds):
    options = bias, p, is_causal, scale, seeds
    scores, kept, keys, values, scale = _weights(query, key, value, *options)
    grad, weights = grad.float(), (scores - log_sum[..., None]).exp()
    for_scores = weights * (grad @ values.mT * kept - (grad * output).sum(-1, keepdim=True))
    repeated = for_scores.mT @ query.float() * scale, (weights * kept).mT @ grad
    for_key, for_value = (x.unflatten(1, (key.shape[1], -1)).sum(2) for x in repeated)
    return for_scores @ keys * scale, for_key, for_value, for_scores


def _like(operands, results):
    return [torch.empty_like(x).copy_(y) for x, y in zip(operands, results, strict=False)]


def _heads_inside(x, dtype):
    return torch.empty_permuted(x.shape, (0, 2, 1, 3), dtype=dtype).copy_(x)


def _flash(query, key, value, p=0.0, is_causal=False, debug=False, scale=None):
    assert query.itemsize == 2 and query.shape[-1] % 8 == 0
    output, log_sum, seeds = _attend(query, key, value, None, p, is_causal, scale)
    seeds, lengths = seeds.view(torch.uint64), (query.shape[2], key.shape[2])
    return *_like([query], [output]), log_sum, None, None, *lengths, seeds, seeds[1].clone(), None


def _flash_backward(grad, query, key, value, output, log_sum, *rest, scale=None):
    p, is_causal, seeds, _ = rest[4:]
    assert seeds.dtype is torch.uint64 and rest[2:4] == (query.shape[2], key.shape[2])
    saved = None, output, log_sum, p, is_causal, scale, seeds.view(torch.int64)
    return tuple(_like((query, key, value), _gradients(grad, query, key, value, *saved)))


def _cudnn(query, key, value, bias, with_log_sum, p=0.0, is_causal=False, debug=False, scale=None):
    output, log_sum, seeds = _attend(query, key, value, bias, p, is_causal, scale)
    log_sum, lengths = log_sum[..., None] if with_log_sum else None, (query.shape[2], key.shape[2])
    return *_like([query], [output]), log_sum, None, None, *lengths, *map(torch.clone, seeds), None


def _cudnn_backward(grad, query, key, value, output, log_sum, *rest, scale=None):
    assert output.stride() == torch.empty_like(query).stride() and log_sum.dim() == 4
    saved = rest[2], output, log_sum[..., 0], *rest[-2:], scale, rest[:2]
    return tuple(_like((query, key, value), _gradients(grad, query, key, value, *saved)))


def efficient_attention(query, key, value, bias, with_log_sum, p=0.0, is_causal=False, scale=None):
    assert bias is None or all(each % 8 == 0 for each in bias.stride()[:-1]), "a misaligned mask"
    assert query.shape[1] == key.shape[1]
    output, log_sum, seeds = _attend(query, key, value, bias, p, is_causal, scale)
    length = query.shape[2]
    padded = aten.constant_pad_nd(log_sum, [0, -length % 32 if with_log_sum else -length])
    return _heads_inside(output, query.dtype), padded, *map(torch.clone, seeds)


def _efficient_backward(grad, query, key, value, bias, output, log_sum, *rest, scale=None):
    assert output.transpose(1, 2).is_contiguous() and log_sum.shape[-1] % 32 == 0
    saved = bias, output, log_sum[..., : query.shape[2]], rest[2], any(rest[4:]), scale, rest[:2]
    *grads, for_bias = _gradients(grad, query, key, value, *saved)
    grads = (_heads_inside(x, query.dtype) for x in grads)
    return *grads, for_bias.to(query.dtype) if rest[3][3] else None


def choose_batch_norm(x, weight, bias, *rest):
    if not x.is_cuda:
        return _select_on_cpu(x, weight, bias, *rest)
    if any(each is None for each in (weight, bias, *rest)):
        raise TypeError("_select_batch_norm_backend(): incompatible function arguments")
    is_cudnns = torch.backends.cudnn.enabled and x.dim() > 2
    is_cudnns &= x.dtype is not torch.bfloat16 and weight.itemsize > 2
    return torch._C._BatchNormBackend.Cudnn if is_cudnns else torch._C._BatchNormBackend.Native


def _batch_norm(*args):
    assert args[0].is_contiguous(memory_format=suggest_memory_format(args[0]))
    y, *saved = aten.native_batch_norm(*args)
    return y, *(x if args[5] else x.new_empty(0) for x in saved), torch.empty(0, dtype=torch.uint8)


def _batch_norm_backward(x, grad, *rest):
    assert grad.stride() == x.stride() and x.is_contiguous(memory_format=suggest_memory_format(x))
    *statistics, eps, _ = rest
    return aten.native_batch_norm_backward(grad, x, *statistics, True, eps, [True] * 3)


def _wide(x):
    return x.float() if isinstance(x, torch.Tensor) and x.itemsize == 2 else x


def _frozen_batch_norm(*args):
    """The CPU's saves no statistics."""
    y = aten._native_batch_norm_legit_no_training(*args)[0]
    return y, _wide(args[3]).clone(), (_wide(args[4]) + args[6]).rsqrt()


def _with_wide_statistics(op):
    """For an input of 16 bits, the CPU's norms save statistics of 16."""

    def kernel(*args):
        wide = [*map(_wide, args)]
        y, *saved = op(*wide)
        for argument, given, new in zip(op._schema.arguments, args, wide, strict=True):
            if argument.alias_info and given is not new:
                given.copy_(new)
        running = (x.to(given.dtype) for x, given in zip(saved[2:], args[3:], strict=False))
        return y.to(args[0].dtype), *saved[:2], *running

    return kernel


def _norm_backward(op, weight_at):
    def kernel(*args):
        likes = args[1], *[args[1] if args[weight_at] is None else args[weight_at]] * 2
        pairs = zip(op(*map(_wide, args)), likes, strict=True)
        return tuple(None if grad is None else grad.to(like.dtype) for grad, like in pairs)

    return kernel


def _flatten_weights(
    weights, count, input_size, mode, width, projected, layers, _, is_bidirectional
):
    assert len(weights) == count * layers * (1 + is_bidirectional)
    assert weights[0].shape[1] == input_size and weights[1].shape[1] == (projected or width)
    return torch.cat([each.flatten() for each in weights])


def _recur(x, weights, count, flat, h, c, mode, width, projected, layers, *options):
    """With float32 inside, at the least, as cuDNN has."""
    batch_first, p, _, is_bidirectional, batch_sizes, _ = options
    states = [h] if c is None else [h, c]
    assert (c is not None) == (mode == 2) and flat is not None and not (p or batch_first)
    assert all(each.dtype is x.dtype for each in (*weights, *states)), "the dtypes differ"
    assert all(each.is_contiguous() for each in states)
    assert h.shape[2] == (projected or width) and states[-1].shape[2] == width > projected
    assert bool(projected) == count % 2
    wide = torch.promote_types(x.dtype, torch.float32)
    x, states, weights = x.to(wide), [y.to(wide) for y in states], [y.to(wide) for y in weights]
    layer = (torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru)[mode]
    rest = states if mode == 2 else states[0], weights, count > 3, layers, 0.0, False
    with warnings.catch_warnings(action="ignore"):  # oneDNN has no projections.
        if batch_sizes:
            results = layer(x, torch.tensor(batch_sizes), *rest, is_bidirectional)
        else:
            results = layer(x, *rest, is_bidirectional, False)
    return [each.to(h.dtype) for each in results]


def _rnn(*args):
    y, h, c = [*_recur(*args), args[0].new_empty(0)][:3]
    return y, h, c, torch.zeros(int(args[12]), dtype=torch.uint8), args[3].clone()


def _rnn_backward(x, weights, count, flat, h, c, y, *rest):
    grads, options, (reserve, wanted) = rest[:3], rest[3:-2], rest[-2:]
    assert options[6] and reserve.numel(), "the forward pass must have been for training"
    assert c is not None or not wanted[2], "only an LSTM has a cell"

    def gradients():
        leaves = [z.clone().requires_grad_() for z in (x, h, h if c is None else c, *weights)]
        cell = None if c is None else leaves[2]
        results = _recur(leaves[0], leaves[3:], count, flat, leaves[1], cell, *options)
        return torch.autograd.grad(results, leaves, grads[: len(results)], allow_unused=True)

    with ThreadPoolExecutor(1) as pool:  # This thread is below autograd.
        found = pool.submit(gradients).result()
    buffer = torch.cat([each.flatten() for each in found[3:]]).split([z.numel() for z in weights])
    return *found[:3], [*map(torch.Tensor.view_as, buffer, weights)]


_NORMS = (
    aten.native_layer_norm.default,
    aten._native_batch_norm_legit.default,
    aten._native_batch_norm_legit.no_stats,
    aten._native_batch_norm_legit_functional.default,
)
KERNELS = {
    "aten::_scaled_dot_product_flash_attention": _flash,
    "aten::_scaled_dot_product_flash_attention_backward": _flash_backward,
    "aten::_scaled_dot_product_cudnn_attention": _cudnn,
    "aten::_scaled_dot_product_cudnn_attention_backward": _cudnn_backward,
    "aten::_scaled_dot_product_efficient_attention": efficient_attention,
    "aten::_scaled_dot_product_efficient_attention_backward": _efficient_backward,
    "aten::cudnn_batch_norm": _batch_norm,
    "aten::cudnn_batch_norm_backward": _batch_norm_backward,
    "aten::_native_batch_norm_legit_no_training": _frozen_batch_norm,
    "aten::native_layer_norm_backward": _norm_backward(aten.native_layer_norm_backward, 5),
    "aten::native_batch_norm_backward": _norm_backward(aten.native_batch_norm_backward, 2),
    **{op.name(): _with_wide_statistics(op) for op in _NORMS},
    "aten::_cudnn_rnn_flatten_weight": _flatten_weights,
    "aten::_cudnn_rnn": _rnn,
    "aten::_cudnn_rnn_backward": _rnn_backward,
}
