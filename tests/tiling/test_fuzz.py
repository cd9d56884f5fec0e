"""Whatever comes in, the answer is a legal tiling, a sound figure or a clear error."""

import contextlib
import dataclasses
import enum
import inspect
import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxcube import tiling
from jaxcube.tiling import Bounds, CubeTiling, PlatformInfo

pytestmark = pytest.mark.filterwarnings("error")  # NumPy only warns of a division by zero

TOP = 2**31 - 1
SIZES = st.sampled_from([1, 16, 64, 100, 256, 4096, 2**16, 2**20, 2**30, TOP - 63, TOP])
JUNK = st.sampled_from([None, True, -1, 0, 2**31, 2**64, 1.5, "", "x", [], [1, 2], {"a": 1}])
CHIPS = st.builds(
    lambda name, sizes: dataclasses.replace(PlatformInfo.named(name), **sizes),
    st.sampled_from(["910B2", "950", "310P3", "310B1", "910A"]),
    st.dictionaries(
        st.sampled_from([field.name for field in dataclasses.fields(PlatformInfo)]).filter(
            lambda name: name.endswith(("size", "rate", "mhz"))
        ),
        SIZES,
        max_size=4,
    )
    | st.just({f"{buffer}_size": TOP for buffer in ("l1", "l0a", "l0b", "l0c", "ub", "bt")})
    | st.just({"cube_cores": 1024}),
)
FLAGS = ["transpose_a", "transpose_b", "bias", "per_column_scale", "split_k", "caller_loops"]
FLAGS += ["a_in_l1", "b_in_l1", "out_in_ub"]
OPTIONS = {
    **dict.fromkeys(FLAGS, st.just(True)),
    **dict.fromkeys(["a_format", "b_format", "out_format"], st.just("NZ")),
    "dtype": st.sampled_from(["int8", "float32", "int4"]),
    "out_dtype": st.sampled_from(["float16", "int8"]),
    "template": st.just("Norm"),
    "cores": st.integers(1, 48),
}
PINS = {
    f"{kind}_{axis}": SIZES | st.builds(Bounds, high=SIZES) | st.builds(Bounds, multiple=SIZES)
    for kind in ("base", "single")
    for axis in "mnk"
} | {"double_buffer": st.booleans(), "org_shape": st.tuples(*[SIZES] * 4)}
GOOD = tiling.plan(512, 512, 512)


def some_of(strategies, most):
    names = st.sets(st.sampled_from(sorted(strategies)), max_size=most)
    return names.flatmap(
        lambda names: st.fixed_dictionaries({n: strategies[n] for n in sorted(names)})
    )


@contextlib.contextmanager
def done_or_refused(kinds=(ValueError, TypeError)):
    """A refusal is one of our own `raise` statements, and one line."""
    try:
        yield
    except kinds as error:
        frame = inspect.getinnerframes(error.__traceback__)[-1]
        assert frame.code_context[0].strip().startswith("raise"), repr(error)
        assert re.search(r"jaxcube.(tiling|core)", frame.filename), repr(error)
        assert "\n" not in str(error)


def assert_sound(t, options):
    """No count has wrapped around: each is at least what the product cannot do without."""
    m, n, k = options.get("shape", (t.m, t.n, min(t.ka, t.kb)))
    estimate = tiling.estimate(t, **options)
    assert 0 < estimate.utilization <= 1.0001
    assert min(estimate.unit_cycles.values()) >= 0
    assert estimate.bytes_moved["l1_to_l0a"] >= 0.499 * m * k
    assert estimate.bytes_moved["l0c_to_gm"] >= 0.999 * m * n
    assert tiling.buffer_use(t, **options)["L0C"].needed == 4 * t.base_m * t.base_n * t.db_l0c


@settings(max_examples=200)
@given(st.tuples(SIZES, SIZES, SIZES), CHIPS, some_of(OPTIONS, 3), some_of(PINS, 2))
def test_extreme_requests(shape, chip, options, pins):
    options |= {"platform": chip}
    t = None
    with done_or_refused(ValueError):
        t = tiling.plan(*shape, **options, **pins)
    if t:
        assert tiling.check(t, **{"caller_loops": False} | options, shape=shape) == []
        assert_sound(t, options | {"shape": shape})


@settings(max_examples=120)
@given(
    st.dictionaries(st.sampled_from(list(vars(GOOD))[:33]), SIZES | st.integers(-1, 2)),
    CHIPS,
    some_of(OPTIONS, 3),
)
def test_extreme_records(change, chip, options):
    t, options = dataclasses.replace(GOOD, **change), options | {"platform": chip}
    assert CubeTiling.from_bytes(t.to_bytes()) == t
    with done_or_refused(ValueError):
        tiling.check(t, **options)
        assert_sound(t, options)
        tiling.with_derived_sizes(t, **options)


