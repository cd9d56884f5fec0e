import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcube import learn
from tests.learn.compiling import quick_compiles  # noqa: F401

START = {"search": False, "gptq": False}


def test_each_stage_gains_on_held_out_tokens(linear, sqnr):
    x, wanted = linear.held_out, linear.held_out @ linear.w.T
    rotation = learn.Transform.hadamard(48).replace(clip_ratio=0.8)
    stages = [
        START | {"start": rotation},
        START | {"channel_scale": False},
        START,
        {"gptq": False},
        {},
    ]
    scores = [sqnr(learn.calibrate(linear.x, linear.w, **stage)(x), wanted) for stage in stages]
    assert np.all(np.diff(scores) > [0.5, 2, 1, 2]), scores


def test_gradient_steps_improve_a_poor_start(linear, sqnr):
    start = learn.Transform.hadamard(48).replace(channel_scale=np.ones(48, np.float32))
    before, after = (
        learn.calibrate(linear.x, linear.w, start=start, steps=steps, learning_rate=0.05)
        for steps in (0, 40)
    )
    x, wanted = linear.held_out, linear.held_out @ linear.w.T
    assert sqnr(after(x), wanted) > sqnr(before(x), wanted) + 1


@pytest.mark.parametrize("options", [{}, START])
def test_a_ruinous_rate_leaves_the_start(linear, sqnr, options):
    start = learn.calibrate(linear.x, linear.w, **options)
    ruined = learn.calibrate(linear.x, linear.w, steps=40, learning_rate=1e6, **options)
    wanted = linear.x @ linear.w.T
    assert sqnr(ruined(linear.x), wanted) >= sqnr(start(linear.x), wanted)


@pytest.mark.parametrize("seed", range(6))
def test_no_weight_ends_worse_than_it_starts(seed, sqnr):
    rng = np.random.default_rng(seed)
    x = np.float32(rng.standard_cauchy((2 + seed, 48)))
    weights = [np.float32(rng.standard_cauchy((rows, 48))) for rows in (1, 23)]
    pairs = zip(learn.calibrate(x, weights), learn.calibrate(x, weights, **START), strict=True)
    for (end, start), w in zip(pairs, weights, strict=True):
        assert sqnr(end(x), x @ w.T) >= sqnr(start(x), x @ w.T) - 1e-4


def test_weights_that_share_an_input_share_a_transform(linear, sqnr):
    weights = {"large": linear.w[:1] * 1e20, "small": linear.w[1:] * 1e-20}
    layers = learn.calibrate(linear.x, weights, bias={"large": linear.bias[:1]})
    assert layers["large"].transform is layers["small"].transform
    assert layers["small"].bias is None and layers["large"].bias == linear.bias[0]
    for name, w in weights.items():
        assert sqnr(layers[name](linear.x), linear.x @ w.T) > 15
    assert type(learn.calibrate(linear.x, tuple(weights.values()))) is tuple


def test_a_stream_gives_what_its_tokens_give(layer, linear, sqnr):
    batches = np.split(linear.x, 4)
    x, wanted = linear.held_out, linear.held_out @ linear.w.T + linear.bias
    for stream in iter(batches), learn.Statistics.of(batches):
        streamed = learn.calibrate(stream, linear.w, bias=linear.bias)
        assert sqnr(streamed(x), wanted) == pytest.approx(sqnr(layer(x), wanted), abs=0.3)


@pytest.mark.parametrize("channels", [slice(5, 6), slice(None)])
def test_a_huge_token_does_not_ruin_the_rest(layer, linear, sqnr, channels):
    x, wanted = np.tile(linear.x, (8, 1)), linear.held_out @ linear.w.T + linear.bias
    x[0, channels] = 1e6
    spoiled = learn.calibrate(learn.Statistics.of(np.split(x, 8)), linear.w, bias=linear.bias)
    before, after = (np.median(sqnr(each(linear.held_out), wanted, 1)) for each in (layer, spoiled))
    assert after > before - 2
    assert sqnr(spoiled(x[:256]), x[:256] @ linear.w.T) > 18


