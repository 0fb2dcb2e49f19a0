"""Whole steps of models, in plain JAX, with the habits of public model code: real widths, few layers.

A step returns its result, then the new values of the arguments
in `DONATED`. `PEERS` has each step as an expert would write it, with cuDNN's attention.
"""

import functools

import jax
import jax.numpy as jnp
import optax
from jax import lax

from benchmarks.workloads.form import BF16, F32, Workload

ADAM = optax.adamw(1e-4)
cudnn = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")


def rms_norm(x, gain):
    h = x.astype(F32)
    return (h * lax.rsqrt(jnp.mean(h * h, -1, keepdims=True) + 1e-6) * gain).astype(x.dtype)


def layer_norm(x, gain):
    return (jax.nn.standardize(x.astype(F32)) * gain).astype(x.dtype)


def rotate(x, positions):
    half = x.shape[-1] // 2
    angle = positions[..., None, None] * 1e6 ** (-jnp.arange(half) / half)
    lo, hi, cos, sin = x[..., :half], x[..., half:], jnp.cos(angle), jnp.sin(angle)
    return jnp.concatenate([lo * cos - hi * sin, hi * cos + lo * sin], -1).astype(x.dtype)


def cast(tree, dtype):
    return jax.tree.map(lambda x: x.astype(dtype), tree)


def trained(loss):
    def step(params, state, *rest, **options):
        value, grads = jax.value_and_grad(loss)(params, *rest, **options)
        updates, state = ADAM.update(grads, state, params)
        return value, optax.apply_updates(params, updates), state

    return step


def next_token_loss(logits, tokens):
    labels = jnp.roll(tokens, -1, axis=1)
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(F32), labels).mean()


# A decoder with grouped heads, a norm on each head, and a gated MLP.


def grouped_attention(q, k, v, positions):
    """The keys' axis is in the middle of the scores, and the heads are last."""
    b, t, _, d = q.shape
    scores = jnp.einsum("btgrd,bsgd->btsgr", q.reshape(b, t, k.shape[2], -1, d), k) * d**-0.5
    seen = jnp.arange(k.shape[1]) <= positions[:, :, None]
    scores = jnp.where(seen[..., None, None], scores, jnp.finfo(q.dtype).min)
    weights = jax.nn.softmax(scores.astype(F32), axis=2).astype(q.dtype)
    return jnp.einsum("btsgr,bsgd->btgrd", weights, v).reshape(q.shape)


def cudnn_decoder_attention(q, k, v, positions):
    """An expert knows that a prompt starts at position 0."""
    if (t := q.shape[1]) > 1:
        return cudnn(q, k[:, :t], v[:, :t], is_causal=True)
    return cudnn(q, k, v, key_value_seq_lengths=positions[:, 0] + 1)


def decoder(params, tokens, start=0, caches=None, adapters=None, attend=grouped_attention):
    x, written = params["embedding"][tokens], []
    positions = jnp.broadcast_to(start + jnp.arange(tokens.shape[1]), tokens.shape)
    for i, layer in enumerate(params["layers"]):

        def project(x, name, i=i, layer=layer):
            y = x @ layer[name]
            return y + 2 * (x @ adapters[i][name][0]) @ adapters[i][name][1] if adapters else y

        h = rms_norm(x, layer["norms"][0])
        q, k, v = (project(h, n).reshape(*tokens.shape, -1, len(layer["q_norm"])) for n in "qkv")
        q, k = (
            rotate(rms_norm(q, layer["q_norm"]), positions),
            rotate(rms_norm(k, layer["k_norm"]), positions),
        )
        if caches:
            k, v = (
                lax.dynamic_update_slice_in_dim(c, new, start, 1)
                for c, new in zip(caches[i], (k, v), strict=True)
            )
            written.append((k, v))
        x += project(attend(q, k, v, positions).reshape(*tokens.shape, -1), "o")
        h = rms_norm(x, layer["norms"][1])
        x += project(jax.nn.silu(project(h, "gate")) * project(h, "up"), "down")
    return rms_norm(x, params["norm"]), written


def serve(params, caches, tokens, start, **options):
    x, caches = decoder(params, tokens, start, caches, **options)
    return x[:, -1] @ params["embedding"].T, caches


@trained
def decoder_train(params, tokens, **options):
    params = cast(params, BF16)
    return next_token_loss(decoder(params, tokens, **options)[0] @ params["embedding"].T, tokens)


@trained
def lora_train(adapters, params, tokens, **options):
    x, _ = decoder(params, tokens, adapters=cast(adapters, BF16), **options)
    return next_token_loss(x @ params["embedding"].T, tokens)


# Encoder layers with biases, stacked for a scan.


