"""Bugs to plant in the C++ examples, and the means to run them."""

import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from jaxcube import golden

EXAMPLES = Path(__file__).parents[3] / "examples"
PHILOX = {
    "rows": 24,
    "columns": 40,
    "stride": 48,
    "key": (11, 22),
    "counter": (2**32 - 99, 5, 6, 7),
}
CASES = {
    "flat_quant": {"shape": (20, 16, 32), "clip_ratio": 0.9},
    "matmul": {"m": 100, "n": 168, "k": 300, "bias": True},
    "philox": PHILOX,
}


class Bug(NamedTuple):
    """`right` becomes `wrong`. Some fault in the report must match `truth`, and every cause."""

    right: str
    wrong: str
    truth: str = ""
    data: str = "random"


CODE = "std::rint(half(y[i] * (7 / tiling.clipRatio / peak)))"
PEAK = "std::max(peak, std::abs(y[i * N + j]))"
TERM = "sum += float(a[i * K + k]) * float(b[k * N + j]);"
STORE = "c[i * N + j] = half(sum + bias[j]);"
UNIFORM = "(words[w] & 0x7FFFFF) * 0x1p-23f"

BUGS = {
    "flat_quant": {
        "p1 transposed": Bug("p1[i * M + l]", "p1[l * M + i]", "p1 transposed"),
        "p2 transposed": Bug("p2[l * N + j]", "p2[j * N + l]", "p2 transposed"),
        "nibbles swapped": Bug("i % 2 ? 4 : 0", "i % 2 ? 0 : 4", "swapped nibbles"),
        "tail of tokens skipped": Bug("k < K;", "k < K / 8 * 8;", "unwritten tail: from .16"),
        "ties away from zero": Bug(
            CODE, CODE.replace("rint", "round"), "ties away from zero", data="exact"
        ),
        "codes truncated": Bug(CODE, CODE.replace("rint", "trunc"), "codes are truncated"),
        "U not rounded": Bug(
            "u[i * N + j] = half(sum)",
            "u[i * N + j] = sum",
            "U, the first product, is not rounded",
            data="exact",
        ),
        "clamp at -7": Bug("-8.0f", "-7.0f", "clamped at -7"),
        "clip ratio ignored": Bug(
            'const Tiling tiling = load<Tiling>(path("input_tiling"), 1)[0];',
            'Tiling tiling = load<Tiling>(path("input_tiling"), 1)[0]; tiling.clipRatio = 1;',
            "clip ratio is ignored",
        ),
        "peak not reset": Bug("float peak = 0;", "static float peak = 0;", "not reset"),
        "peak without abs": Bug(PEAK, "std::max(peak, y[i * N + j])", "not the largest magnitude"),
        "peak of half the token": Bug(
            PEAK, f"i < M / 2 ? {PEAK} : peak", "first 8 of a token's 16 rows"
        ),
        "scale stored one late": Bug("scales[k] =", "scales[(k + 1) % K] =", "the token before"),
        "16-bit accumulator": Bug(
            "sum += p1[i * M + l] * u[l * N + j]",
            "sum = half(sum + p1[i * M + l] * u[l * N + j])",
            "float16 holds the sums of the second",
            data="exact",
        ),
        "stale buffer of x": Bug(
            "x[(k * M + i)", "x[((k - k % 2) * M + i)", "stale data: the values belong 1 .*earlier"
        ),
    },
    "matmul": {
        "tail of K dropped": Bug("k0 < K;", "k0 + BLOCK_K <= K;", "last 44 of K left out"),
        "bias dropped": Bug("sum + bias[j]", "sum", "bias is dropped"),
        "bias added for each block of K": Bug(
            "sum + bias[j]",
            "sum + bias[j] * ((K + BLOCK_K - 1) / BLOCK_K)",
            "bias is added 5 times",
        ),
        "bias without the tile's offset": Bug(
            "bias[j]", "bias[j - left]", "again every 28 columns"
        ),
        "accumulator not cleared": Bug(
            "accumulator.end(), 0.0f", "accumulator.begin(), 0.0f", "accumulator not cleared"
        ),
        "accumulator cleared for each block": Bug(
            "int k = k0;", "int k = (sum = 0, k0);", "overwrote the accumulator"
        ),
        "B transposed": Bug("b[k * N + j]", "b[j * K + k]", "B read as if it were transposed"),
        "A's stride aligned": Bug("a[i * K + k]", "a[(i * 304 + k) % (M * K)]", "stride of 304"),
        "C's stride too short": Bug("c[i * N + j]", "c[i * 160 + j]", "start 160 elements apart"),
        "16-bit accumulator": Bug(
            TERM, "sum = half(sum + float(a[i * K + k]) * b[k * N + j]);", "float16 holds the sums"
        ),
        "last core idle": Bug("core < t.cores", "core < t.cores - 1", "1 of 24 cores: 23"),
        "last column of each tile skipped": Bug(
            "j < right", "j < right - 1", "columns 27 of every 28"
        ),
        "B's offset of the core missing": Bug(
            "b[k * N + j]", "b[k * N + j % t.coreN]", "first 28 columns of B"
        ),
        "result truncated": Bug(
            STORE,
            "float y = sum + bias[j]; (uint32_t&)y &= ~0x1FFFu; c[i * N + j] = half(y);",
            "results are truncated",
        ),
    },
    "philox": {
        "seven rounds": Bug("round < 10", "round < 7", "rounds: 7"),
        "key words swapped": Bug(
            "number(4), number(5)", "number(5), number(4)", "key's two words are swapped"
        ),
        "carry lost": Bug("blocks >>= 32", "blocks = 0", "lost carry"),
        "stride ignored": Bug("i * stride + j", "i * columns + j", "start 40 words apart"),
        "counter counts words": Bug("(i * stride + j) / 4", "i * stride + j", "for each word"),
        "high bits to float": Bug(UNIFORM, "(words[w] >> 8) * 0x1p-24f", "the high 24 bits"),
        "key not bumped": Bug("k0 += 0x9E3779B9, k1 += 0xBB67AE85;", "", "not bumped"),
        "words reversed": Bug("words[w]", "words[3 - w]", "group of 4 elements is reversed"),
        "one row too many": Bug("i < rows", "i <= rows", "guard overwritten"),
    },
}
# These were written after the hypotheses. For those with no `truth`, no cause may be named.
LATER = {
    "flat_quant": {
        "scale stored as its reciprocal": Bug(
            "peak * tiling.clipRatio / 7", "7 / tiling.clipRatio / peak", "reciprocal"
        ),
        "negative code spills into its neighbour": Bug(
            "(code & 15)", "code", "columns 1 of every 2"
        ),
        "codes assigned, not merged": Bug("/ 2] |=", "/ 2] =", "columns 0 of every 2"),
        "U's sum not cleared": Bug(
            "u[i * N + j] = half(sum)",
            "u[i * N + j] = half(u[i * N + j] + sum)",
            r"right up to \[1, 0",
        ),
        "U read with M as its stride": Bug("u[l * N + j]", "u[l * M + j]"),
        "last row of Y left out": Bug("i < M * N;", "i < (M - 1) * N;", "rows 15:16"),
        "scale rounded to float16": Bug(
            "= peak * tiling.clipRatio / 7",
            "= half(peak * tiling.clipRatio / 7)",
            "through float16",
            "exact",
        ),
        "first term skipped": Bug("l = 0; l < N", "l = 1; l < N", "first 1 of 32 terms"),
    },
    "matmul": {
        "cores numbered across first": Bug(
            "n0 = core / coresDown", "n0 = core % coresDown", "of 24 cores"
        ),
        "bias only in the first row of a tile": Bug(
            "sum + bias[j]", "sum + (i == top) * bias[j]", "bias.* not added"
        ),
        "blocks of K overlap by one": Bug(
            "k0 + BLOCK_K, K)", "k0 + BLOCK_K + 1, K)", "overlap by one"
        ),
        "A's row lacks the tile's offset": Bug(
            "a[i * K + k]", "a[(i - top) * K + k]", "first 25 rows of A"
        ),
        "tile stored transposed": Bug(
            "c[i * N + j]", "c[(top + (j - left) % 25) * N + left + i - top]"
        ),
        "stray ReLU": Bug(
            "half(sum + bias[j])", "half(std::max(sum + bias[j], 0.0f))", "nothing below 0"
        ),
        "B lacks the block's offset": Bug(
            "b[k * N + j]", "b[(k - k0) * N + j]", "B's first 64 of K"
        ),
        "third block of K subtracted": Bug(
            "sum += float", "sum += (k0 == 128 ? -1 : 1) * float", "128:192 of K subtracted"
        ),
    },
    "philox": {
        "counter advanced before use": Bug(
            "(i * stride + j) / 4", "(i * stride + j) / 4 + 1", r"\+1 on the counter"
        ),
        "a digit of a multiplier wrong": Bug("0xCD9E8D57", "0xCD9E8D75"),
        "second core restarts the stream": Bug(
            "i * stride + j", "i % 12 * stride + j", "first 12 rows"
        ),
        "last block of each row skipped": Bug("j < columns", "j + 4 < columns", "columns 36:40"),
        "22 bits kept": Bug("0x7FFFFF", "0x3FFFFF", "only 22 bits"),
        "range of -1 to 1": Bug("* 0x1p-23f", "* 0x1p-22f - 1", "2 times the golden -1"),
    },
}


