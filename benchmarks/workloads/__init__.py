"""The reference workloads: plain JAX, written the way model code is written.

Each module has a table `WORKLOADS`. That of the first twenty is also this package's own, and
`catalogue.ALL` has them all.

    w = WORKLOADS["adaln"]
    jax.jit(w.fn)(*w.args("small"))
"""

from benchmarks.workloads.form import BF16, F16, F32, Draw, Workload, mkn
from benchmarks.workloads.products import (
    WORKLOADS,
    adaln,
    bias_gelu,
    edge_mlp,
    fp8_block,
    gqa_scores,
    int4_group,
    int8_channel,
    joiner,
    lm_head,
    mlp_grad,
    moe,
    moe_grad,
    nearest,
    qkv_rope,
    ragged,
    row_broadcast,
    swiglu,
)

__all__ = [
    "BF16",
    "F16",
    "F32",
    "WORKLOADS",
    "Draw",
    "Workload",
    "adaln",
    "bias_gelu",
    "edge_mlp",
    "fp8_block",
    "gqa_scores",
    "int4_group",
    "int8_channel",
    "joiner",
    "lm_head",
    "mkn",
    "mlp_grad",
    "moe",
    "moe_grad",
    "nearest",
    "qkv_rope",
    "ragged",
    "row_broadcast",
    "swiglu",
]