def full_attention(q, k, v, is_causal):
    scores = jnp.einsum("bqhd,bkhd->bhqk", q / q.shape[-1] ** 0.5, k)
    if is_causal:
        scores = jnp.where(jnp.tril(jnp.ones(scores.shape[2:], bool)), scores, -1e9)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)


def encoder_layer(x, layer, attend, is_causal):
    layer = cast(layer, x.dtype)
    qkv = (
        jnp.einsum("btd,dchk->cbthk", layer_norm(x, layer["norms"][0]), layer["qkv"])
        + layer["qkv_bias"]
    )
    x += jnp.einsum("bthk,hkd->btd", attend(*qkv, is_causal=is_causal), layer["o"])
    h = jax.nn.gelu(layer_norm(x, layer["norms"][1]) @ layer["up"] + layer["up_bias"])
    return x + h @ layer["down"], None


@trained
def vision_train(params, patches, labels, attend=full_attention):
    body = jax.checkpoint(functools.partial(encoder_layer, attend=attend, is_causal=False))
    x, _ = lax.scan(body, patches @ params["stem"].astype(BF16), params["layers"])
    logits = x.mean(1).astype(F32) @ params["head"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


@trained
def f32_train(params, tokens):
    """A small language model in JAX's default type and precision."""
    body = functools.partial(encoder_layer, attend=full_attention, is_causal=True)
    x, _ = lax.scan(body, params["head"].T[tokens], params["layers"])
    return next_token_loss(x @ params["head"], tokens)


def pair_stack(layers, z, mask):
    """A protein model's pair blocks: a triangle update, triangle attention and a transition."""
    for layer in layers:
        h = layer_norm(z, layer["norms"][0])
        left, right = jnp.split(
            (h @ layer["sides"]) * jax.nn.sigmoid(h @ layer["gates"]) * mask[..., None], 2, -1
        )
        joined = layer_norm(jnp.einsum("ikc,jkc->ijc", left, right), layer["norms"][1])
        z += (joined @ layer["joined"]) * jax.nn.sigmoid(h @ layer["gate"])
        h = layer_norm(z, layer["norms"][2])
        q, k, v, gate = jnp.einsum("ijc,cshd->sijhd", h, layer["qkvg"])
        scores = jnp.einsum("iqhd,ikhd->ihqk", q * q.shape[-1] ** -0.5, k) + jnp.einsum(
            "qkc,ch->hqk", h, layer["bias"]
        )
        weights = jax.nn.softmax(jnp.where(mask[:, None, None] > 0, scores, -1e9))
        z += (jnp.einsum("ihqk,ikhd->iqhd", weights, v) * jax.nn.sigmoid(gate)).reshape(
            z.shape
        ) @ layer["o"]
        z += jax.nn.relu(layer_norm(z, layer["norms"][3]) @ layer["up"]) @ layer["down"]
    return (z,)


def _projections(width, heads, groups, head, inner):
    qkvo = dict(
        q=(width, heads * head),
        k=(width, groups * head),
        v=(width, groups * head),
        o=(heads * head, width),
    )
    return qkvo | dict(gate=(width, inner), up=(width, inner), down=(inner, width))


def _decoder(d, dtype, layers, vocabulary, *sizes):
    width, head, ones = sizes[0], sizes[3], functools.partial(jnp.ones, dtype=dtype)

    def layer():
        weights = {
            name: d.weight(*shape, dtype=dtype) for name, shape in _projections(*sizes).items()
        }
        return weights | dict(norms=ones((2, width)), q_norm=ones(head), k_norm=ones(head))

    table = d.normal(vocabulary, width, dtype=dtype, scale=width**-0.5)
    return dict(embedding=table, layers=[layer() for _ in range(layers)], norm=ones(width))


def _serve(d, b, t, start, length, *model):
    caches = [tuple(d.normal(b, length, *model[4:6]) for _ in "kv") for _ in range(model[0])]
    return _decoder(d, BF16, *model), caches, d.ints(b, t, low=0, high=model[1]), jnp.int32(start)


def _decoder_train(d, b, t, *model):
    params = _decoder(d, F32, *model)
    return params, ADAM.init(params), d.ints(b, t, low=0, high=model[1])


def _lora_train(d, b, t, *model):
    def pair(k, n):
        return d.weight(k, 16, dtype=F32), d.normal(16, n, dtype=F32, scale=0.02)

    adapters = [
        {name: pair(*shape) for name, shape in _projections(*model[2:]).items()}
        for _ in range(model[0])
    ]
    return (
        adapters,
        ADAM.init(adapters),
        _decoder(d, BF16, *model),
        d.ints(b, t, low=0, high=model[1]),
    )


def _decoder_flops(b, t, start, layers, vocabulary, *sizes, passes=1, rows=1):
    weights = layers * sum(k * n for k, n in _projections(*sizes).values())
    attention = 4 * layers * t * (start + t / 2) * sizes[1] * sizes[3]
    return b * (
        2 * passes * (t * weights + rows * vocabulary * sizes[0])
        + (3 if passes > 1 else 1) * attention
    )


def _encoder(d, layers, classes, width, heads):
    def draw(*shape, scale=width**-0.5):
        return d.normal(layers, *shape, dtype=F32, scale=scale)

    head = width // heads
    stack = dict(
        norms=1 + draw(2, width), qkv=draw(width, 3, heads, head), qkv_bias=draw(3, 1, 1, heads, head),
        o=draw(heads, head, width), up=draw(width, 4 * width), up_bias=draw(4 * width), down=draw(4 * width, width) / 2,
    )  # fmt: skip
    return dict(layers=stack, head=d.weight(width, classes, dtype=F32))


def _vision_train(d, b, t, layers, classes, width, heads):
    params = _encoder(d, layers, classes, width, heads) | dict(stem=d.weight(768, width, dtype=F32))
    return params, ADAM.init(params), d.normal(b, t, 768), d.ints(b, low=0, high=classes)


def _f32_train(d, b, t, *model):
    params = _encoder(d, *model)
    return params, ADAM.init(params), d.ints(b, t, low=0, high=model[1])


def _pair_stack(d, layers, n, c, heads):
    def layer():
        shapes = dict(
            sides=(c, 2 * c),
            gates=(c, 2 * c),
            joined=(c, c),
            gate=(c, c),
            bias=(c, heads),
            o=(c, c),
            up=(c, 4 * c),
            down=(4 * c, c),
        )
        weights = {name: d.weight(*shape) for name, shape in shapes.items()}
        return weights | dict(
            norms=jnp.ones((4, c), BF16), qkvg=d.normal(c, 4, heads, c // heads, scale=c**-0.5)
        )

    return (
        [layer() for _ in range(layers)],
        d.normal(n, n, c),
        (d.ints(n, n, low=0, high=10) > 0).astype(BF16),
    )


# Layers, vocabulary (cut with the depth), width, heads, key heads, head size, inner width.
LARGE, MEDIUM, TINY = (
    (4, 16384, 4096, 32, 8, 128, 12288),
    (4, 20480, 2048, 16, 8, 128, 6144),
    (1, 96, 64, 4, 2, 32, 128),
)

# fmt: off
WORKLOADS = {
    "prefill": Workload("step", serve, _serve, lambda b, t, start, _, *m: _decoder_flops(b, t, start, *m),
        (1, 2048, 0, 4096, *LARGE), (1, 40, 0, 72, *TINY)),
    "decode": Workload("step", serve, _serve, lambda b, t, start, _, *m: _decoder_flops(b, t, start, *m),
        (8, 1, 3583, 4096, *LARGE), (3, 1, 50, 72, *TINY)),
    "decoder_train": Workload("step", decoder_train, _decoder_train, lambda b, t, *m: _decoder_flops(b, t, 0, *m, passes=3, rows=t),
        (2, 4096, *MEDIUM), (2, 40, *TINY)),
    "lora_train": Workload("step", lora_train, _lora_train, lambda b, t, *m: _decoder_flops(b, t, 0, *m, passes=2, rows=t),
        (2, 2048, *MEDIUM), (2, 40, *TINY)),
    "vision_train": Workload("step", vision_train, _vision_train, lambda b, t, layers, _, w, h: 4 * b * t * layers * (24 * w * w + 4 * t * w),
        (32, 576, 4, 1000, 1024, 16), (2, 25, 2, 10, 64, 2)),
    "f32_train": Workload("step", f32_train, _f32_train, lambda b, t, layers, v, w, h: 6 * b * t * (layers * (24 * w * w + 2 * t * w) + 2 * v * w),
        (16, 1024, 4, 16384, 768, 12), (2, 25, 2, 96, 64, 2)),  # Doubled: TF32 runs at half the rate.
    "pair_stack": Workload("step", pair_stack, _pair_stack, lambda layers, n, c, h: layers * n * n * c * (38 * c + 6 * n),
        (2, 512, 128, 4), (1, 19, 64, 2)),
}
# fmt: on

DONATED = dict.fromkeys(["prefill", "decode"], (1,)) | {
    name: (0, 1) for name in WORKLOADS if "train" in name
}
PEERS = {
    name: {
        "cudnn": functools.partial(
            WORKLOADS[name].fn, attend=cudnn if name == "vision_train" else cudnn_decoder_attention
        )
    }
    for name in ("prefill", "decode", "decoder_train", "lora_train", "vision_train")
}
