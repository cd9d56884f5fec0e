"""FlatQuant fused in the obvious way, in Triton: one token for each program."""

import torch
import triton
import triton.language as tl


@triton.jit
def _load(matrix, rows, columns, height: tl.constexpr, width: tl.constexpr):
    """A row-major matrix, padded with zeros to sizes that are powers of two."""
    i, j = tl.arange(0, height)[:, None], tl.arange(0, width)[None, :]
    return tl.load(matrix + i * columns + j, (i < rows) & (j < columns), other=0.0)


@triton.jit
def _one_token(
    x,
    p1,
    p2,
    codes,
    scales,
    m: tl.constexpr,
    n: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    tile = _load(x + token * (m * n), m, n, height, width)
    u = tl.dot(tile, _load(p2, n, n, width, width)).to(tile.dtype)
    y = tl.dot(_load(p1, m, m, height, height), u).to(tl.float16).to(tl.float32)
    largest = tl.max(tl.abs(y))
    z = (y * tl.div_rn(7.0, largest)).to(tl.float16).to(tl.float32)
    # The sum leaves the nearest even integer in the low bits.
    nibbles = (tl.minimum(tl.maximum(z, -8.0), 7.0) + 12582912.0).to(tl.int32, bitcast=True) & 15
    low, high = tl.split(tl.reshape(nibbles, (height, width // 2, 2)))
    i, j = tl.arange(0, height)[:, None], tl.arange(0, width // 2)[None, :]
    places = codes + token * (m * n // 2) + i * (n // 2) + j
    tl.store(places, (low | high << 4).to(tl.uint8), (i < m) & (j < n // 2))
    tl.store(scales + token, tl.div_rn(largest, 7.0))


def flat_quant(x, p1, p2, warps):
    tokens, m, n = x.shape
    codes = torch.empty((tokens, m, n // 2), dtype=torch.uint8, device=x.device)
    scales = torch.empty(tokens, dtype=torch.float32, device=x.device)
    padded = map(triton.next_power_of_2, (m, n))
    _one_token[(tokens,)](x, p1, p2, codes, scales, m, n, *padded, num_warps=warps)
    return codes, scales