def test_large_activations_stay_within_float16(linear, sqnr):
    x = np.float32(np.random.default_rng(0).uniform(-6e4, 6e4, linear.x.shape))
    layer, w = learn.calibrate(x, linear.w / 100), linear.w / 100
    assert sqnr(layer(np.float16(x)), x @ w.T) > 16


def test_a_new_number_of_tokens_compiles_nothing(linear, caplog):
    learn.report(learn.calibrate(linear.x[:9], linear.w), linear.x[:200], linear.w)
    with jax.log_compiles():
        learn.report(learn.calibrate(linear.x[:13], linear.w), linear.x[:177], linear.w)
    assert not caplog.messages


def test_factors_survive_every_deployed_dtype(layer):
    for p in np.asarray(layer.transform.p1), np.asarray(layer.transform.p2):
        for dtype in jnp.bfloat16, jnp.float16:
            np.testing.assert_array_equal(p.astype(dtype).astype(np.float32), p)


@pytest.mark.parametrize(
    "case", ["dead channels", "zero rows", "zero tokens", "few tokens", "one token", "prime width"]
)
def test_awkward_data_gives_a_working_layer(linear, sqnr, case):
    x, held_out, w = linear.x.copy(), linear.held_out.copy(), linear.w.copy()
    match case:
        case "dead channels":
            x[:, ::3] = held_out[:, ::3] = w[:, ::4] = 0
        case "zero rows":
            w[::2] = 0
        case "zero tokens":
            x[:200] = 0
        case "few tokens" | "one token":
            x = x[: 1 if case == "one token" else 9]
        case "prime width":
            x, held_out, w = x[:, :47], held_out[:, :47], w[:, :47]
    layer = learn.calibrate(x, w)
    chex.assert_tree_all_finite(layer)
    assert sqnr(layer(held_out), held_out @ w.T) > 16
    assert not np.asarray(layer(held_out))[:, ~w.any(1)].any()
    assert sqnr(layer.twin()(held_out), layer(held_out)) > 100


def test_all_zeros_give_a_working_layer(linear, sqnr):
    assert sqnr(learn.calibrate(0 * linear.x, linear.w)(linear.x), linear.x @ linear.w.T) > 12
    assert not np.any(learn.calibrate(linear.x, 0 * linear.w)(linear.x))


def test_bad_input_is_named(linear):
    x, w = linear.x, linear.w
    spoiled = x.copy()
    spoiled[3, 7] = np.nan
    for arguments, options, error, message in [
        ((spoiled, w), {}, ValueError, r"x must be finite.*nan at \[3, 7\]"),
        ((x, [w, spoiled]), {}, ValueError, r"w\[1\] must be finite"),
        ((x, w.T), {}, ValueError, r"w must be \[out, 48\].*\(48, 24\); transpose"),
        ((x[:0], w), {}, ValueError, "at least one token"),
        (([], w), {}, ValueError, "at least one token"),
        ((x, []), {}, ValueError, "at least one weight"),
        ((np.int8(x), w), {}, TypeError, "x must be float16, bfloat16 or float32, got int8"),
        ((x, w), {"bias": linear.bias[:3]}, ValueError, r"bias must be \[24\]"),
        ((x, [w, w]), {"bias": linear.bias}, ValueError, "bias must have the form of w"),
        ((x, w), {"steps": -1}, ValueError, "steps must be from 0 to 1000000"),
        ((x, w), {"steps": 10**9}, ValueError, "steps must be from 0 to 1000000"),
        ((x, w), {"learning_rate": 0}, ValueError, "learning_rate must be positive"),
        ((x, w), {"ties": [0, 1]}, ValueError, "ties must be 48 integers"),
        ((x, w), {"start": learn.Transform.hadamard(16)}, ValueError, "the 48 channels"),
    ]:
        with pytest.raises(error, match=message):
            learn.calibrate(*arguments, **options)
    with pytest.raises(TypeError, match=r"w is traced.*outside jit"):
        jax.jit(learn.calibrate)(x, w)
