"""The reference workloads in PyTorch, written the way its model code is written."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F


def plain(x: Tensor, w: Tensor) -> Tensor:
    return x @ w


def bias_gelu(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(x @ w + bias, approximate="tanh")


def row_broadcast(x: Tensor, row: Tensor, w: Tensor) -> Tensor:
    return (x * row[:, None, :]) @ w


def adaln(x: Tensor, scale: Tensor, shift: Tensor, gate: Tensor, w: Tensor) -> Tensor:
    return x + gate[:, None] * ((x * (1 + scale[:, None]) + shift[:, None]) @ w)


def joiner(enc: Tensor, dec: Tensor, w: Tensor) -> Tensor:
    return F.relu(enc[:, :, None] + dec[:, None]) @ w


def gqa_scores(q: Tensor, k: Tensor) -> Tensor:
    k = k.repeat_interleave(q.shape[1] // k.shape[1], dim=1)
    return q @ k.mT * q.shape[-1] ** -0.5


def int8_channel(x: Tensor, w: Tensor, scale: Tensor) -> Tensor:
    return x @ (w.to(x.dtype) * scale)


def int4_nibbles(x: Tensor, packed: Tensor, scale: Tensor) -> Tensor:
    groups, n = scale.shape
    w = torch.stack([packed & 15, packed >> 4], dim=1).to(x.dtype) - 8
    return x @ (w.reshape(groups, -1, n) * scale[:, None]).reshape(-1, n)


def int4_packed(x: Tensor, packed: Tensor, scales_and_zeros: Tensor) -> Tensor:
    group = x.shape[1] // scales_and_zeros.shape[0]
    return torch._weight_int4pack_mm(x, packed, group, scales_and_zeros)


def fp8_block(x: Tensor, w: Tensor, scale: Tensor) -> Tensor:
    (k, n), (gk, gn) = w.shape, scale.shape
    w = w.reshape(gk, k // gk, gn, n // gn).to(x.dtype) * scale[:, None, :, None]
    return x @ w.reshape(k, n)


def swiglu(x: Tensor, w: Tensor) -> Tensor:
    gate, up = (x @ w).chunk(2, dim=-1)
    return F.silu(gate) * up


def qkv_rope(x: Tensor, w: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    head = 2 * cos.shape[-1]
    q, k, v = (p.unflatten(-1, (-1, head)).transpose(1, 2) for p in (x @ w).chunk(3, dim=-1))

    def rotate(p: Tensor) -> Tensor:
        lo, hi = p.chunk(2, dim=-1)
        return torch.cat([lo * cos - hi * sin, hi * cos + lo * sin], dim=-1)

    # JAX's results are contiguous, so these must be too.
    return rotate(q).contiguous(), rotate(k).contiguous(), v.contiguous()


def edge_mlp(nodes: Tensor, edges: Tensor, src: Tensor, dst: Tensor, w: Tensor) -> Tensor:
    return F.silu(torch.cat([nodes[src], nodes[dst], edges], dim=-1) @ w)


def mlp_loss(x: Tensor, w_in: Tensor, w_out: Tensor) -> Tensor:
    return (swiglu(x, w_in) @ w_out).float().square().sum()


def ragged(x: Tensor, w: Tensor, extents: Tensor) -> Tensor:
    return torch._grouped_mm(x, w, offs=extents.cumsum(0, dtype=torch.int32))


def moe(x: Tensor, experts: Tensor, probs: Tensor, w_in: Tensor, w_out: Tensor) -> Tensor:
    tokens, top_k = experts.shape
    ranked, order = experts.flatten().sort()
    # `bincount` would break the graph, as the size of its result depends on the data.
    numbers = torch.arange(w_in.shape[0], dtype=ranked.dtype, device=x.device)
    ends = torch.searchsorted(ranked, numbers, right=True).to(torch.int32)
    gate, up = torch._grouped_mm(x[order // top_k], w_in, offs=ends).chunk(2, dim=-1)
    y = torch._grouped_mm(F.silu(gate) * up, w_out, offs=ends)
    return (y[order.argsort()].reshape(tokens, top_k, -1) * probs[:, :, None]).sum(1)


def moe_loss(x: Tensor, experts: Tensor, probs: Tensor, w_in: Tensor, w_out: Tensor) -> Tensor:
    return moe(x, experts, probs, w_in, w_out).float().square().sum()


def lm_head(x: Tensor, w: Tensor) -> Tensor:
    return (x @ w).float().logsumexp(-1)


def nearest(x: Tensor, centres: Tensor) -> Tensor:
    return (centres.float().square().sum(-1) - 2 * (x @ centres.T).float()).amin(-1)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "plain": plain,
    "plain_odd": plain,
    "bias_gelu": bias_gelu,
    "row_broadcast": row_broadcast,
    "adaln": adaln,
    "joiner": joiner,
    "gqa_scores": gqa_scores,
    "int8_decode": int8_channel,
    "int4_decode": int4_nibbles,
    "int4_batch": int4_nibbles,
    "fp8_block_decode": fp8_block,
    "swiglu": swiglu,
    "qkv_rope": qkv_rope,
    "edge_mlp": edge_mlp,
    "mlp_grad": mlp_loss,
    "ragged": ragged,
    "moe": moe,
    "moe_grad": moe_loss,
    "lm_head": lm_head,
    "nearest": nearest,
}
# The workloads that are gradients of their function here, and of which arguments.
_GRADIENTS = {"mlp_grad": (0, 1, 2), "moe_grad": (0, 3, 4)}


def _tensor(array: np.ndarray, device: str) -> Tensor:
    """PyTorch has no int4, so that becomes int8. It reads neither bf16 nor fp8 from NumPy."""
    array = array.astype(np.int8) if array.dtype.name == "int4" else array
    raw = torch.from_numpy(np.array(array, order="C").view(np.uint8))
    return raw.view(getattr(torch, array.dtype.name)).to(device)


def _repacked_for_few_rows(x: Tensor, codes: Tensor, scale: Tensor) -> list[Tensor]:
    rows = codes.T.contiguous()
    packed = torch._convert_weight_to_int4pack(rows[:, ::2] << 4 | rows[:, 1::2], 8)
    return [x, packed, torch.stack([scale, torch.zeros_like(scale)], dim=-1)]


def bind(name: str, arrays: Sequence[np.ndarray], device: str, mode: str) -> Callable[[], Any]:
    """The workload under `torch.compile`, on the JAX workload's arguments."""
    fn, args = FUNCTIONS[name], [_tensor(array, device) for array in arrays]
    if fn is int4_nibbles:
        x, w, scale = args
        codes = (w + 8).to(torch.uint8)
        if name == "int4_decode" and device == "cuda":
            fn, args = int4_packed, _repacked_for_few_rows(x, codes, scale)
        else:
            args = [x, codes[::2] | codes[1::2] << 4, scale]
    call = functools.partial(torch.compile(fn, mode=mode, dynamic=False), *args)
    if name not in _GRADIENTS:
        return call
    inputs = [args[i].requires_grad_() for i in _GRADIENTS[name]]
    return lambda: torch.autograd.grad(call(), inputs)
