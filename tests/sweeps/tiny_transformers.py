"""Each architecture of transformers, made tiny by shrinking its default config, and its inputs."""

import inspect
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

HEADS = (
    "CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT", "MASKED_LM",
    "IMAGE_CLASSIFICATION", "OBJECT_DETECTION", "SEMANTIC_SEGMENTATION", "DEPTH_ESTIMATION", "CTC",
)  # fmt: skip
VOCABULARY, WIDTH, LENGTH = 128, 32, 7

LIMITS = {
    r"(.*_)?(num_(hidden_|decoder_|encoder_|text_)?layers|n_layers?|[de][en]coder_layers|depth)": 2,
    r"num_key_value_heads|.*num_kv_heads|linear_num_key_heads": 2,
    r"(.*_)?(num_(attention_|value_)?heads|n_heads?|attention_heads)": 4,
    r"num_experts_per_tok(en)?|moe_top_?k|top_k_experts|moe_k|router_top_k": 2,
    r"n_group|topk_group|(mamba_)?n_groups|first_k_dense_replace|num_dense_layers": 1,
    r"(.*_)?(num_(local_)?experts|n_routed_experts)": 4,
    r"(.*_)?(head_dim|head_size|d_kv|d_head|kv_channels|d_state|state_size|lora_rank)": 8,
    r"(.*_)?chunk_size": 8,
    r"rotary_dim": 4,
    r"(.*_)?(hidden_size|d_model|n_embd|embed_dim|emb_dim|embedding_size|hidden_dim|dim)": WIDTH,
    r"(.*_)?(intermediate_size(_mlp)?|ffn_dim|d_ff|n_inner|d_inner|ffn_hidden_size|dff)": 2 * WIDTH,
    r"word_embed_proj_dim|lru_width|true_hidden_size|hidden_size_per_layer_input": WIDTH,
    r"(.*_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"image_size": 64,
    r"num_queries": 8,
}
"""By the names of a config's fields, the most that they may be. The first that matches counts."""


def classes():
    """By model type, the name of a class: with a head for some task, if it has one."""
    found = {}
    for mapping in (*(f"FOR_{head}_" for head in HEADS), ""):
        for kind, name in getattr(modeling_auto, f"MODEL_{mapping}MAPPING_NAMES").items():
            found.setdefault(kind, name if isinstance(name, str) else name[0])
    return dict(sorted(found.items()))


def limited(name, value, limits):
    limit = next((most for names, most in limits.items() if re.fullmatch(names, name)), None)
    return min(value, limit) if limit and type(value) is int else value


def shrunk(fields, limits):
    result = {name: limited(str(name), value, limits) for name, value in fields.items()}
    layers = next((x for x in ("num_hidden_layers", "num_layers") if fields.get(x)), None)
    for name, value in fields.items():
        if isinstance(value, dict) and name != "id2label":
            result[name] = shrunk(value, limits)
        elif re.search("token_(id|index)$", str(name)) and type(value) is int:
            result[name] = value if value < 4 else VOCABULARY - 1 - value % 16
        elif name == "depths" and isinstance(value, (list, tuple)):
            result[name] = [min(each, 2) for each in value]
        elif isinstance(value, list) and layers and len(value) == fields[layers] > 2:
            # One layer of each kind.
            kinds = [x for i, x in enumerate(value) if x not in value[:i]]
            result[name] = [kinds[0], kinds[-1]]
    heads, shared = fields.get("num_attention_heads"), fields.get("num_key_value_heads")
    if heads and heads == shared:
        result["num_key_value_heads"] = result["num_attention_heads"]
    for name in ("out_features", "out_indices", "stage_names", "suppress_tokens"):
        if layers and result.get(name):
            del result[name]
    return result


def makers(kind):
    """Ways to make the model. The later ones shrink less, for configs whose sizes are tied."""
    model_class = getattr(transformers, classes()[kind])
    usual = model_class.config_class().to_dict()
    items = [*LIMITS.items()]
    for limits in (LIMITS, dict(items[:6] + items[-3:]), dict(items[:1] + items[-3:-2]), {}):
        yield lambda x=limits: model_class(model_class.config_class.from_dict(shrunk(usual, x)))


def inputs_for(model, batch):
    """Guesses, of which the caller takes the first that eager accepts."""
    config, names = model.config, inspect.signature(model.forward).parameters
    vision, audio = (getattr(config, f"{x}_config", config) for x in ("vision", "audio"))
    side = getattr(vision, "image_size", None) or 64
    image = getattr(vision, "num_channels", 3), *([side] * 2 if isinstance(side, int) else side)
    bins, frames = getattr(audio, "num_mel_bins", 80), getattr(audio, "max_source_positions", 20)
    mask = torch.ones(batch, LENGTH, dtype=torch.int64)
    mask[1:, :2] = 0
    text = {"input_ids": torch.randint(4, 30, (batch, LENGTH)), "attention_mask": mask}
    pictures = {"pixel_values": torch.randn(batch, *image)}
    guesses = [
        text,
        text | pictures,
        pictures,
        {"pixel_values": torch.randn(batch, getattr(vision, "num_frames", 2), *image)},
        {"input_values": torch.randn(batch, 3200)},
        {"input_values": torch.randn(batch, 1, 3200)},
        {"input_features": torch.randn(batch, bins, min(2 * frames, 3000))},
        *({"input_features": torch.randn(batch, 40, width)} for width in (bins, 2 * bins)),
        {"past_values": torch.randn(batch, getattr(config, "context_length", None) or 32, 1)},
    ]
    target = {"decoder_input_ids": torch.randint(4, 30, (batch, 5))}
    for guess in guesses:
        if next(iter(guess)) in names:
            given = guess | target
            yield {name: value for name, value in given.items() if name in names}
