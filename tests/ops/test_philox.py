import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcube import philox
from jaxcube.devices import Ascend, BufferOverflowError, PlatformInfo, UnsupportedError, Xla
from tests import oracle

SMALL_950 = Ascend(dataclasses.replace(PlatformInfo.named("950"), ub_size=256))
DEVICES = pytest.mark.parametrize(
    "device", [Xla(), Ascend("950"), SMALL_950], ids=["xla", "950", "small"]
)
equal = np.testing.assert_array_equal


def words(text):
    return [int(word, 16) for word in (text.split() if isinstance(text, str) else text)]


@DEVICES
def test_random123s_known_answers(device):
    key, counter = words("a4093822 299f31d0"), words("243f6a88 85a308d3 13198a2e 03707344")
    equal(philox(key, counter, 4, device=device), words("d16cfe09 94fdcceb 5001e420 24126ea1"))
    seven = philox(2**64 - 1, 2**128 - 1, 4, rounds=7, device=device)
    equal(seven, words("5207ddc2 45165e59 4d8ee751 8c52f662"))


def test_all_reference_vectors(shared_json):
    data = shared_json("philox_kat.json")
    for v in (
        v for part in ("random123", "random123_old", "derived") for v in data[part]["vectors"]
    ):
        shape = (v["row"], v["column"]) if "stride" in v else len(v["output"])
        options = {"stride": v.get("stride"), "rounds": v["rounds"]}
        for name in ("xla", "950"):
            result = philox(words(v["key"]), words(v["counter"]), shape, **options, device=name)
            equal(result.ravel(), words(v["output"]))
    for v in data["ascend_950_reported"]["vectors"]:
        options = {"rounds": v["rounds"], "dtype": "float32"}
        u = philox(words(v["key"]), words(v["counter"]), len(v["values"]), **options)
        np.testing.assert_allclose(-np.log1p(-np.asarray(u, float)), v["values"], rtol=1e-6)
    u = philox(0, 0, 1024, dtype="float32")
    equal(u[:3], np.float32(data["ascend_doc"]["first3"]))
    equal(u[-3:], np.float32(data["ascend_doc"]["last3"]))


@pytest.mark.parametrize(
    ("counter", "rounds", "values"),
    [
        (0, 10, [1.8045962, 2.4804842]),
        (0, 7, [0.8961101, 0.58456844]),
        ((0, 0, 12, 0), 10, [2.4778473, 0.5126816]),
        ((12, 0, 0, 0), 10, [2.2260642, 0.7394174]),
    ],
)
def test_exponentials_that_users_printed_on_a_950(counter, rounds, values):
    u = philox((42, 0), counter, 2, rounds=rounds, dtype=jnp.float32)
    np.testing.assert_allclose(-np.log1p(-np.asarray(u, float)), values, rtol=1e-6)


@pytest.mark.parametrize(
    ("count", "name"), [(5, "xla"), (200_000, "xla"), (2**21 + 11, "xla"), (65535, "950")]
)
def test_any_length_is_a_prefix_of_one_stream(count, name):
    randomgen = pytest.importorskip("randomgen")
    key, counter = 0x123456789ABCDEF, 2**96 - 1000
    peer = randomgen.Philox(key=key, counter=counter - 1, number=4, width=32)
    equal(philox(key, counter, count, device=name), peer.random_raw(count))


@DEVICES
@pytest.mark.parametrize("counter", [2**32 - 3, 2**64 - 3, 2**128 - 3])
def test_strides_and_carries(device, counter):
    positions = np.arange(7)[:, None] * 52 + np.arange(44)
    expected = oracle.philox_words(9, counter, positions)
    equal(philox(9, counter, (7, 44), stride=52, device=device), expected)


@pytest.mark.parametrize(("shape", "stride"), [((2, 3, 5), 7), ((9, 3), 2**32 - 1), ((3, 5), 8)])
def test_strides_that_the_chip_lacks(shape, stride):
    rows = np.arange(np.prod(shape[:-1])).reshape(*shape[:-1], 1)
    expected = oracle.philox_words(1, 2, rows * stride + np.arange(shape[-1]))
    equal(philox(1, 2, shape, stride=stride), expected, strict=True)
    with pytest.raises(UnsupportedError, match="multiples of 4"):
        philox(1, 2, shape, stride=stride, device="950")


def test_dtypes_and_empty_shapes():
    raw = oracle.philox_words(3, 4, np.arange(6))
    equal(philox(3, 4, 6, dtype=jnp.int32), raw.view(np.int32), strict=True)
    equal(philox(3, 4, 6, dtype=jnp.float32), (raw % 2**23 / 2**23).astype("f"), strict=True)
    assert philox(3, 4, ()) == raw[0] and philox(3, 4, (0, 3)).shape == (0, 3)


@DEVICES
@pytest.mark.parametrize("x64", [False, True])
def test_traced_keys_and_counters(device, x64):
    def draw(word, counter):
        return philox((word, 2**32 - 1), counter, 70, device=device)

    with jax.enable_x64(x64):
        result = jax.jit(jax.vmap(draw))(np.uint32([5, 6]), np.int32([0, 9]))
    for row, (word, counter) in zip(result, [(5, 0), (6, 9)], strict=True):
        equal(row, oracle.philox_words(word + 2**64 - 2**32, counter, np.arange(70)), strict=True)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"key": 2**64}, ValueError, "key must be from 0"),
        ({"key": (1, 2, 3)}, ValueError, "key must be one integer or 2 uint32 words"),
        ({"counter": [0, -1, 0, 0]}, ValueError, "each word of counter.*-1"),
        ({"counter": 1.5}, TypeError, "counter must be an integer"),
        ({"shape": (2, -1)}, ValueError, "shape must be from 0"),
        ({"shape": (2**20, 2**20)}, ValueError, "at most 2147483647"),
        ({"stride": 4}, ValueError, "stride must be from 8"),
        ({"rounds": 8}, ValueError, "rounds must be 7 or 10, got 8"),
        ({"dtype": "float16"}, TypeError, "uint32, int32 or float32"),
        ({"device": "910b2"}, UnsupportedError, "no philox; these do: Ascend950"),
        ({"shape": 65536, "device": "950"}, UnsupportedError, "65535"),
        (
            {"device": Ascend(dataclasses.replace(SMALL_950.platform, ub_size=32))},
            BufferOverflowError,
            "UB overflows: 64 bytes needed, 32 available",
        ),
    ],
)
def test_bad_input_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        philox(**({"key": 0, "counter": 0, "shape": (2, 8)} | changes))


def test_a_key_of_jax_random_is_refused_with_the_way_out():
    for run in (philox, jax.jit(philox, static_argnums=2)):
        with pytest.raises(TypeError, match=r"key must hold integers.*key_data"):
            run(jax.random.key(0), 0, 3)
