"""Loads a Llama-style model, quantises its weights to int4 or int8, and generates text.

Weights are stored `[k,n]` and widened by ordinary JAX code in `linear`. Under `fuse` that code
runs inside each product's kernel, so only the narrow values are ever read.

    python -m examples.llama "What is the capital of France?"
    python -m examples.llama --model path/to/folder --weights int8 --raw "Once upon a time"
"""

import dataclasses
import fnmatch
import functools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from examples import options

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
BF16, F32 = jnp.bfloat16, jnp.float32


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Config:
    kv_heads: int
    head_size: int
    rope_base: float
    norm_epsilon: float
    stop_tokens: tuple[int, ...] = ()


class Quantised(NamedTuple):
    values: jax.Array  # [k, n], int4 or int8
    scales: jax.Array  # [groups, n], one for each run of k / groups rows


class Layer(NamedTuple):
    attention_norm: jax.Array
    mlp_norm: jax.Array
    q: Quantised
    k: Quantised
    v: Quantised
    o: Quantised
    gate: Quantised
    up: Quantised
    down: Quantised


class Llama(NamedTuple):
    config: Config
    embedding: jax.Array  # [vocabulary, width]
    layers: list[Layer]
    norm: jax.Array
    head: jax.Array  # [vocabulary, width]


class Cache(NamedTuple):
    """One layer's keys and values, each `[batch, kv_heads, length, head_size]`."""

    keys: jax.Array
    values: jax.Array


# The model.


def linear(x: jax.Array, weight: Quantised) -> jax.Array:
    groups, n = weight.scales.shape
    w = weight.values.reshape(groups, -1, n).astype(x.dtype) * weight.scales[:, None, :]
    return x @ w.reshape(-1, n)


def rms_norm(x: jax.Array, scale: jax.Array, epsilon: float) -> jax.Array:
    wide = x.astype(F32)
    return (wide * lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + epsilon)).astype(
        x.dtype
    ) * scale


def rotate(x: jax.Array, positions: jax.Array, base: float) -> jax.Array:
    lo, hi = jnp.split(x, 2, axis=-1)
    angles = positions[:, None] * base ** (-jnp.arange(lo.shape[-1]) / lo.shape[-1])
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([lo * cos - hi * sin, hi * cos + lo * sin], axis=-1).astype(x.dtype)


def attention(
    config: Config, layer: Layer, x: jax.Array, cache: Cache, start: ArrayLike
) -> tuple[jax.Array, Cache]:
    batch, count, _ = x.shape
    positions = jnp.arange(count) + start
    q, k, v = (
        linear(x, weight).reshape(batch, count, -1, config.head_size).swapaxes(1, 2)
        for weight in (layer.q, layer.k, layer.v)
    )
    q, k = rotate(q, positions, config.rope_base), rotate(k, positions, config.rope_base)
    keys = lax.dynamic_update_slice_in_dim(cache.keys, k, start, axis=2)
    values = lax.dynamic_update_slice_in_dim(cache.values, v, start, axis=2)

    q = q.reshape(batch, config.kv_heads, -1, count, config.head_size)
    scores = jnp.einsum("bghtd,bgsd->bghts", q, keys).astype(F32) * config.head_size**-0.5
    visible = jnp.arange(keys.shape[2]) <= positions[:, None]
    weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)).astype(x.dtype)
    mixed = jnp.einsum("bghts,bgsd->btghd", weights, values)
    return linear(mixed.reshape(batch, count, -1), layer.o), Cache(keys, values)


def run_layers(
    config: Config, layers: list[Layer], x: jax.Array, caches: list[Cache], start: ArrayLike
) -> tuple[jax.Array, list[Cache]]:
    updated = []
    for layer, cache in zip(layers, caches, strict=True):
        h = rms_norm(x, layer.attention_norm, config.norm_epsilon)
        h, cache = attention(config, layer, h, cache, start)
        x += h
        h = rms_norm(x, layer.mlp_norm, config.norm_epsilon)
        x += linear(jax.nn.silu(linear(h, layer.gate)) * linear(h, layer.up), layer.down)
        updated.append(cache)
    return x, updated


def forward(
    model: Llama, tokens: jax.Array, caches: list[Cache], start: ArrayLike
) -> tuple[jax.Array, list[Cache]]:
    """The logits that follow `tokens: [batch, count]`, whose first is at position `start`."""
    x, caches = run_layers(model.config, model.layers, model.embedding[tokens], caches, start)
    x = rms_norm(x[:, -1], model.norm, model.config.norm_epsilon)
    return jnp.dot(x, model.head.T, preferred_element_type=F32), caches


def empty_caches(model: Llama, batch: int, length: int) -> list[Cache]:
    shape = (batch, model.config.kv_heads, length, model.config.head_size)
    zeros = functools.partial(jnp.zeros, shape, model.embedding.dtype)
    return [Cache(zeros(), zeros()) for _ in model.layers]


def generate(fuse: options.Transform, model: Llama, prompt: list[int], limit: int) -> Iterator[int]:
    """Yields the likeliest next token, up to `limit` times."""
    step = jax.jit(fuse(forward), donate_argnums=2)
    caches = empty_caches(model, 1, len(prompt) + limit)
    tokens, start = prompt, 0
    for _ in range(limit):
        logits, caches = step(model, jnp.array([tokens]), caches, start)
        token = int(logits[0].argmax())
        if token in model.config.stop_tokens:
            return
        yield token
        tokens, start = [token], start + len(tokens)