@pytest.mark.parametrize("chip", ["910B2", "310P3"])
def test_the_largest_record_is_counted_exactly(chip):
    flags = {"is_bias": 1, "iterate_order": 1, "share_mode": 1, "db_l0a": 2, "db_l0b": 2}
    t = CubeTiling(**dict.fromkeys(vars(GOOD), TOP) | flags | {"db_l0c": 2})
    assert_sound(t, {"platform": chip})
    assert all(v.needed >= 4 * TOP for v in tiling.check(t, platform=chip) if v.buffer)


@pytest.mark.parametrize("name", [*OPTIONS, *PINS, "platform", "hf32", "iterate_order", "shape"])
def test_junk_for_an_option_is_named(name):
    for junk in (-2, 2**64, 1.5, "x", [1, 2], {"a": 1}, np.ones(2), np.array(0.5)):
        with pytest.raises((ValueError, TypeError), match=f"{name}|unknown chip"):
            tiling.plan(64, 64, 64, **{name: junk})


@st.composite
def builder_calls(draw):
    setters = [name for name in dir(tiling.MultiCoreMatmulTiling) if name.startswith(("set", "en"))]
    name = draw(st.sampled_from(setters))
    usual = {"TPosition": [0, 0, 9, 13], "CubeFormat": [0, 0, 1], "DataType": [0, 1, 1, 2]}
    arguments = []
    _, *parameters = inspect.signature(
        getattr(tiling.MultiCoreMatmulTiling, name)
    ).parameters.values()
    for kind in (parameter.annotation for parameter in parameters):
        if isinstance(kind, enum.EnumType):
            values = st.sampled_from([*usual.get(kind.__name__, ()) * 9, *kind])
        else:
            values = st.booleans() if kind is bool else st.sampled_from([-1, 2, 32]) | SIZES
        arguments.append(draw(JUNK if draw(st.integers(0, 30)) == 7 else values))
    return name, arguments


@settings(max_examples=100)
@given(st.lists(builder_calls(), max_size=4), st.sampled_from(["910B2", "950", "310B1"]))
def test_any_calls_on_a_builder(calls, chip):
    builder, t = tiling.MultiCoreMatmulTiling(chip), None
    builder.set_shape(1024, 512, 256)
    for name, arguments in calls:
        with done_or_refused():
            getattr(builder, name)(*arguments)
    with done_or_refused():
        t = builder.get_tiling()
    if t:
        assert tiling.check(t, **builder.options()) == []
        assert_sound(t, builder.options())


@st.composite
def damaged(draw, raw):
    start = draw(st.integers(0, len(raw)))
    patch = st.binary(max_size=4) | st.sampled_from([b"\n", b"\n ", b"=", b"[", b"9" * 20, b"-"])
    return raw[:start] + draw(patch) + raw[start + draw(st.integers(0, 12)) :]


@st.composite
def documents(draw):
    document = tiling.as_document(GOOD, dtype="f16", cores=24, bias=False, shape=(512, 512, 512))
    parts = [document, document["problem"], document["problem"]["platform"], document["tiling"]]
    part = draw(st.sampled_from(parts))
    key = draw(st.sampled_from([*part, "extra"]))
    part[key] = draw(JUNK)
    if draw(st.booleans()):
        del part[key]
    raw = json.dumps(document).encode()
    return draw(st.just(raw) | damaged(raw))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


@settings(max_examples=150)
@given(
    st.tuples(st.just("t.json"), documents())
    | st.tuples(st.just("t.bin"), damaged(GOOD.to_bytes()) | st.binary(min_size=200, max_size=200))
)
def test_damaged_tiling_files(folder, file):
    name, raw = file
    (folder / name).write_bytes(raw)
    try:
        t, options = tiling.load(folder / name)
    except ValueError as error:
        assert re.fullmatch(f".*{name}: .+", str(error))
    else:
        tiling.check(t, **options)
        tiling.save(folder / name, t, **options)
        assert tiling.load(folder / name)[0] == t


@settings(max_examples=150)
@given(st.data())
def test_damaged_ini_files(folder, ini_text, data):
    (folder / "c.ini").write_bytes(data.draw(damaged(ini_text.encode()).flatmap(damaged)))
    try:
        chip = PlatformInfo.from_ini(folder / "c.ini")
    except ValueError as error:
        assert re.fullmatch(r".*c\.ini: .{1,200}", str(error))
    else:
        assert PlatformInfo(**dataclasses.asdict(chip)) == chip
