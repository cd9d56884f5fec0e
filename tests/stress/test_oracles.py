"""Every op against its oracle: at chosen shapes, and with JAXCUBE_STRESS at drawn ones too."""
# ruff: noqa: C408  (keywords make the tables readable)

from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import given, reject
from hypothesis import strategies as st

from tests.oracle import BF16, F16, F32
from tests.stress import trials as t
from tests.stress.trials import INT4, LONG, attempt, examples

I8, I32, U8 = np.int8, np.int32, np.uint8
T, F = True, False

# Each line is one compile. Those of over a million elements reach the blocked schedules.
CHOSEN = {
    t.flat_quant: [
        dict(device="xla", shape=(0, 4, 6), dtype=F16),
        dict(device="xla", shape=(1, 64, 64), dtype=F16),
        dict(device="xla", shape=(2, 5, 6, 7), dtype=F32, flat=T, own=T, groups=T),
        dict(device="xla", shape=(3, 4, 9, 10), dtype=BF16, vmaps=2),
        dict(device="xla", shape=(331, 56, 64), dtype=BF16, own=T, groups=T),
        dict(device="xla", shape=(293, 60, 62), dtype=F16, vmaps=1),
        dict(device="hopper", shape=(5, 64, 64), dtype=BF16),
        dict(device="910b2", shape=(51, 7, 18), dtype=F16, groups=T),
        dict(device="950", shape=(9, 17, 6), dtype=BF16, own=T),
        dict(device="like-910b2", shape=(33, 1, 24), dtype=F16),
    ],
    t.fake_flat_quant: [
        dict(device="xla", shape=(7, 3, 5), dtype=F32, bits=8, vmaps=1),
        dict(device="xla", shape=(263, 64, 64), dtype=F16),
        dict(device="910b2", shape=(9, 5, 8), dtype=BF16, bits=2),
    ],
    t.flat_quant_mx: [
        dict(device="xla", shape=(9, 5, 14), dtype=F32, top=7, vmaps=1),
        dict(device="xla", shape=(3, 16, 8), dtype=F16, top=9.5, right=F),
        dict(device="950", shape=(5, 16, 16), dtype=BF16),
    ],
    t.dequantize: [
        dict(shape=(0, 3)),
        dict(shape=(5, 3, 7), rank=2),
        dict(shape=(301, 2047)),
        dict(shape=(7, 45), fp4=T),
    ],
    t.packing: [
        dict(shape=(3, 0)),
        dict(shape=(7, 5), dtype="int64", axis=0),
        dict(shape=(3, 16), dtype=INT4, word="int32"),
        dict(shape=(517, 1023)),
    ],
    t.matmul: [
        dict(device="xla", mnk=(3, 4, 0), dtype=F32, out=F32, extras="bias"),
        dict(device="xla", mnk=(1, 33, 70), dtype=I8, out=I8, extras="bias scale offset"),
        dict(device="xla", mnk=(5, 1, 9), dtype=INT4, out=I32, batches=((2, 1), (3,))),
        dict(device="xla", mnk=(1, 1031, 1100), dtype=F16, out=F16),
        dict(device="xla", mnk=(1031, 3, 1100), dtype=BF16, out=F32, extras="bias"),
        dict(device="xla", mnk=(2, 1031, 1100), dtype=BF16, out=BF16, flips=(T, T)),
        dict(device="xla", mnk=(150, 131, 301), dtype=I8, out=F16, flips=(F, T), extras="scale"),
        dict(device="910b2", mnk=(37, 19, 130), dtype=F16, out=F32, flips=(T, F), extras="bias"),
        dict(device="like-950", mnk=(7, 9, 33), dtype=F32, out=F32, extras="hf32"),
    ],
    t.w4a8_matmul: [
        dict(device="xla", mnk=(0, 5, 3)),
        dict(device="xla", mnk=(1, 7, 33), batch=(4,), vmaps=1),
        dict(device="xla", mnk=(1, 101, 22001), out=F32),
        dict(device="xla", mnk=(3, 1031, 2101), flips=(T, T)),
        dict(device="xla", mnk=(131, 67, 255), out=BF16),
        dict(device="910b2", mnk=(5, 33, 70)),
    ],
    t.quant_matmul: [
        dict(device="xla", lead=(), n=5, k=6, bias=F32),
        dict(device="xla", lead=(1,), n=1031, k=2102, out=BF16),
        dict(device="xla", lead=(2, 3), n=1031, k=2102, vmaps=2),
        dict(device="xla", lead=(3, 47), n=33, k=70, bias=I32),
        dict(device="910b2", lead=(7,), n=19, k=66, out=F16, bias=F32),
    ],
    t.philox: [
        dict(device="xla", shape=(0,)),
        dict(device="xla", shape=(), rounds=7, dtype=I32),
        dict(device="xla", shape=(2**20 + 3,), dtype=F32),
        dict(device="xla", shape=(3, 7, 5), stride=2**32 - 1),
        dict(device="950", shape=(5, 12), stride=400),
    ],
    t.clamp: [
        dict(device="xla", shape=(0, 2), dtype=I8),
        dict(device="xla", shape=(9, 7), dtype=BF16, bounds=((7,), (9, 1)), counted=T),
        dict(device="xla", shape=(2**18 + 1,), dtype=F32),
        dict(device="hopper", shape=(), dtype=np.uint32),
        dict(device="950", shape=(70001,), dtype=F16, bounds=((70001,), ()), counted=T),
    ],
    t.formats: [
        dict(name="NZ", shape=(0, 3), dtype=I8),
        dict(name="NZ", shape=(2, 17, 9), dtype=F32, role="result"),
        dict(name="ZN", shape=(67, 19), dtype=INT4),
        dict(name="ZZ", shape=(1, 33), dtype=BF16),
        dict(name="ND_ALIGN", shape=(3, 5), dtype=F16),
    ],
    t.batch_layouts: [dict(name="SBNGD", shape=(2, 3, 1, 4, 5), dtype=BF16)],
    t.scale_words: [dict(shape=(99,))],
}


