"""Lists in the format of upstream's test kit, with bare reference functions."""

import ast
import csv
import math
import os
import shlex
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from jaxcube import golden
from jaxcube.cli import app
from jaxcube.golden import Manifest

REFERENCES = Path(__file__).parents[3] / "examples/references.py"
ROW = {
    "testcase_name": "case",
    "op_name": "any",
    "input_shapes": "((4, 64),)",
    "input_dtypes": "('float',)",
    "output_shapes": "((4, 64),)",
    "output_dtypes": "('float32',)",
}


def write(function=lambda x: x, **cells):
    with open("kit.csv", "w", newline="") as file:
        csv.writer(file).writerows(zip(*(ROW | cells).items(), strict=True))
    return golden.write_cases(function, "kit.csv", "cases")


def arrays(role, folder="cases/case"):
    return [
        np.fromfile(f"{folder}/{file.path}", file.layout.dtype).reshape(file.layout.shape)
        for file in Manifest.read(folder).files
        if file.role == role
    ]


def test_inputs_come_in_order_and_attributes_by_name():
    def affine(x, bias, weight, *, shift, dtype):
        assert bias is None and weight.shape == () and dtype == 27
        return x * weight + shift, None, x.sum(1) > 0

    assert write(
        affine,
        input_shapes="[[4, 64], None, []]",
        input_dtypes="['float', 'hifloat8', 'float32']",
        output_shapes="((4, 64), None, (4,))",
        output_dtypes="('float16', 'int8', 'bool')",
        attributes="{'shift': 1.00E-01, 'dtype': 27, '#enable_pad': TRUE}",
    )
    (x, weight), (y, positive) = arrays("input"), arrays("golden")
    assert -2 <= x.min() < -1.8 and 1.8 < x.max() <= 2
    np.testing.assert_array_equal(y, (x * weight + 0.1).astype(np.float16), strict=True)
    np.testing.assert_array_equal(positive, x.sum(1) > 0, strict=True)
    manifest = Manifest.read("cases/case")
    assert [file.path for file in manifest.files[:2]] == ["input/x.bin", "input/weight.bin"]
    assert (manifest.options["shift"], manifest.options["attribute_dtype"]) == (0.1, 27)


def test_inputs_may_have_the_names_of_options():
    def add(self, data, output, seed, dtype, *, force):
        return self + data + output + seed + dtype + force

    assert write(add, input_shapes=str([(4, 64)] * 5), attributes="{'force': 1}")
    np.testing.assert_array_equal(arrays("golden")[0], sum(arrays("input")) + 1)


def test_lists_of_tensors():
    assert write(
        lambda xs, ys, scale: [x + y * scale for x, y in zip(xs, ys, strict=True)],
        input_shapes="(((3,), (0, 2), (2, 5)), ((3,), (0, 2), (2, 5)), (1,))",
        input_dtypes="(('int32',), ('int32',), 'int32')",
        output_shapes="(((3,), (0, 2), (2, 5)),)",
        output_dtypes="(('int32',),)",
        input_data_ranges="(((1, 1), (2, 2), (3, 3)), ((10, 10),))",
        precision_tolerances="(((0.5, 0.25),),)",
    )
    assert [each.tolist() for each in arrays("golden")] == [[101] * 3, [[103] * 5] * 2]
    assert {(each.rtol, each.share) for each in Manifest.read("cases/case").outputs} == {
        (0.5, 0.25)
    }


@pytest.mark.parametrize(
    ("ranges", "dtype", "first", "second"),
    [
        ("(3, 5)", "int8", {3, 4, 5}, {3, 4, 5}),
        ("((7, 7), None)", "int64", {7}, {-2, -1, 0, 1, 2}),
        ("((0, 0, 9, -9),)", "int16", {0, 9, -9}, {0, 9, -9}),
        ("", "uint8", {0, 1, 2}, {0, 1, 2}),
        ("((0.01, 0.5), (0.5, 2.5))", "int32", {0}, {1, 2}),
        ('((1, 1, nan, -inf), (float("inf"), inf))', "bfloat16", {1, "nan", -math.inf}, {math.inf}),
    ],
)
def test_ranges(ranges, dtype, first, second):
    shapes = "((4, 64), (4, 64))"
    assert write(lambda a, b: a, input_shapes=shapes, input_dtypes=dtype, input_data_ranges=ranges)
    found = [{v if v == v else "nan" for v in a.astype(float).flat} for a in arrays("input")]
    assert found == [first, second]


def test_an_attribute_gives_the_values_of_the_input_of_its_name():
    assert write(
        lambda x, axes: x.sum(tuple(axes)),
        input_shapes="((4, 64), (1,))",
        input_dtypes="(float, int64)",
        output_shapes="((64,),)",
        attributes="{'axes': [0]}",
    )
    assert arrays("input")[1].tolist() == [0]