# Weights.


@functools.partial(jax.jit, static_argnames=("dtype", "group"))
def quantise(weight: ArrayLike, dtype: DTypeLike, group: int | None) -> Quantised:
    """Rounds `weight: [k,n]`, with a bf16 scale for each `group` rows, or for all if None."""
    k, n = jnp.shape(weight)
    if group is not None and (group < 1 or k % group):
        raise ValueError(f"A group of {group} rows does not divide a weight of shape {(k, n)}.")
    blocks = jnp.asarray(weight, F32).reshape(-1, group or k, n)
    limits = jnp.iinfo(dtype)
    # The smallest scale under which both ends of the group fit.
    scales = jnp.maximum(blocks.max(1) / limits.max, blocks.min(1) / limits.min).astype(BF16)
    values = jnp.round(blocks / jnp.where(scales == 0, 1, scales)[:, None, :])
    return Quantised(values.clip(limits.min, limits.max).astype(dtype).reshape(k, n), scales)


def locate(name: str) -> Path:
    """The folder `name`, or else a download of the Hugging Face model of that name."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import hf_hub_download, model_info

    # File by file, since some mirrors of the hub do not serve the listing of a whole snapshot.
    stored = [file.rfilename for file in model_info(name).siblings or ()]
    for file in ("tokenizer.json", *fnmatch.filter(stored, "model*.safetensors")):
        hf_hub_download(name, file)
    return Path(hf_hub_download(name, "config.json")).parent


def read_config(path: Path) -> tuple[Config, int]:
    """The model's configuration and its number of layers."""
    raw = json.loads(path.read_text())
    rope = raw.get("rope_parameters") or raw.get("rope_scaling") or {}
    found = raw | {"rope_type": rope.get("rope_type", rope.get("type", "default"))}
    supported = {
        "model_type": "llama",
        "hidden_act": "silu",
        "rope_type": "default",
        "attention_bias": False,
        "mlp_bias": False,
    }
    for key, value in supported.items():
        if found.get(key, value) != value:
            raise ValueError(f"{path} has {key}={found[key]!r}; this example needs {value!r}.")
    heads, stop = raw["num_attention_heads"], raw["eos_token_id"]
    config = Config(
        kv_heads=raw.get("num_key_value_heads") or heads,
        head_size=raw.get("head_dim") or raw["hidden_size"] // heads,
        rope_base=float(rope.get("rope_theta", raw.get("rope_theta", 10000))),
        norm_epsilon=raw["rms_norm_eps"],
        stop_tokens=tuple(stop) if isinstance(stop, list) else (stop,),
    )
    return config, raw["num_hidden_layers"]


def load(folder: Path, dtype: DTypeLike, group: int | None) -> Llama:
    """Reads a checkpoint in Hugging Face's layout, and quantises the layers' weights."""
    from safetensors.numpy import load_file

    config, depth = read_config(folder / "config.json")
    files = sorted(folder.glob("model*.safetensors"))
    if not files:
        raise FileNotFoundError(f"{folder} has no model*.safetensors file.")
    tensors = {name: value for file in files for name, value in load_file(file).items()}

    def dense(name: str) -> jax.Array:
        return jnp.asarray(tensors[f"{name}.weight"], BF16)

    def layer(prefix: str) -> Layer:
        names = [f"self_attn.{n}" for n in "qkvo"] + [f"mlp.{n}" for n in ("gate", "up", "down")]
        return Layer(
            dense(f"{prefix}.input_layernorm"),
            dense(f"{prefix}.post_attention_layernorm"),
            *(quantise(tensors[f"{prefix}.{n}_proj.weight"].T, dtype, group) for n in names),
        )

    embedding = dense("model.embed_tokens")
    head = dense("lm_head") if "lm_head.weight" in tensors else embedding
    layers = [layer(f"model.layers.{i}") for i in range(depth)]
    return Llama(config, embedding, layers, dense("model.norm"), head)


def load_tokenizer(folder: Path) -> Any:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    # From tokenizers 1.0, a Tokenizer is only a specification.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def main(argv: Sequence[str] | None = None) -> None:
    parser = options.parser(__doc__)
    parser.add_argument("prompt", nargs="?", default="What is the capital of France?")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a folder or a Hugging Face name")
    parser.add_argument("--weights", choices=["int4", "int8"], default="int4")
    parser.add_argument("--group", type=int, default=32, help="rows for each int4 scale")
    parser.add_argument("--tokens", type=int, default=32, help="the most tokens to generate")
    parser.add_argument("--raw", action="store_true", help="continue the prompt; do not chat")
    args = parser.parse_args(argv)

    folder = locate(args.model)
    tokenizer = load_tokenizer(folder)
    prompt = list(tokenizer.encode(args.prompt if args.raw else CHAT.format(args.prompt)).ids)
    if not prompt:
        parser.error(f"the prompt {args.prompt!r} has no tokens")
    model = load(folder, jnp.dtype(args.weights), args.group if args.weights == "int4" else None)
    print(tokenizer.decode(list(generate(options.fuser(args), model, prompt, args.tokens))))


if __name__ == "__main__":
    main()
