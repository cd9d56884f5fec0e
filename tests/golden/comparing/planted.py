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
    """`right` becomes `wrong`. The faults that the report names must match `truth`."""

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
        "p1 transposed": Bug("p1[i * M + l]", "p1[l * M + i]"),
        "p2 transposed": Bug("p2[l * N + j]", "p2[j * N + l]"),
        "nibbles swapped": Bug("i % 2 ? 4 : 0", "i % 2 ? 0 : 4"),
        "tail of tokens skipped": Bug("k < K;", "k < K / 8 * 8;"),
        "ties away from zero": Bug(CODE, CODE.replace("rint", "round"), data="exact"),
        "codes truncated": Bug(CODE, CODE.replace("rint", "trunc")),
        "U not rounded": Bug("u[i * N + j] = half(sum)", "u[i * N + j] = sum", data="exact"),
        "clamp at -7": Bug("-8.0f", "-7.0f"),
        "clip ratio ignored": Bug(
            'const Tiling tiling = load<Tiling>(path("input_tiling"), 1)[0];',
            'Tiling tiling = load<Tiling>(path("input_tiling"), 1)[0]; tiling.clipRatio = 1;',
        ),
        "peak not reset": Bug("float peak = 0;", "static float peak = 0;"),
        "peak without abs": Bug(PEAK, "std::max(peak, y[i * N + j])"),
        "peak of half the token": Bug(PEAK, f"i < M / 2 ? {PEAK} : peak"),
        "scale stored one late": Bug("scales[k] =", "scales[(k + 1) % K] ="),
        "16-bit accumulator": Bug(
            "sum += p1[i * M + l] * u[l * N + j]",
            "sum = half(sum + p1[i * M + l] * u[l * N + j])",
            data="exact",
        ),
        "stale buffer of x": Bug("x[(k * M + i)", "x[((k - k % 2) * M + i)"),
    },
    "matmul": {
        "tail of K dropped": Bug("k0 < K;", "k0 + BLOCK_K <= K;"),
        "bias dropped": Bug("sum + bias[j]", "sum"),
        "bias added for each block of K": Bug(
            "sum + bias[j]", "sum + bias[j] * ((K + BLOCK_K - 1) / BLOCK_K)"
        ),
        "bias without the tile's offset": Bug("bias[j]", "bias[j - left]"),
        "accumulator not cleared": Bug("accumulator.end(), 0.0f", "accumulator.begin(), 0.0f"),
        "accumulator cleared for each block": Bug("int k = k0;", "int k = (sum = 0, k0);"),
        "B transposed": Bug("b[k * N + j]", "b[j * K + k]"),
        "A's stride aligned": Bug("a[i * K + k]", "a[(i * 304 + k) % (M * K)]"),
        "C's stride too short": Bug("c[i * N + j]", "c[i * 160 + j]"),
        "16-bit accumulator": Bug(TERM, "sum = half(sum + float(a[i * K + k]) * b[k * N + j]);"),
        "last core idle": Bug("core < t.cores", "core < t.cores - 1"),
        "last column of each tile skipped": Bug("j < right", "j < right - 1"),
        "B's offset of the core missing": Bug("b[k * N + j]", "b[k * N + j % t.coreN]"),
        "result truncated": Bug(
            STORE,
            "float y = sum + bias[j]; (uint32_t&)y &= ~0x1FFFu; c[i * N + j] = half(y);",
        ),
    },
    "philox": {
        "seven rounds": Bug("round < 10", "round < 7"),
        "key words swapped": Bug("number(4), number(5)", "number(5), number(4)"),
        "carry lost": Bug("blocks >>= 32", "blocks = 0"),
        "stride ignored": Bug("i * stride + j", "i * columns + j"),
        "counter counts words": Bug("(i * stride + j) / 4", "i * stride + j"),
        "high bits to float": Bug(UNIFORM, "(words[w] >> 8) * 0x1p-24f"),
        "key not bumped": Bug("k0 += 0x9E3779B9, k1 += 0xBB67AE85;", ""),
        "words reversed": Bug("words[w]", "words[3 - w]"),
        "one row too many": Bug("i < rows", "i <= rows"),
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
