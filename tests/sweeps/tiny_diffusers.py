"""Each model of diffusers, made tiny by shrinking its constructor's defaults, and its inputs."""

import inspect
import itertools

import diffusers
import torch
from tiny_transformers import WIDTH, limited

LIMITS = {
    r"(.*_)?(num_.*(layers|blocks)|n_.*layers|layers_per_block|depth)": 1,
    r"(.*_)?(num_.*heads|n_.*heads|heads)": 2,
    r"(.*_)?head_dim": WIDTH // 2,
    r"sample_(size|height|width)|(.*_)?num_groups": 8,
    r"(.*_)?(dim|hidden_size|caption_channels|text_channels|base_channels|d_model|d_ff)": WIDTH,
}


def classes():
    names = (name for name in dir(diffusers.models) if name[0].isupper())
    found = {name: getattr(diffusers, name, None) for name in names if name != "ModelMixin"}
    is_model = {x: isinstance(y, type) and issubclass(y, torch.nn.Module) for x, y in found.items()}
    return {name: name for name in found if is_model[name]}


def shrunk(name, value, limits):
    if isinstance(value, (list, tuple)) and value and all(type(x) is int for x in value):
        if "rope" in name or "axes" in name:  # They add up to the width of a head.
            return {2: (8, 8), 3: (4, 6, 6), 4: (4,) * 4}[len(value)] if max(value) < 200 else value
        return type(value)(min(x, WIDTH if "channels" in name else 1 << 30) for x in value)
    return limited(name, value, limits)


def makers(kind):
    model_class = getattr(diffusers, kind)
    parameters = inspect.signature(model_class.__init__).parameters.values()
    usual = {x.name: x.default for x in parameters if x.default is not x.empty}
    items = [*LIMITS.items()]
    for limits in (LIMITS, dict(items[:1] + items[3:4])):
        yield lambda x=limits: model_class(**{n: shrunk(n, v, x) for n, v in usual.items()})


def inputs_for(model, batch):
    """Guesses, of which the caller takes the first that eager accepts."""
    config, parameters = model.config, inspect.signature(model.forward).parameters
    first = next(iter(parameters))
    channels = config.get("in_channels") or 4
    side = 8 if "Transformer" in type(model).__name__ else 32
    shapes = (channels, side, side), (channels, 1, side, side), (1, channels, side, side)
    shapes += (16, channels), (channels, 64), (channels, 5, side, side)
    widths = {WIDTH, *(x for n, x in config.items() if "cross" in n and type(x) is int)}
    for shape, width in itertools.product(shapes, sorted(widths)):
        known = {
            "timestep": torch.arange(1, batch + 1),
            "encoder_hidden_states": torch.randn(batch, 5, width),
            "pooled_projections": torch.randn(batch, WIDTH),
            "encoder_attention_mask": torch.ones(batch, 5),
            "controlnet_cond": torch.randn(batch, 3, 8 * side, 8 * side),
            "img_ids": torch.rand(16, 3),
            "txt_ids": torch.rand(5, 3),
            "class_labels": torch.arange(batch),
            first: torch.randn(batch, *shape),
        }
        given = {name: value for name, value in known.items() if name in parameters}
        yield given
        yield {
            name: x for name, x in given.items() if name not in ("class_labels", "controlnet_cond")
        }
