"""The planner against the vendor's recorded tilings, and the model's error.

Run `python -m benchmarks.tiling`. The first table needs ../shared/data/vendor_tilings.json.
"""

import json
import re
import statistics
from collections import defaultdict
from pathlib import Path

from benchmarks.timing import print_row
from jaxcube import tiling
from jaxcube.tiling import CubeTiling, PlatformInfo

VENDOR_TILINGS = Path(__file__).parents[2] / "shared/data/vendor_tilings.json"


def recorded_platform(sizes):
    if sizes is None:
        return None
    keys = ("socVersion", "l1Size", "l0ASize", "l0BSize", "l0CSize", "ubSize")
    return PlatformInfo(*(sizes[key] for key in keys))


def replay(case, platform):
    """A builder after a recorded list of C++ calls, and what each returned: 0 or -1."""
    builder, codes = getattr(tiling, case["class"])(recorded_platform(platform)), []
    for name, *arguments in case["calls"]:
        method = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()
        try:
            getattr(builder, method)(*arguments)
            codes.append(0)
        except ValueError:
            codes.append(-1)
    return builder, codes


def recorded_options(case):
    problem = case["problem"]
    return {
        "dtype": problem["dtype"],
        "out_dtype": problem["cDtype"],
        "bias_dtype": problem["biasDtype"],
        "transpose_a": problem["transA"],
        "transpose_b": problem["transB"],
        "b_format": problem["bFormat"],
        "cores": problem["dim"],
    }


def _keeps_its_budget(case):
    """The vendor's newer path ignores SetBufferSpace, and so solves an easier problem."""
    used = (case["tiling"]["shareL1Size"], case["tiling"]["shareL0CSize"])
    budgets = [call[1:3] for call in case["calls"] if call[0] == "SetBufferSpace"]
    return all(u <= b for budget in budgets for u, b in zip(used, budget, strict=True) if b != -1)


def gains_over_the_vendor(data):
    """For each problem, its description and the modelled time of the vendor's best over ours."""
    paths = defaultdict(list)
    for case in data["cases"]:
        problem = case["problem"] | {"mode": case["problem"]["mode"].removesuffix("_auto")}
        if problem["dim"] != 48 and _keeps_its_budget(case):
            paths[json.dumps(problem)].append(case)
    for cases in paths.values():
        ours = replay(cases[0], data["platform"])[0].get_tiling()
        theirs = [CubeTiling.from_dict(case["tiling"]) for case in cases]
        times = [tiling.estimate(t, **recorded_options(cases[0])).time_us for t in (ours, *theirs)]
        yield cases[0]["problem"], min(times[1:]) / times[0]


def _given(shape, cores, share, base, steps, depths):
    m, n, k = shape
    sizes = {"m": m, "n": n, "ka": k, "kb": k, "used_core_num": cores}
    names = ("single_core_m", "single_core_n", "single_core_k", "base_m", "base_n", "base_k")
    sizes |= zip(names, (*share, k, *base), strict=True)
    sizes |= zip(("step_ka", "step_kb", "depth_a1", "depth_b1"), (*steps, *depths), strict=True)
    return CubeTiling(**sizes)


def tuning_example():
    """The cases of asc-devkit's `matmul_high_performance` on a 910B1: 0 to 5 were fitted to."""
    options = {"platform": "910B1", "transpose_b": True, "out_dtype": "float16"}
    usual, once = (128, 256, 64), ((1, 1), (1, 1))
    rows = [
        (759364, 1, (8192, 8192), (64, 64, 64), *once),
        (249467, 1, (8192, 8192), usual, *once),
        (12541, 24, (4096, 683), usual, *once),
        (12284, 24, (2048, 1536), usual, *once),
        (5040, 24, (2048, 1536), usual, (2, 4), (4, 8)),
        (4157, 24, (2048, 1536), usual, (8, 4), (16, 8)),
        *((us, 24, (1024, 1536), usual, (8, 4), (16, 8)) for us in (4088, 4053, 4012)),
    ]
    for number, (measured, *fields) in enumerate(rows):
        modelled = tiling.estimate(_given((8192,) * 3, *fields), **options).time_us
        yield f"8192^3, case {number}", measured, modelled


