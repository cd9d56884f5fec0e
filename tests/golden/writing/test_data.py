"""Generated data shows the faults that it should, and depends on nothing that is unknown."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from jaxcube import golden
from tests import oracle
from tests.golden.files import contents, load

FLOATS = ["float16", "bfloat16", "float32"]


def operands(folder, manifest):
    """A, B and the bias of a matmul, as float64."""
    options = manifest.options
    a, b = (load(folder, manifest, name).astype(float) for name in ("x1", "x2"))
    bias = load(folder, manifest, "bias").astype(float) if options["bias"] else np.zeros(1)
    return a.T if options["transpose_a"] else a, b.T if options["transpose_b"] else b, bias


def result(manifest, a, b, bias):
    out = manifest.file("output/golden.bin").layout.dtype
    with np.errstate(all="ignore"):
        return oracle.write_out(a @ b + bias, out, manifest.options["scale"])


def passes(folder, values):
    values.tofile(folder / "output/output.bin")
    return bool(golden.compare(folder))


def mantissa(dtype):
    return ml_dtypes.finfo(np.dtype(dtype)).nmant


def narrowings(values, dtype):
    """`values` with fewer mantissa bits than `dtype` has, rounded and truncated."""
    widths = {mantissa(dtype) - 1, 11, 10, 7} & set(range(mantissa(dtype)))
    for width, rounding in itertools.product(widths, (np.rint, np.trunc)):
        yield oracle.keep_bits(values, width, rounding).astype(float)


def flushed(values, dtype):
    tiny = float(ml_dtypes.finfo(np.dtype(dtype)).smallest_normal)
    with np.errstate(invalid="ignore"):
        values = np.asarray(values, float)
        return np.where(np.abs(values) < tiny, values * 0, values)


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "bf16", "range": (0, 1)},
        {"dtype": "bf16", "range": (500, 1000)},
        {"dtype": "bf16", "range": (-1e-9, 1e-9)},
        {"dtype": "fp16", "range": (12, 15)},
        {"dtype": "fp16", "out_dtype": "int8", "scale": 2**-10},
        {"dtype": "int8", "scale": 2**-6, "range": (0, 127)},
        {"dtype": "int8", "out_dtype": "int8", "scale": 2**-14},
    ],
    ids=str,
)
def test_a_dropped_bias_shows_in_every_column(tmp_path, options):
    manifest = golden.matmul(tmp_path, m=4, n=9, k=351, bias=True, **options)
    a, b, bias = operands(tmp_path, manifest)
    assert passes(tmp_path, result(manifest, a, b, bias))
    assert not manifest.file("output/golden.bin").non_finite
    for column in range(9):
        assert not passes(tmp_path, result(manifest, a, b, bias * (np.arange(9) != column)))


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("shape", [(5, 6, 700), (3, 1, 3), (1, 2, 16)], ids=str)
@pytest.mark.parametrize(
    ("dtype", "out"), [*zip(FLOATS, FLOATS, strict=True), ("float32", "bfloat16")]
)
def test_exact_products_need_every_bit_and_are_exact_in_any_order(
    tmp_path, dtype, out, shape, bias
):
    sizes = dict(zip("mnk", shape, strict=True))
    manifest = golden.matmul(tmp_path, **sizes, dtype=dtype, out_dtype=out, bias=bias, data="exact")
    a, b, c = operands(tmp_path, manifest)
    expected = load(tmp_path, manifest, "golden")
    assert result(manifest, a, b, c).tobytes() == expected.tobytes()
    assert_exact_in_any_order(a, b, c)
    wrong = [(each, b, c) for each in narrowings(a, dtype)]
    wrong += [(a, each, c) for each in narrowings(b, dtype)]
    wrong += [(*both, c) for both in zip(narrowings(a, dtype), narrowings(b, dtype), strict=True)]
    wrong += [(a, b, each) for each in narrowings(c, "float32") if bias]
    assert [(result(manifest, *each) != expected).any() for each in wrong] == [True] * len(wrong)


def assert_exact_in_any_order(a, b, bias):
    """The extreme partial sums are any choice of the large terms, and all small ones of a sign."""
    terms = a[:, None, :] * b.T[None]
    terms = np.concatenate([terms, np.broadcast_to(bias[:, None], (*terms.shape[:2], 1))], -1)
    terms = np.take_along_axis(terms, np.argsort(-np.abs(terms)), -1)
    large, small = terms[..., :3], terms[..., 3:]
    for chosen, sign in itertools.product(itertools.product([0, 1], repeat=3), (1, -1)):
        first = (large * chosen[: large.shape[-1]]).sum(-1, keepdims=True)
        sums = np.cumsum(np.concatenate([first, small * (sign * small > 0)], -1), -1)
        assert (sums.astype(np.float32) == sums).all()


@pytest.mark.parametrize(("dtype", "k"), [("float32", 1), ("float32", 2), ("float16", 1)])
def test_the_shortest_exact_sums(tmp_path, dtype, k):
    options = {"dtype": dtype, "out_dtype": "float32", "bias": True, "data": "exact"}
    manifest = golden.matmul(tmp_path, m=9, n=9, k=k, **options)
    a, b, bias = operands(tmp_path, manifest)
    assert_exact_in_any_order(a, b, bias)
    assert len(np.unique(load(tmp_path, manifest, "golden"))) > 70
    for each in narrowings(a, dtype):
        assert not passes(tmp_path, result(manifest, each, b, bias))


@pytest.mark.parametrize("soc", ["910B2", "950"])
def test_exact_data_tells_hf32_from_its_neighbours(tmp_path, soc):
    options = {"dtype": "fp32", "hf32": True, "data": "exact", "soc": soc}
    manifest = golden.matmul(tmp_path, m=2, n=2, k=16, **options)
    a, b, bias = operands(tmp_path, manifest)
    for bits in (7, 10, 11, 23):
        rounded = (oracle.keep_bits(each, bits).astype(float) for each in (a, b))
        right = bits == (10 if soc == "950" else 11)
        assert passes(tmp_path, result(manifest, *rounded, bias)) == right


@pytest.mark.parametrize(
    ("dtype", "bits", "options"),
    [("int8", 8, {}), ("int4", 4, {"transpose_b": True}), ("int8", 8, {"scale": 128})],
)
def test_exact_integers_need_every_bit(tmp_path, dtype, bits, options):
    def wrapped(values, bits):
        return (values + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)

    manifest = golden.matmul(
        tmp_path, m=2, n=2, k=64, dtype=dtype, bias=True, data="exact", **options
    )
    a, b, bias = operands(tmp_path, manifest)
    assert passes(tmp_path, result(manifest, a, b, bias))
    assert not passes(tmp_path, result(manifest, wrapped(a, bits - 1), b, bias))
    assert not passes(tmp_path, result(manifest, a, wrapped(b, bits - 1), bias))
    if "scale" not in options:
        for each in (wrapped(bias, 31), bias.astype(np.float32)):
            assert not passes(tmp_path, result(manifest, a, b, each))


@pytest.mark.parametrize(
    ("out", "scale"), [("float16", 2**14), ("float16", 2**-17), ("int8", None)]
)
def test_exact_data_fills_a_scaled_result(tmp_path, out, scale):
    manifest = golden.matmul(tmp_path, m=16, n=16, k=64, out_dtype=out, scale=scale, data="exact")
    assert len(np.unique(load(tmp_path, manifest, "golden"))) > 60
    assert not manifest.file("output/golden.bin").non_finite
    assert passes(tmp_path, result(manifest, *operands(tmp_path, manifest)))


def quantized(manifest, x, p1, p2):
    """The codes and scales of a FlatQuant case, from NumPy."""
    dtype = np.dtype(manifest.options["dtype"])
    x, p1, p2 = (None if each is None else each.astype(dtype) for each in (x, p1, p2))
    with np.errstate(all="ignore"):
        if manifest.options["out_dtype"] == "fp4":
            codes, scales = oracle.flat_quant_mx(x, p1, p2)
        else:
            key_5 = manifest.launch["tiling_key"] == 5
            codes, scales = oracle.flat_quant(x, p1, p2, chip=True, key_5=key_5)
    return oracle.pack(codes).tobytes(), np.nan_to_num(scales, nan=-1).tobytes()


def tokens_and_factors(folder, manifest):
    p2 = None if manifest.options.get("no_p2") else load(folder, manifest, "_p2")
    return [load(folder, manifest, "input_x"), load(folder, manifest, "_p1"), p2]


@pytest.mark.parametrize("dtype", FLOATS[:2])
@pytest.mark.parametrize(
    "options",
    [
        {"shape": (2, 2, 4)},
        {"shape": (1, 1, 8)},
        {"shape": (2, 3, 2)},
        {"shape": (1, 4, 8), "out_dtype": "fp4"},
        {"shape": (1, 16, 16), "out_dtype": "fp4", "no_p2": True},
    ],
    ids=str,
)
def test_exact_tokens_and_factors_need_every_bit(tmp_path, dtype, options):
    manifest = golden.flat_quant(tmp_path, dtype=dtype, data="exact", **options)
    given = tokens_and_factors(tmp_path, manifest)
    expected = quantized(manifest, *given)
    assert expected[0] == contents(tmp_path)[manifest.outputs[1].golden]
    for number, values in enumerate(given):
        for narrow in [] if values is None else narrowings(values, dtype):
            assert quantized(manifest, *given[:number], narrow, *given[number + 1 :]) != expected


@pytest.mark.parametrize("data", ["random", "edge", "exact"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_product_has_no_subnormal_operand_or_term(tmp_path, dtype, data):
    options = {"dtype": dtype, "out_dtype": "float32", "data": data}
    manifest = golden.matmul(tmp_path, m=400, n=16, k=256, **options)
    a, b, bias = operands(tmp_path, manifest)
    with np.errstate(invalid="ignore"):
        for values, kind in ((a, dtype), (b, dtype), (a[..., None] * b, "float32")):
            np.testing.assert_array_equal(flushed(values, kind), values)
    assert passes(tmp_path, result(manifest, a, b, bias))


@pytest.mark.parametrize("out", ["int4", "fp4"])
@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_edge_tokens_give_one_result_flushed_or_not(tmp_path, dtype, out):
    manifest = golden.flat_quant(tmp_path, shape=(8, 2, 4), dtype=dtype, out_dtype=out, data="edge")
    x, p1, p2 = tokens_and_factors(tmp_path, manifest)
    assert quantized(manifest, x, p1, p2) == quantized(manifest, flushed(x, dtype), p1, p2)
    finite = [0, 3, 4, 6]
    codes = np.frombuffer(contents(tmp_path)[manifest.outputs[1].golden], np.uint8).reshape(8, -1)
    assert codes[finite].tobytes() == quantized(manifest, x[finite], p1, p2)[0]


@pytest.mark.parametrize("mode", [1, 2, 3, 4])
def test_no_clamped_value_is_subnormal_unless_that_is_allowed(tmp_path, mode):
    options = {"count": 6000, "mode": mode, "data": "edge"}
    values = load(tmp_path, golden.clamp(tmp_path, **options), "golden")
    np.testing.assert_array_equal(flushed(values, "float32"), values)
    values = load(tmp_path, golden.clamp(tmp_path, allow_subnormal=True, **options), "golden")
    assert (np.abs(flushed(values, "float32")) < np.abs(values)).any() == (mode != 4)


SIZES = {"m": 16, "n": 16, "k": 16}


@pytest.mark.parametrize(
    ("write", "options"),
    [
        (golden.matmul, SIZES | {"dtype": "fp32", "range": (-1e-20, 1e-20)}),
        (golden.matmul, SIZES | {"dtype": "bf16", "range": (0, 1e-39)}),
        (golden.matmul, SIZES | {"range": (-0.003, 0.003)}),
        (golden.matmul, SIZES | {"dtype": "fp32", "range": (0, 1e-5), "scale": 1e-30}),
        (golden.w4a8, SIZES | {"scale": 4e-6}),
        (golden.flat_quant, {"shape": (4, 16, 16), "range": (-0.01, 0.01)}),
        (golden.flat_quant, {"shape": (4, 16, 16), "range": (0, 1e-13), "dtype": "bf16"}),
        (golden.clamp, {"range": (-1e-40, 1e-40)}),
    ],
)
def test_values_near_the_subnormals_are_refused_unless_allowed(tmp_path, write, options):
    with pytest.raises(ValueError, match=r"flushes subnormals.*--allow-subnormal"):
        write(tmp_path, **options)
    assert not list(tmp_path.iterdir())
    assert "--allow-subnormal" in write(tmp_path, allow_subnormal=True, **options).command


@pytest.mark.parametrize(
    ("write", "options"),
    [
        (golden.flat_quant, {"shape": (4, 16, 16), "range": (-100, 100)}),
        (golden.flat_quant, {"shape": (4, 16, 16), "range": (-100, 100), "group_list": [2]}),
        (golden.flat_quant, {"shape": (8, 2, 4), "range": (200, 300), "out_dtype": "fp4"}),
        (golden.matmul, SIZES | {"range": (100, 200)}),
        (golden.matmul, SIZES | {"range": (100, 127), "dtype": "int8", "out_dtype": "int8"}),
        (golden.w4a8, SIZES | {"range": (5, 7), "scale": 256}),
        (golden.w4a8, SIZES | {"range": (5, 7), "scale": 256, "saturate": True}),
    ],
)
def test_a_case_whose_results_all_overflow_is_refused_with_a_range(tmp_path, write, options):
    with pytest.raises(ValueError, match=r"all results.*try --range (\S+), or") as refusal:
        write(tmp_path, **options)
    assert not list(tmp_path.iterdir())
    suggested = str(refusal.value).split("try --range ")[1].split(", or")[0]
    assert not any(f.non_finite for f in write(tmp_path, **options | {"range": suggested}).files)
    assert "--allow-non-finite" in write(tmp_path, allow_non_finite=True, **options).command


def test_the_users_own_inputs_must_not_all_overflow_either(tmp_path):
    for name in "ab":
        np.save(tmp_path / f"{name}.npy", np.full((16, 16), 100, np.float16))
    with pytest.raises(ValueError, match="all results are infinite"):
        golden.matmul(tmp_path / "case", inputs=tmp_path, **SIZES)
    np.save(tmp_path / "a.npy", np.full((16, 16), np.inf, np.float16))
    assert golden.matmul(tmp_path / "case", inputs=tmp_path, **SIZES).files[-1].non_finite == 256
