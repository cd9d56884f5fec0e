"""The vendor's rules for ND operands, written again in plain loops, and random problems to plan.

Nothing here calls jaxcube's rules, so a rule that is wrong there is not wrong here too.
"""

import random
from fractions import Fraction

KIB = 1024
BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "int8": 1, "e4m3": 1, "e5m2": 1}
BYTES["int4"] = Fraction(1, 2)
# Cubes, bytes of L1 and of L0C, the widest bias, and input types.
CHIPS = {
    "910B2": (24, 512 * KIB - 256, 128 * KIB, 256, "float16 bfloat16 float32 int8 int4"),
    "910B4": (20, 512 * KIB - 256, 128 * KIB, 256, "int8 int4"),
    "950": (32, 512 * KIB, 256 * KIB, 1024, "float16 bfloat16 float32 int8 e4m3 e5m2"),
    "310B1": (1, 1024 * KIB, 128 * KIB, 256, "float16 bfloat16 float32 int8"),
    "310P3": (8, 1024 * KIB, 256 * KIB, None, "float16 int8"),
    "910A": (32, 1024 * KIB, 256 * KIB, None, "float16 int8"),
}


def random_problems(count, seed):
    """Pairs of a shape and the options for `plan`."""
    rng = random.Random(seed)
    pairs = [(chip, dtype) for chip, row in CHIPS.items() for dtype in row[-1].split()]
    for _ in range(count):
        chip, dtype = rng.choice(pairs)
        options = {
            "platform": chip,
            "dtype": dtype,
            "cores": rng.choice([1, *[CHIPS[chip][0]] * 3]),
        }
        options |= {flag: rng.random() < 0.5 for flag in ("transpose_a", "transpose_b")}
        options |= {flag: rng.random() < 0.25 for flag in ("bias", "split_k")}
        options["transpose_a"] &= dtype != "int4" and (chip, dtype) != ("310P3", "int8")
        unit = 8 if chip == "310P3" else 2 if dtype == "int4" else 1
        sizes = [rng.choice([2 ** rng.randint(3, 13), 2 ** rng.uniform(0, 13)]) for _ in "mnk"]
        yield [unit * count_of(int(size), unit) for size in sizes], options


def count_of(total, piece):
    return len(range(0, total, piece))


def faults(t, shape, platform="910B2", dtype="float16", transpose_a=False, transpose_b=False, **_):
    """The names of the rules that `t` breaks under the MDL template."""
    (m, n, k), size = shape, BYTES[dtype]
    cubes, l1, l0c, widest_bias, _ = CHIPS[platform]
    c0 = int(32 / size)

    def in_l1(base, is_turned):
        if not is_turned:
            return base * t.base_k * size
        return c0 * count_of(base, c0) * 16 * count_of(t.base_k, 16) * size

    def misplaces_a_block(share, base, step):
        return any(start % c0 for start in range(0, min(share, step * base), base))

    used = t.depth_a1 * in_l1(t.base_m, transpose_a) + t.depth_b1 * in_l1(t.base_n, not transpose_b)
    shares = count_of(m, t.single_core_m) * count_of(n, t.single_core_n)
    broken = {
        "B1": t.base_m * t.base_k * size * t.db_l0a > 64 * KIB,
        "B2": t.base_n * t.base_k * size * t.db_l0b > 64 * KIB,
        "B3": t.base_m * t.base_n * 4 * t.db_l0c > l0c,
        "B4": t.is_bias and widest_bias and t.base_n > widest_bias,
        "B5": used + t.is_bias * 4 * t.base_n > l1,
        "A1": t.base_m % 16 or t.base_n % 16,
        "A2": t.base_k % c0 or (t.base_k % 16 and (transpose_a or not transpose_b)),
        "A6": misplaces_a_block(t.single_core_n, t.base_n, t.step_n)
        or (transpose_a and misplaces_a_block(t.single_core_m, t.base_m, t.step_m)),
        "D1": t.depth_a1 / (t.step_m * t.step_ka) not in (1, 2)
        or t.depth_b1 / (t.step_n * t.step_kb) not in (1, 2),
        "C1": t.used_core_num > cubes,
        "C2": t.used_core_num != shares * count_of(k, t.single_core_k),
    }
    found = {rule for rule, is_broken in broken.items() if is_broken}
    for length in {t.single_core_k, k % t.single_core_k or t.single_core_k}:
        blocks = count_of(length, t.base_k)
        if (t.step_ka < blocks and t.step_m > 1) or (t.step_kb < blocks and t.step_n > 1):
            found.add("D2")
        # Each operand reloads at the start of each of its tiles.
        rare, often = sorted(({*range(0, blocks, s)} for s in (t.step_ka, t.step_kb)), key=len)
        if len(often) % len(rare) or not rare <= often:
            found.add("D3")
    return found
