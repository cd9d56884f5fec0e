"""What the tests of golden files do to folders, with none of the product's reading code."""

import shutil

import numpy as np


def contents(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def load(folder, manifest, part):
    """The one file with `part` in its name; 4-bit codes come as int8, read as int4."""
    (file,) = (file for file in manifest.files if part in file.path)
    shape = file.layout.shape
    if file.layout.dtype.name in ("int4", "float4_e2m1fn"):
        raw = np.fromfile(folder / file.path, np.int8).reshape(*shape[:-1], -1)
        return np.stack([raw << 4 >> 4, raw >> 4], -1).reshape(*shape[:-1], -1)[..., : shape[-1]]
    return np.fromfile(folder / file.path, file.layout.dtype, np.prod(shape)).reshape(shape)


def packed(codes):
    pairs = (np.asarray(codes).astype(np.int8) & 15).astype(np.uint8).reshape(-1, 2)
    return pairs[:, 0] | pairs[:, 1] << 4


def run_perfect_kernel(folder, manifest):
    for output in manifest.outputs:
        shutil.copyfile(folder / output.golden, folder / output.path)
