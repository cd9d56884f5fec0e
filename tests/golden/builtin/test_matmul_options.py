import copy

import numpy as np
import pytest

from jaxcube import golden, tiling
from tests.golden.files import load

SIZES = {"m": 32, "n": 48, "k": 64}
ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "leaky-relu": lambda x: np.where(x < 0, x / 100, x),
    "silu": lambda x: x * np.exp(-np.logaddexp(0, -x)),
}


def kernel(folder, manifest, fault=None):
    """Sums in float64. A fault leaves one step out."""
    options, paths = manifest.options, [file.path for file in manifest.files]

    def read(path):
        array = load(folder, manifest, path)
        if manifest.file(path).format == "NZ":
            array = array.transpose(1, 2, 0, 3).reshape(array.shape[1] * 16, -1)
        return array.astype("u4").view("f4") if array.dtype == "u8" else array.astype("f8")

    a, b, *rest = map(read, paths[:-2])
    c = a[..., :-1] @ b[..., :-1, :] if fault == "k" else a @ b
    for name in filter(options.get, ("bias", "column_scale", "row_scale")):
        values = rest.pop(0)
        if name != fault:
            c = (
                c + values
                if name == "bias"
                else c * values[..., None]
                if "row" in name
                else c * values
            )
    c = ACTIVATIONS[None if fault == "activation" else options.get("activation")](c)
    if options.get("out_format"):
        c = c.reshape(2, 16, 3, 16).transpose(2, 0, 1, 3)
    c.astype(options["out_dtype"]).tofile(folder / manifest.outputs[0].path)


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ({"a_format": "NZ", "b_format": "nz", "out_format": "FRACTAL_NZ"}, "k"),
        ({"activation": "relu", "bias": True}, "activation"),
        ({"activation": "leaky-relu"}, "activation"),
        ({"activation": "silu", "out_dtype": "float32"}, "k"),
        ({"column_scale": True}, "column_scale"),
        ({"row_scale": True}, "row_scale"),
        ({"dtype": "int8", "column_scale": True, "scale_words": True}, "column_scale"),
        ({"dtype": "int8", "column_scale": True, "row_scale": True}, "row_scale"),
        ({"batch": 3, "bias": True}, "k"),
        ({"bias": True, "bias_dtype": "float16"}, "bias"),
        ({"bias": True, "files": "bias=b.bin,golden=c,output=out/c"}, "bias"),
        ({"files": {"a": "input/x2_gm.bin", "b": "input/x1_gm.bin"}}, "k"),
    ],
    ids=str,
)
def test_an_honest_kernel_passes_and_a_faulty_one_fails(tmp_path, options, fault):
    for data in ("random", "exact"):
        manifest = golden.matmul(tmp_path, **SIZES, **options, data=data)
        kernel(tmp_path, manifest)
        assert golden.compare(tmp_path)
        kernel(tmp_path, manifest, fault)
        assert not golden.compare(tmp_path)


def test_a_given_tiling_is_checked_and_written(tmp_path):
    own = tiling.plan(32, 48, 64, out_dtype="float16", cores=1, base_m=16, base_n=16)
    tiling.save(tmp_path / "own.json", own)
    golden.matmul(tmp_path / "a", **SIZES, tiling=tmp_path / "own.json")
    assert (tmp_path / "a/input/input_tiling.bin").read_bytes() == own.to_bytes()
    with pytest.raises(ValueError, match="does not suit this product"):
        golden.matmul(tmp_path / "b", **SIZES, tiling=copy.replace(own, base_m=7))