def other_timings():
    """From asc-devkit's tuning guide, and zzc0721/torch-performance-test-data issue 109.

    What a source leaves out is assumed: a 910B2 (a 910B3 for 20 cores), a float32 result, and our
    own plan for the fields that it does not give.
    """

    def planned(shape, unit=None, fixed=None, **options):
        estimate = tiling.estimate(tiling.plan(*shape, **options, **fixed or {}), **options)
        return estimate.time_us * (estimate.unit_cycles[unit] / estimate.cycles if unit else 1)

    usual = {"base_m": 128, "base_n": 256, "base_k": 64}
    wide = _given((128, 30720, 1024), 24, (128, 1280), (128, 256, 64), (4, 4), (8, 8))
    yield "128 x 30720 x 1024, Norm", 83.68, tiling.estimate(wide, template="Norm").time_us
    yield "128 x 30720 x 1024, MDL", 53.4, tiling.estimate(wide).time_us
    yield "128 x 30720 x 64, 24 cores", 11.21, planned((128, 30720, 64), fixed=usual)
    yield (
        "128 x 30720 x 64, 20 cores",
        37.39,
        planned((128, 30720, 64), None, usual, platform="910B3"),
    )
    held = _given((128, 24576, 512), 24, (128, 1024), (128, 128, 64), (8, 8), (8, 16))
    yield "128 x 24576 x 512", 30.88, tiling.estimate(held).time_us
    share = usual | {"single_m": 128, "single_n": 512}
    yield "768 x 2048 x 6144", 98.72, planned((768, 2048, 6144), fixed=share)
    yield "30720 x 4096 x 1024", 867, planned((30720, 4096, 1024), transpose_b=True)
    for measured, m, n, template in (
        (2452, 64, 64, "Norm"),
        (808, 128, 256, "Norm"),
        (591, 128, 256, "MDL"),
    ):
        base = {"base_m": m, "base_n": n, "base_k": 64}
        modelled = planned(
            (4096, 5120, 4096), "gm_to_l1", base, platform="910B3", template=template
        )
        yield f"4096 x 5120 x 4096, {m} x {n}, {template}: GM to L1", measured, modelled
    yield (
        "8 of 1024 x 8192 x 1024, int8: cube",
        193,
        8 * planned((1024, 8192, 1024), "cube", dtype="int8"),
    )
    yield "16 x 16 x 1024, 1 core", 19.6, planned((16, 16, 1024), cores=1)
    yield "16 x 16 x 1024, split-K", 13.7, planned((16, 16, 1024), cores=2, split_k=True)
    tflops = {
        "float16": (98.08, 251.01, 314.52, 305.46, 274.76),
        "bfloat16": (99.86, 248.30, 315.36, 301.23, 300.94),
        "float32": (46.30, 76.92, 84.53, 80.43, 79.69),
    }
    for dtype, rates in tflops.items():
        for size, rate in zip((1024, 2048, 4096, 8192, 10240), rates, strict=True):
            modelled = planned((size,) * 3, dtype=dtype, out_dtype=dtype)
            yield f"PyTorch {size}^3, {dtype}", 2e-6 * size**3 / rate, modelled


def print_model_errors():
    print_row("Published timing", "Measured us", "Model us", "Error", header=True)
    for name, measured, modelled in (*tuning_example(), *other_timings()):
        print_row(name, float(measured), modelled, f"{round(100 * modelled / measured) - 100:+}%")


def main():
    if VENDOR_TILINGS.exists():
        gains = defaultdict(list)
        for problem, gain in gains_over_the_vendor(json.loads(VENDOR_TILINGS.read_text())):
            cores = "one core" if problem["dim"] == 1 else "several cores"
            for group in ("all", cores, problem["group"]):
                gains[group].append(gain)
        print_row("Problems", "Count", "Geometric mean", "Worst", "Best", header=True)
        for group, ratios in gains.items():
            figures = (statistics.geometric_mean(ratios), min(ratios), max(ratios))
            print_row(group, len(ratios), *(f"{figure:.3f}" for figure in figures))
    else:
        print(f"No comparison with the vendor: {VENDOR_TILINGS} is absent.")

    print()
    print_model_errors()


if __name__ == "__main__":
    main()
