"""Every op, dtype and kind of data, against honest and faulty kernels: no verdict may be wrong.

Exact data must show every fault, but for a wrong tie rule where no result is a tie. On other data a
fault must fail if it changes the result at all, unless `TOO_FINE` lists it, as the manual does.
"""

from functools import partial

import numpy as np
import pytest

import jaxcube
from jaxcube import golden
from jaxcube.devices import Ascend
from jaxcube.golden.comparing import _judge
from tests import oracle
from tests.golden import kernels
from tests.golden.files import load

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

DATA = {
    "random": {},
    "exact": {"data": "exact"},
    "edge": {"data": "edge"},
    "positive": {"range": (0, 1)},
}
PRODUCT = {"m": 24, "n": 8, "k": 96}
MATMULS = [
    {"dtype": "float16"},
    {"dtype": "bfloat16"},
    {"dtype": "float32"},
    {"dtype": "float32", "hf32": True},
    {"dtype": "float16", "out_dtype": "float32"},
    {"dtype": "float16", "out_dtype": "int8", "scale": 2.7, "offset": 3},
    {"dtype": "int8"},
    {"dtype": "int8", "scale": 0.0123},
    {"dtype": "int4"},
]
FLAT_QUANTS = [
    {"dtype": dtype, "out_dtype": out, "shape": shape}
    for dtype in ("float16", "bfloat16")
    for out, shape in (("int4", (64, 16, 16)), ("int4", (256, 1, 8)), ("fp4", (64, 8, 16)))
]
CLAMPS = [
    "int8",
    "uint8",
    "int16",
    "uint16",
    "int32",
    "uint32",
    "int64",
    "uint64",
    "float16",
    "bfloat16",
    "float32",
]

# Faults that, on other than exact data, may move the result no further than an honest sum does.
TOO_FINE = {
    "matmul": {"ties away from zero"},
    "float32": {"one step lower"},
    "flat-quant": {"ties away from zero", "U not rounded", "operands narrowed"},
    "fp4": {"U truncated"},
}


@pytest.fixture(autouse=True)
def no_diagnosis(monkeypatch):
    """A diagnosis changes no verdict, and for thousands of failures it would take minutes."""
    monkeypatch.setattr(_judge, "diagnose", lambda *_: [])


def last_output(change):
    """A fault in how the last output is stored."""

    def kernel(honest, inputs, options):
        *others, last = honest(inputs, options)
        return [*others, change(last.copy())]

    return kernel


def planted(**fault):
    return lambda honest, inputs, options: honest(inputs, options, **fault)


def as_bits(values):
    return values.view(f"u{values.itemsize}")


def one_element_wrong(values):
    spot = np.nan_to_num(np.abs(values.astype(float)), posinf=0).argmax()
    values.flat[spot] = values.flat[spot] ^ 4 if values.dtype.kind in "iu" else -values.flat[spot]
    return values


def tail_unwritten(values):
    values.flat[np.flatnonzero(values)[-4:]] = 0
    return values


ANY_OP = {
    "one step lower": last_output(lambda v: (as_bits(v) - (as_bits(v) > 0)).view(v.dtype)),
    "one element wrong": last_output(one_element_wrong),
    "tail unwritten": last_output(tail_unwritten),
    "shifted by one": last_output(lambda values: np.roll(values, 1)),
    "all zero": last_output(np.zeros_like),
    "output not saved": last_output(lambda values: None),
}
ROUNDING = {
    "truncates": planted(rounding=kernels.truncated),
    "ties away from zero": planted(rounding=kernels.ties_away),
}


def matmul_faults(options, floats):
    faults = {"last of K left out": planted(k=-1)}
    if options.get("bias"):
        faults["bias dropped"] = planted(bias=np.zeros_like)
    if options.get("out_dtype") != "int32":
        faults["sums 0.2% too large"] = planted(total=lambda y: y * 1.002)
    if options.get("out_dtype") not in ("int32", "float32"):  # which the sums are already
        faults |= ROUNDING
    if floats:
        faults["bias narrowed"] = planted(bias=kernels.narrowed(7))
        bits = {"float16": 7, "bfloat16": 6, "float32": 10 if options["hf32"] else 11}
        faults["operands narrowed"] = planted(operand=kernels.narrowed(bits[options["dtype"]]))
        faults["sums in 16 bits"] = planted(
            sums=lambda a, b: sum(
                kernels.float64(a[:, k : k + 16], b[k : k + 16]).astype(kernels.BF16)
                for k in range(0, len(b), 16)
            ).astype(float)
        )
    return faults


def flat_quant_faults(options):
    faults = ROUNDING | {
        "scale 5% off": planted(gain=1.05),
        "U truncated": planted(u=kernels.truncated),
        "U not rounded": planted(u=lambda values, dtype: values),
        "operands narrowed": planted(operand=kernels.narrowed(6)),
        "p2 transposed": lambda honest, given, options: honest([*given[:2], given[2].T], options),
    }
    if options["out_dtype"] == "int4":
        faults["scale 0.2% off"] = planted(gain=1.002)
    return faults