def one_of(*values):
    return st.sampled_from(values)


size = st.one_of(st.integers(1, 20), st.integers(0, 140), one_of(16, 64, 128, 129, 256))
few, flag, floats = st.integers(0, 4), st.booleans(), one_of(F16, BF16, F32)
even = size.map(lambda n: n + n % 2 or 2)
device, flips = one_of(*t.DEVICES), st.tuples(flag, flag)
tokens = st.tuples(st.one_of(few, size), size.filter(bool), even)
mnk = st.one_of(
    st.tuples(size, size, size),
    st.tuples(size, st.integers(1000, 1600), st.integers(1000, 1600)),
    st.tuples(st.integers(1000, 1600), size, st.integers(1000, 1600)),
)
shapes = st.lists(size, min_size=1, max_size=2).map(tuple)
any_type = one_of(I8, U8, np.int16, np.uint16, I32, np.uint32, F16, BF16, F32)
on_tokens = dict(device=device, shape=tokens, dtype=floats)
product = dict(device=device, mnk=mnk, flips=flips)
batches = one_of(((), ()), ((), ()), ((2,), ()), ((), (2,)), ((2, 1), (3,)))

DRAWN = [
    (t.flat_quant, on_tokens | dict(own=flag, groups=flag)),
    (t.flat_quant, on_tokens | dict(vmaps=one_of(1))),
    (t.fake_flat_quant, on_tokens | dict(bits=one_of(None, *range(2, 9)), vmaps=one_of(0, 1))),
    (t.flat_quant_mx, on_tokens | dict(top=one_of(0, 6, 7, 8.5, 12), right=flag)),
    (t.dequantize, dict(shape=st.tuples(size, size), fp4=flag)),
    (t.packing, dict(shape=shapes, dtype=one_of(I8, U8, INT4, I32, "u8"), axis=one_of(0, -1))),
    (
        t.matmul,
        product | dict(dtype=floats, out=floats, batches=batches, extras=one_of("", "bias scale")),
    ),
    (
        t.matmul,
        product | dict(dtype=one_of(I8, INT4), out=one_of(I32, F16), extras=one_of("", "bias")),
    ),
    (t.matmul, product | dict(dtype=one_of(I8), out=one_of(I8, U8), extras=one_of("scale offset"))),
    (t.w4a8_matmul, product | dict(out=floats, batch=one_of((), (2,)))),
    (
        t.quant_matmul,
        dict(device=device, lead=st.tuples(few, size), n=size | one_of(1031), k=even | one_of(2102))
        | dict(out=floats, bias=one_of(None, I32, F32), vmaps=one_of(0, 1, 2)),
    ),
    (
        t.philox,
        dict(device=device, shape=shapes, stride=st.none() | st.integers(256, 2**32 - 1))
        | dict(rounds=one_of(7, 10), dtype=one_of(np.uint32, I32, F32)),
    ),
    (t.clamp, dict(device=device, shape=shapes, dtype=any_type, counted=flag)),
    (
        t.formats,
        dict(name=one_of("ND", "ND_ALIGN", "NZ", "ZZ", "ZN", "NN"), dtype=any_type | one_of(INT4))
        | dict(shape=st.tuples(few, size, size), role=one_of("input", "result")),
    ),
    (
        t.batch_layouts,
        dict(name=one_of("BSNGD", "SBNGD"), shape=st.tuples(*[few] * 5), dtype=any_type),
    ),
]


def name_of(trial, options):
    words = (getattr(value, "__name__", value) for value in options.values())
    return "-".join(map(str, (trial.__name__, *words))).replace(" ", "")


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(partial(trial, **options), id=name_of(trial, options))
        for trial, cases in CHOSEN.items()
        for options in cases
    ],
)
@examples(5)
@given(data=st.data())
def test_chosen_shapes(make, data):
    attempt(data.draw, make)


if LONG:

    @pytest.mark.parametrize(
        ("trial", "options"), DRAWN, ids=[trial.__name__ for trial, _ in DRAWN]
    )
    @examples(0)
    @given(data=st.data())
    def test_drawn_shapes(trial, options, data):
        options = data.draw(st.fixed_dictionaries(options))
        try:
            with jax.enable_x64(data.draw(flag)):
                attempt(data.draw, partial(trial, **options))
        except ValueError:  # a chip may refuse the call, but nothing else may
            assert options["device"] not in ("xla", "hopper")
            reject()
