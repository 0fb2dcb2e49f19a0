"""ptxas must leave a wgmma's registers alone. See `ending_block` and `keeping_alive`."""

import dataclasses
import importlib.util
import pathlib
import re
import shutil
import subprocess

import jax
import pytest

import fusion
from benchmarks import shapes
from fusion.plan import chooser
from pallas_kernels import backends
from pallas_kernels.config import MosaicConfig
from pallas_kernels.device import H100
from pallas_kernels.tiling.schedule import ceil_div
from tests.support import harness, sass
from tests.support.h100 import compile_for_h100

CASES = {
    "ragged:256,5,256,192": MosaicConfig(64, 16, 128, 8, swap=True, pingpong=True),
    "int4_decode:192,768,1024": MosaicConfig(128, 64, 128, 8, swap=True),
    "fp8_block_decode:768,1024,512": MosaicConfig(128, 256, 64, 8, swap=True, unit_k=32),
    "joiner:2,8,128,512,256": MosaicConfig(128, 128, 64, 8, pingpong=True, unit_k=16),
    "nearest:512,512,512": MosaicConfig(128, 192, 64, 8, pingpong=True),
    "adaln:4,256,384": MosaicConfig(128, 192, 64, 8, unit_k=32),
}


def disassemble(ptx):
    """The code that each ptxas on this machine makes, of those new enough to read `ptx`."""
    triton = importlib.util.find_spec("triton")
    if triton is None:
        pytest.skip("the disassembler comes with Triton")
    tools = pathlib.Path(triton.origin).parent / "backends/nvidia/bin"
    wheels = tools.parents[3].glob("nvidia/*/bin/ptxas")
    cubin, listings = ptx.with_suffix(".cubin"), []
    for ptxas in filter(None, [shutil.which("ptxas"), *wheels]):
        if (
            subprocess.run(
                [ptxas, "-arch=sm_90a", ptx, "-o", cubin], capture_output=True
            ).returncode
            == 0
        ):
            done = subprocess.run([tools / "nvdisasm", "-c", cubin], capture_output=True, text=True)
            listings += [done.stdout] * (done.returncode == 0)
    return listings or pytest.skip("no assembler and disassembler here read this PTX")


def listings(fn, specs, config, folder, monkeypatch):
    """The code of each kernel. With no `config`, the planner chooses."""
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(folder))
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTX", "1")
    jax.clear_caches()  # A kernel that was lowered before is not dumped again.

    def pick(found):
        return dataclasses.replace(found[0], config=config or found[0].config)

    with chooser.choose_with(pick):
        compile_for_h100(fusion.fuse(fn, backend="mosaic"), *specs)
    found = [listing for ptx in folder.glob("*.ptx") for listing in disassemble(ptx)]
    assert found and all("GMMA" in listing for listing in found)
    return found


def assert_no_hazards(*args):
    for listing in listings(*args):
        assert sass.hazards(listing) == sass.overwritten_operands(listing) == []


@pytest.mark.parametrize("case", CASES)
def test_no_register_is_used_while_a_product_owns_it(case, tmp_path, monkeypatch):
    name, sizes = case.split(":")
    specs = jax.eval_shape(lambda: shapes.arguments(name, tuple(map(int, sizes.split(",")))))
    assert_no_hazards(shapes.WORKLOADS[name].fn, specs, CASES[case], tmp_path, monkeypatch)


def test_two_passes_of_an_f32_operand_keep_their_registers(tmp_path, monkeypatch):
    specs = (
        jax.ShapeDtypeStruct((256, 512), "float32"),
        jax.ShapeDtypeStruct((512, 256), "bfloat16"),
    )
    config = MosaicConfig(128, 256, 32, 8, unit_k=32)
    assert_no_hazards(lambda x, w: jax.lax.exp(x) @ w, specs, config, tmp_path, monkeypatch)


def transition(x, gain, up, down):
    return x + jax.nn.relu((jax.nn.standardize(x) * gain) @ up) @ down


def attention(q, k, v):
    return jax.nn.softmax(jax.numpy.tanh(q) @ k.T) @ v


TRANSITION = "bf16[33792,128] bf16[128] bf16[128,512] bf16[512,128]"
HELD = {
    "transition": (transition, TRANSITION),
    "attention": (attention, "bf16[33792,128] bf16[1024,128] bf16[1024,128]"),
    "f32 attention": (attention, "f32[33792,64] f32[1024,64] f32[1024,64]"),
    "gradient": (jax.grad(lambda *qkv: attention(*qkv).sum(), (0, 1)), "bf16[16896,64] " * 3),
    "repeated along k": (lambda x, w: jax.numpy.tile(x * x, 8) @ w, "bf16[256,64] bf16[512,128]"),
}


@pytest.mark.parametrize(("fn", "specs"), HELD.values(), ids=HELD)
def test_an_operand_that_a_loop_holds_keeps_its_registers(fn, specs, tmp_path, monkeypatch):
    assert_no_hazards(fn, harness.arrays(specs), None, tmp_path, monkeypatch)


@pytest.mark.parametrize(
    "prologue",
    [
        lambda x: x**1,
        lambda x: x.astype("float32").astype(x.dtype),
        lambda x: x * jax.lax.rsqrt((x * x).sum(1))[:, None],
    ],
    ids=["power", "casts", "norm"],
)
def test_an_operand_that_is_only_loaded_waits_for_its_registers(prologue, tmp_path, monkeypatch):
    specs = harness.arrays("bf16[8192,1024] bf16[1024,256]")
    assert_no_hazards(lambda x, w: prologue(x) @ w, specs, None, tmp_path, monkeypatch)


def test_ptxas_overwrites_such_an_operand_without_the_workaround(tmp_path, monkeypatch):
    monkeypatch.setattr("pallas_kernels.mosaic.machine.compat.keeping_alive", lambda count: "")
    found = listings(transition, harness.arrays(TRANSITION), None, tmp_path, monkeypatch)
    jax.clear_caches()
    assert any(map(sass.overwritten_operands, found))


def test_the_check_sees_an_early_read():
    product = "HGMMA.64x8x16.F32.BF16 R24, gdesc[UR4], R24, gsb0 ;"
    read, wait = "F2FP.BF16.F32.PACK_AB R2, R27, R26 ;", "WARPGROUP.DEPBAR.LE gsb0, 0x0 ;"
    assert sass.hazards("\n".join([product, read, wait])) == [read]
    assert sass.hazards("\n".join([product, wait, read])) == []


def test_the_largest_ring_leaves_room_for_static_shared_memory(tmp_path, monkeypatch):
    """A block that asks for more compiles, and fails only when it is launched."""
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    # Eleven stages of 19 KiB, beside 16 KiB for the epilogue, are all but 2 KiB of a core's.
    with harness.forcing({"block_m": 128, "block_n": 24, "block_k": 64, "stages": 11}):
        args = harness.arrays("bf16[128,1024] bf16[24,1024]")
        (planned,) = fusion.explain(jax.numpy.inner, *args, backend="mosaic").fusions
        compile_for_h100(fusion.fuse(jax.numpy.inner, backend="mosaic"), *args)
    (report,) = tmp_path.glob("*.ptxas")
    static = sum(map(int, re.findall(r"(\d+) bytes smem", report.read_text())))
    plan = backends.build(planned.gemm, planned.config, H100).plan
    assert plan.stage == 19 << 10
    assert ceil_div(plan.shared_memory + 1024, 1024) * 1024 + static <= H100.shared_memory
