"""The speed table is complete, and its peers do the work that jaxcube does."""

from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcube
from benchmarks import chart, headline, peers, quantizer_peers
from benchmarks.__main__ import COLUMNS, measure
from benchmarks.cases import layouts, products, quantizers
from benchmarks.inputs import integers
from benchmarks.timing import print_row, read_rows

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"


@pytest.fixture(autouse=True)
def ordinary_promotion():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def assert_same(ours, theirs):
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert (a.shape, a.tobytes()) == (b.shape, b.tobytes())


def test_the_flat_quant_peers_give_our_results():
    arrays = [integers(shape, 3, "float16") for shape in ((5, 6, 12), (6, 6), (12, 12))]
    ours, (codes, scales) = jaxcube.flat_quant(*arrays), peers.plain_flat_quant(*arrays)
    assert_same(ours.values, codes)
    assert_same(codes, peers.plain_flat_quant(*arrays, batch=2)[0])
    np.testing.assert_allclose(ours.scale, scales, rtol=1e-6)
    fp4 = jaxcube.flat_quant_mx(*arrays)
    assert_same(fp4, peers.plain_flat_quant_mx(*arrays))
    flat = ours._replace(values=codes.reshape(5, -1))
    for pair, line in ((flat, peers.dequantized), (fp4, peers.dequantized_fp4)):
        for peer in peers.in_both(line, *pair).values():
            np.testing.assert_array_equal(jaxcube.dequantize(pair), peer())


def test_the_product_and_layout_peers_give_our_results():
    a, b = integers((3, 64), 8), integers((64, 48), 4)
    packed = jaxcube.pack_int4(b)
    assert_same(packed, layouts.packed(np, np.asarray(b), "uint8"))
    ours = jaxcube.w4a8_matmul(a, packed, 1.5)
    for peer in (products.plain_w4a8, products.w4a8_by_nibbles):
        assert_same(ours, peer(a, packed, 48, False))
        assert_same(ours, peer(a, jaxcube.pack_int4(b.T), 48, True))
    lines = {"NZ": (layouts.to_nz, layouts.from_nz), "ZN": (layouts.to_zn, layouts.from_zn)}
    for name, (there, back) in lines.items():
        assert_same(jaxcube.to_format(b, name), there(jnp, b))
        assert_same(b, back(jnp, there(jnp, b), b.shape))


def test_a_row_goes_from_the_clock_to_the_chart(capsys):
    case = layouts.row("pack_int4", "toy", partial(layouts.packed, word="u1"), integers((2, 4), 4))
    print_row(*COLUMNS, header=True)
    print_row(*measure(case))
    (row,) = read_rows(capsys.readouterr().out)
    assert float(row["Ratio"]) == pytest.approx(float(row["Peer"]) / float(row["Warm"]), rel=0.02)
    assert [label.get_text() for label in chart.draw([row]).axes[0].get_yticklabels()] == [
        "pack_int4"
    ]


def test_the_quantizer_peers_give_our_results():
    x = integers((4, 128), 8, "float32")
    for q in quantizers.QUANTIZERS:
        ours = jaxcube.quantize(x, q)
        assert np.mean(ours.values == quantizer_peers.plain_quantize(x, q)[0]) > 0.99
        restored = quantizer_peers.plain_dequantize(ours)
        np.testing.assert_array_equal(jaxcube.dequantize(ours), restored, strict=True)


def test_the_manual_has_each_row_that_make_bench_times():
    table = PAGE.read_text(encoding="utf-8").split("## The table")[1].split("\n## ")[0]
    listed = {(row["Function"], row["Work"]) for row in read_rows(table)}
    by_function = [item for area in headline.ROWS.values() for item in area.items()]
    assert listed == {(function, work) for function, works in by_function for work in works}