def build(op, bugs, folder):
    """Compiles once, with a namespace for each bug, and returns a function that runs one."""
    source = (EXAMPLES / f"{op}_kernel.cpp").read_text()
    includes = "".join(re.findall("#include.*\n", source))
    body = re.sub(r"#include.*\n", "", source).replace("main()", "main(int, char**)")
    body = body.replace("codes);\n}", "codes);\nreturn 0;\n}")
    variants, calls = [], []
    for number, bug in enumerate([Bug("int main", "int main"), *bugs.values()]):
        assert body.count(bug.right) == 1, bug
        variants.append(f"namespace v{number} {{\n{body.replace(bug.right, bug.wrong)}}}\n")
        calls.append(f"v{number}::main")
    table = f"int (*variants[])(int, char**) = {{{', '.join(calls)}}};\n"
    main = (
        "int main(int n, char** words) { return variants[std::stoi(words[1])](n - 1, words + 1); }"
    )
    (folder / "kernel.cpp").write_text("".join([includes, *variants, table, main]))
    subprocess.run(["c++", "-std=c++17", "kernel.cpp", "-o", "kernel"], cwd=folder, check=True)

    def run(name, data="random", **options):
        case = folder / data
        if not case.exists():
            getattr(golden, op)(case, **CASES[op], **({} if op == "philox" else {"data": data}))
        *sizes, key, counter = PHILOX.values()
        arguments = [*sizes, *key, *counter] if op == "philox" else ["."]
        number = [None, *bugs].index(name)
        subprocess.run([folder / "kernel", *map(str, [number, *arguments])], cwd=case, check=True)
        return golden.compare(case, **options)

    return run
