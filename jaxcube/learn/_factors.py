"""The sizes of Kronecker factors, and orthonormal matrices to start them from."""

import itertools
import math

import numpy as np

from jaxcube.core.integers import integer

LARGEST_FACTOR = 256  # that the chips' operator takes
WIDEST = LARGEST_FACTOR**2
_LARGEST_HADAMARD = 2**15
_DOUBLE = np.array([[1, 1], [1, -1]], np.int8)


def factorize(n: int) -> tuple[int, int]:
    """Split a width into the sizes `(m, k)` of `p1` and `p2`, with `m * k == n`.

    The pair is the closest one of equal parity, which is the one that vllm-ascend expects.
    Twice an odd number has none, and gives its closest pair with the even size last, since
    `flat_quant` packs codes in twos along that axis. A prime gives `(1, n)`.

    >>> factorize(4096), factorize(2752), factorize(30), factorize(7)
    ((64, 64), (32, 86), (5, 6), (1, 7))
    """
    n = integer("n", n)
    pairs = [(m, n // m) for m in range(math.isqrt(n), 0, -1) if n % m == 0]
    if n % 4 == 2:
        m, k = pairs[0]
        return (k, m) if k % 2 else (m, k)
    return next((m, k) for m, k in pairs if m % 2 == k % 2)


def padded_sizes(width: int) -> tuple[int, int]:
    """The factor sizes of the first even size from `width` up whose factors are not too large."""
    width = integer("width", width, 1, WIDEST)
    pairs = map(factorize, itertools.count(width + width % 2, 2))
    return next(pair for pair in pairs if max(pair) <= LARGEST_FACTOR)


def hadamard(n: int, *, seed: int | None = None) -> np.ndarray:
    """An orthonormal float32 `[n, n]` matrix that spreads every channel over all the others.

    Every entry is `±1/sqrt(n)` wherever Sylvester's doubling and Paley's two constructions reach:
    1, 2, every multiple of 4 up to 48, and 56, 64, 80, 96, 108, 112, 128, 148, 160, 224, 256 among
    many more. Any other size gives a random orthogonal matrix, the same one for the same seed.
    A seed also gives the rows of a Hadamard matrix random signs.
    """
    n = integer("n", n, 1, _LARGEST_HADAMARD)
    rng = np.random.default_rng(0 if seed is None else integer("seed", seed, 0, 2**64))
    signs = _hadamard_signs(n)
    if signs is None:
        q, r = np.linalg.qr(rng.standard_normal((n, n)))
        return (q * np.sign(np.diag(r))).astype(np.float32)
    entry = np.float32(n**-0.5)
    return signs * (entry if seed is None else rng.choice([-entry, entry], (n, 1)))


def _hadamard_signs(n: int) -> np.ndarray | None:
    if n == 1:
        return np.ones((1, 1), np.int8)
    if n % 2 == 0 and (half := _hadamard_signs(n // 2)) is not None:
        return np.vstack([np.hstack([half, half]), np.hstack([half, -half])])
    if n % 4 == 0 and _is_prime(n - 1):
        return _conference(n - 1) + np.eye(n, dtype=np.int8)
    if n % 8 == 4 and _is_prime(n // 2 - 1):
        diagonal = np.kron(np.eye(n // 2, dtype=np.int8), np.array([[1, -1], [-1, -1]], np.int8))
        return np.kron(_conference(n // 2 - 1), _DOUBLE) + diagonal
    return None


def _conference(prime: int) -> np.ndarray:
    """Paley's matrix of size `prime + 1`: orthogonal rows, zero diagonal, ±1 elsewhere."""
    field = np.arange(prime, dtype=np.int32)
    is_square = np.full(prime, -1, np.int8)
    is_square[field**2 % prime] = 1
    matrix = np.ones((prime + 1, prime + 1), np.int8)
    matrix[1:, 0] = is_square[-1]
    matrix[1:, 1:] = is_square[field[:, None] - field]
    np.fill_diagonal(matrix, 0)
    return matrix


def _is_prime(n: int) -> bool:
    return n > 1 and all(n % d for d in range(2, math.isqrt(n) + 1))
