"""The example models, fused, against themselves under plain `jax.jit`."""

import contextlib
import io
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import fusion
from benchmarks.models import MODELS
from examples import equinox_mixer, expert_parallel, flax_transformer, llama, moe, tensor_parallel
from fusion.hook import programs
from tests.support import fusing
from tests.support.harness import ON_GPU

INTERPRET = not ON_GPU


def flags(fuse):
    """The command line that asks an example for the same."""
    switches = [f"--{name}" for name in ("strict", "interpret") if fuse.keywords[name]]
    return [f"--backend={fuse.keywords['backend']}", *switches]


@pytest.fixture(autouse=True, scope="module")
def quick_compiles():
    """These programs run for milliseconds, so optimising them is most of the tests' time."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", INTERPRET)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


def distance(x, reference):
    x, reference = np.asarray(x, np.float64), np.asarray(reference, np.float64)
    return np.linalg.norm(x - reference) / np.linalg.norm(reference)


# Training. Each tolerance is about two roundings of the products' operands: bf16 or TF32.


@pytest.mark.parametrize(
    ("example", "tolerance"),
    [
        (flax_transformer, 2**-7),
        (equinox_mixer, 2**-9),
        (moe, 2**-9),
        (tensor_parallel, 2**-9),
        (expert_parallel, 2**-9),
    ],
    ids=["flax", "equinox", "moe", "tensor_parallel", "expert_parallel"],
)
@pytest.mark.slow
def test_fused_loss_follows_the_unfused_run(fuse, example, tolerance, capsys):
    example.main([*flags(fuse), "--steps=4"])
    _, fused, unfused = np.loadtxt(io.StringIO(capsys.readouterr().out), skiprows=1).T
    # Far more than the tolerance, so a step whose updates were lost cannot pass.
    assert unfused[-1] < 0.95 * unfused[0]
    np.testing.assert_allclose(fused, unfused, rtol=tolerance)


@pytest.mark.parametrize("is_spread", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_keras_fits_under_enable(is_spread, capsys, monkeypatch):
    keras_fit = pytest.importorskip("examples.keras_fit")
    distribution, rows, chained = keras_fit.keras.distribution, [], []

    def listen(name, plans):
        assert not any(plan.declined for plan in plans)
        if "train_step" in name:
            rows.extend(f.product.inputs[0].shape[0] for plan in plans for f in plan.fused)
            chained.extend(x.link.chain.products for plan in plans for x in plan.chains)

    monkeypatch.setattr(programs, "LISTENERS", [listen])
    with distribution.DataParallel().scope() if is_spread else contextlib.nullcontext():
        keras_fit.main(["--backend=triton", "--epochs=3"] + ["--interpret"] * INTERPRET)
    _, fused, unfused = np.loadtxt(io.StringIO(capsys.readouterr().out), skiprows=1).T
    assert len(rows) + sum(chained) >= 5
    assert rows[0] == 32 // (jax.device_count() if is_spread else 1)
    assert unfused[-1] < 0.95 * unfused[0]
    np.testing.assert_allclose(fused, unfused, rtol=2**-9)


def test_each_token_gets_its_expert_from_whichever_device_holds_it(fuse):
    with jax.set_mesh(expert_parallel.mesh()):
        args = expert_parallel.create()
        result = fuse(expert_parallel.mixture)(*args)
    (up, down), x, chosen = jax.device_get(args)
    hidden = np.einsum("tk,tkn->tn", x, up[chosen])
    expected = np.einsum("tk,tkn->tn", hidden / (1 + np.exp(-hidden)), down[chosen])
    assert distance(result, expected) < 2**-9


# Llama.

WORDS = [f"w{i}" for i in range(40)]
TINY = {
    "model_type": "llama",
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 1,
    "rms_norm_eps": 1e-5,
    "eos_token_id": len(WORDS),
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A folder in Hugging Face's layout, with random weights."""
    folder = tmp_path_factory.mktemp("llama")
    shapes = {
        "model.embed_tokens": (len(WORDS), 64),
        "model.layers.0.input_layernorm": (64,),
        "model.layers.0.self_attn.q_proj": (64, 64),
        "model.layers.0.self_attn.k_proj": (32, 64),
        "model.layers.0.self_attn.v_proj": (32, 64),
        "model.layers.0.self_attn.o_proj": (64, 64),
        "model.layers.0.post_attention_layernorm": (64,),
        "model.layers.0.mlp.gate_proj": (96, 64),
        "model.layers.0.mlp.up_proj": (96, 64),
        "model.layers.0.mlp.down_proj": (64, 96),
        "model.norm": (64,),
        "lm_head": (len(WORDS), 64),
    }
    rng = np.random.default_rng(0)
    tensors = {
        f"{name}.weight": rng.normal(len(shape) == 1, 0.125, shape).astype(jnp.bfloat16)
        for name, shape in shapes.items()
    }
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(TINY))
    vocabulary = {word: i for i, word in enumerate(WORDS)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": WORDS[0]},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def logits_of(forward, model, prompt):
    caches = llama.empty_caches(model, 1, len(prompt) + 3)
    return jax.jit(forward)(model, jnp.array([prompt]), caches, 0)[0]


def assert_logits_match(fuse, model, prompt):
    """Fused logits are within twice the unfused model's distance from an f32 evaluation."""
    wide = jax.tree.map(lambda x: x.astype(jnp.float32) if x.dtype == jnp.bfloat16 else x, model)
    with jax.default_matmul_precision("highest"):
        reference = logits_of(llama.forward, wide, prompt)
    unfused = logits_of(llama.forward, model, prompt)
    fused = logits_of(fuse(llama.forward), model, prompt)
    assert distance(fused, reference) <= 2 * distance(unfused, reference)


@pytest.mark.parametrize(("dtype", "group"), [(jnp.int4, 32), (jnp.int8, None)])
def test_llama_logits_match_the_unfused_model(fuse, checkpoint, dtype, group):
    assert_logits_match(fuse, llama.load(checkpoint, dtype, group), [3, 1, 4, 1, 5])


def test_llama_generates_from_a_folder_as_if_it_had_no_cache(fuse, checkpoint, capsys):
    llama.main([*flags(fuse), f"--model={checkpoint}", "--raw", "--tokens=3", "w3 w1 w4"])
    generated = [WORDS.index(word) for word in capsys.readouterr().out.split()]
    assert len(generated) == 3
    model = llama.load(checkpoint, jnp.int4, 32)
    assert logits_of(llama.forward, model, [3, 1, 4, *generated[:2]]).argmax() == generated[2]


@pytest.mark.parametrize(("dtype", "group"), [(jnp.int4, 32), (jnp.int8, None)])
def test_quantising_moves_a_weight_by_at_most_half_a_step(dtype, group):
    weight = np.random.default_rng(0).normal(size=(64, 32)).astype(np.float32)
    weight[:, 0] = 0
    values, scales = llama.quantise(weight, dtype, group)
    assert (values.dtype, values.shape, scales.dtype) == (dtype, weight.shape, jnp.bfloat16)
    step = np.repeat(np.asarray(scales, np.float32), group or 64, axis=0)
    assert np.all(np.abs(np.asarray(values, np.float32) * step - weight) <= 0.5001 * step)


def test_llama_refuses_what_it_cannot_run(checkpoint, tmp_path):
    with pytest.raises(ValueError, match=r"group of 48 rows .* \(64, 64\)"):
        llama.load(checkpoint, jnp.int4, 48)
    (tmp_path / "config.json").write_text(json.dumps(TINY))
    with pytest.raises(FileNotFoundError, match="safetensors"):
        llama.load(tmp_path, jnp.int4, 32)
    scaled = TINY | {"rope_scaling": {"rope_type": "yarn"}}
    (tmp_path / "config.json").write_text(json.dumps(scaled))
    with pytest.raises(ValueError, match="rope_type='yarn'"):
        llama.load(tmp_path, jnp.int4, 32)


@pytest.mark.slow
def test_real_llama_matches_the_unfused_model_and_answers():
    folder = llama.locate(llama.DEFAULT_MODEL)
    model, tokenizer = llama.load(folder, jnp.int4, 32), llama.load_tokenizer(folder)
    prompt = list(tokenizer.encode(llama.CHAT.format("What is the capital of France?")).ids)
    assert_logits_match(fusing.fuse, model, prompt)
    assert "Paris" in tokenizer.decode(list(llama.generate(fusing.fuse, model, prompt, 7)))


# The benchmark's models.


@pytest.mark.parametrize(
    ("name", "products"),
    # For each layer: Llama has seven weights and two products in attention. A training step runs
    # each product three times; a layer has seven (experts) or eight (dense), and the head is one.
    [("llama_decode", 2 * 9), ("moe_train", 3 * (7 + 1)), ("dense_train", 3 * (8 + 1))],
)
def test_every_product_of_a_benchmark_model_gets_a_kernel(name, products):
    model = MODELS[name]
    args = jax.eval_shape(lambda: model.args("small"))
    report = fusion.explain(model.fn, *args, backend="triton")
    assert not report.declined
    assert {f.backend for f in report.fusions} == {"triton"}
    # Products that share an operand may share a kernel.
    assert products // 2 <= len(report.fusions) <= products


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_benchmark_model_matches_jit(name):
    model = MODELS[name]
    args = model.args("small")
    expected, expected_state = jax.jit(model.fn)(*args)
    result, state = jax.jit(fusing.fuse(model.fn))(*args)
    assert distance(result, expected) < 2**-6  # A few bf16 roundings.
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, expected_state)