def test_nz_is_stored_in_fractals_and_computed_on_logically():
    assert write(
        lambda x: x.T,
        input_shapes="((3, 2, 16, 8),)",
        input_formats="('FRACTAL_NZ',)",
        input_ori_shapes="((20, 17),)",
        output_shapes="((17, 20),)",
        output_formats="('NCHW',)",
    )
    (x,), (y,) = arrays("input"), arrays("golden")
    assert y.all()
    for row, column in np.ndindex(32, 24):
        expected = y[column, row] if row < 20 and column < 17 else 0
        assert x[column // 8, row // 16, row % 16, column % 8] == expected


@pytest.mark.parametrize(
    ("wrong", "error", "passes"), [(256, 0.19, True), (16, 5, True), (17, 0.22, False)]
)
def test_the_tolerance_is_that_of_isclose_with_a_share(wrong, error, passes):
    tolerances = {"precision_tolerances": "((0.01, 0.0625),)", "absolute_precision": "1.00E-01"}
    assert write(input_data_ranges="(10, 10)", **tolerances)
    (y,) = arrays("golden")
    y.flat[:wrong] += error * (-1) ** np.arange(wrong)
    y.tofile(f"cases/case/{Manifest.read('cases/case').outputs[0].path}")
    assert bool(golden.compare_cases("cases")) is passes


@pytest.mark.parametrize(
    ("cells", "reason"),
    [
        ({"input_dtypes": "('complex64',)"}, "got 'complex64'"),
        ({"input_dtypes": "('float', 'float')"}, "2 entries for 1 shapes"),
        ({"input_shapes": "((4, -1),)"}, "each size in input_shapes"),
        ({"input_shapes": "((4, 2**6),)"}, "must be a Python literal"),
        ({"attributes": "{'a': __import__('os').mkdir('ran')}"}, "must be a Python literal"),
        ({"attributes": "(" * 5000}, "must be a Python literal"),
        ({"attributes": "{'axis': 1}"}, "unexpected keyword argument 'axis'"),
        ({"input_formats": "('NC1HWC0',)"}, "got NC1HWC0"),
        ({"input_formats": "('FRACTAL_NZ',)"}, "input_ori_shapes"),
        ({"input_formats": "FRACTAL_NZ", "input_ori_shapes": "(4, 4)"}, "as (1, 1, 16, 8)"),
        ({"input_data_ranges": "((2, 1),)"}, "in order"),
        ({"input_data_ranges": "(('a', 1),)"}, "tuples of numbers"),
        ({"precision_tolerances": "((0.1, 2),)"}, "share"),
        ({"output_shapes": "((4, 63),)"}, "with the shape [4, 64]"),
        ({"output_shapes": "((4, 64), (4,))"}, "must return 2 results"),
        ({"output_shapes": ""}, "output_shapes is empty"),
        ({"manual_input_binaries": "('x.bin',)"}, "manual_input_binaries"),
        ({"is_enabled": "perhaps"}, "is_enabled must be true or false"),
    ],
)
def test_a_row_that_cannot_be_served_says_why(cells, reason):
    error = write(**cells).error
    assert error.startswith("case was not served") and reason in error
    assert os.listdir("cases") == ["jaxcube-cases.json"] and not Path("ran").exists()


def test_the_manifests_command_makes_the_case_again():
    Path("ref.py").write_text("def scale(x, *, by):\n    return x * by\n")
    write()
    line = "golden ref.py:scale --cases kit.csv -o cases --set by=3 --seed 5 --data edge --header"
    assert CliRunner().invoke(app, line).exit_code == 0
    manifest = Manifest.read("cases/case")
    assert (manifest.options["seed"], manifest.options["data"]) == (5, "edge")
    result = CliRunner().invoke(app, [*shlex.split(manifest.command)[1:], "-o", "again"])
    assert result.exit_code == 0, result.output
    assert Manifest.read("again/case") == manifest


@pytest.mark.parametrize(
    "name", ["add_rms_norm", "layer_norm_v3", "log_softmax_v2", "rms_norm", "softmax_v2"]
)
def test_the_smallest_rows_of_upstreams_lists_are_served(shared, name):
    path = shared(f"data/case_lists/ttk_kernel_{name}_st.csv")
    with open(path, encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if row["is_enabled"] != "0"]
    rows.sort(key=lambda row: math.prod(ast.literal_eval(row["input_shapes"])[0]))
    only = [row["testcase_name"] for row in rows[:3]]
    assert golden.write_cases(f"{REFERENCES}:{name}", path, "cases", only=only)
    for row in rows[:3]:
        for role, side in (("input", "input"), ("golden", "output")):
            found = arrays(role, f"cases/{row['testcase_name']}")
            shapes, dtypes = (ast.literal_eval(row[f"{side}_{c}"]) for c in ("shapes", "dtypes"))
            assert [each.shape for each in found] == list(map(tuple, shapes))
            assert [each.dtype.name for each in found] == list(dtypes)
            assert all(np.isfinite(each.astype(float)).all() for each in found)