def reports(folder, manifest, results):
    """Those of the folder, and where there is one output, of two files too."""
    for output, values in zip(manifest.outputs, results, strict=True):
        path, packed = folder / output.path, manifest.file(output.golden).layout.packed
        path.unlink(missing_ok=True)
        if values is not None:
            (oracle.pack(values) if packed else values).tofile(path)
    yield golden.compare(folder, ignore_age=True)
    if len(manifest.outputs) == 1:
        yield golden.compare(path, folder / output.golden)


def wrong_verdicts(folder, manifest, data, kernel, honest, faults):
    paths = [file.path for file in manifest.files if file.role == "input"]
    inputs = [load(folder, manifest, path) for path in paths if "tiling" not in path]
    options, right = manifest.options, kernel(inputs, manifest.options)
    too_fine = {*TOO_FINE.get(manifest.op, ()), *TOO_FINE.get(options.get("out_dtype"), ())}
    for name, run in honest.items():
        found = reports(folder, manifest, run(inputs, options))
        yield from (f"{data} data, {name}:\n{report}" for report in found if not report)
    for name, run in (ANY_OP | faults).items():
        results = run(kernel, inputs, options)
        pairs = zip(results, right, strict=True)
        unchanged = all(ours is not None and ours.tobytes() == r.tobytes() for ours, r in pairs)
        if (unchanged and "ties" in name) or (data != "exact" and (unchanged or name in too_fine)):
            continue
        found = reports(folder, manifest, results)
        yield from (f"{data} data, {name}:\n{report}" for report in found if report)


def check(folder, write, kinds, kernel, honest, faults):
    wrong = []
    for data in kinds:
        manifest = write(folder / data, **DATA[data])
        own = faults(manifest.options)
        wrong += wrong_verdicts(folder / data, manifest, data, kernel, honest, own)
    assert not wrong, "\n\n".join(wrong)


def in_every_order(kernel):
    return {order.__name__: partial(kernel, sums=order) for order in kernels.ORDERS}


def chip_matmul(inputs, options):
    a, b, bias = inputs
    if options["dtype"] == "int4":
        a, b = a.astype("int4"), b.astype("int4")
    own = {key: options[key] for key in ("scale", "offset", "out_dtype", "hf32")}
    return [np.asarray(jaxcube.matmul(a, b, bias=bias, **own, device=Ascend(options["soc"])))]


def chip_flat_quant(inputs, options):
    op = jaxcube.flat_quant_mx if options["out_dtype"] == "fp4" else jaxcube.flat_quant
    codes, scales = map(np.asarray, op(*inputs, device=Ascend(options["soc"])))
    return [scales, oracle.unpack(codes)]


@pytest.mark.parametrize("options", MATMULS, ids=lambda each: "-".join(map(str, each.values())))
def test_matmul(tmp_path, options):
    floats = "float" in options["dtype"]
    honest = in_every_order(kernels.matmul) if floats else {"NumPy": kernels.matmul}
    write = partial(golden.matmul, **PRODUCT, bias=True, **options)
    kinds = list(DATA)[: 3 + floats]
    faults = partial(matmul_faults, floats=floats)
    check(tmp_path, write, kinds, kernels.matmul, honest | {"chip": chip_matmul}, faults)


def test_w4a8(tmp_path):
    def chip(inputs, options):
        a, b = inputs
        return [np.asarray(jaxcube.w4a8_matmul(a, oracle.pack(b), 1.5, device=Ascend("910B2")))]

    write, faults = partial(golden.w4a8, **PRODUCT), partial(matmul_faults, floats=False)
    honest = {"NumPy": kernels.matmul, "chip": chip}
    check(tmp_path, write, list(DATA)[:3], kernels.matmul, honest, faults)


@pytest.mark.parametrize("options", FLAT_QUANTS, ids=lambda each: "-".join(map(str, each.values())))
def test_flat_quant(tmp_path, options):
    kernel = kernels.flat_quant
    honest = in_every_order(kernel) | {"chip": chip_flat_quant}
    check(tmp_path, partial(golden.flat_quant, **options), DATA, kernel, honest, flat_quant_faults)


@pytest.mark.parametrize("dtype", CLAMPS)
def test_clamp(tmp_path, dtype):
    write, faults = partial(golden.clamp, mode=1, dtype=dtype), {"no maximum": planted(upper=False)}
    check(
        tmp_path, write, list(DATA)[:3], kernels.clamp, {"NumPy": kernels.clamp}, lambda _: faults
    )


@pytest.mark.parametrize("dtype", ["float32", "uint32", "int32"])
def test_philox(tmp_path, dtype):
    faults = {"seven rounds": planted(rounds=7), "counter one ahead": planted(skip=1)}
    if dtype == "float32":
        faults["last bit dropped"] = planted(mask=0x7FFFFE)
    write = partial(golden.philox, count=64, key=7, dtype=dtype)
    check(tmp_path, write, ["random"], kernels.philox, {"NumPy": kernels.philox}, lambda _: faults)
