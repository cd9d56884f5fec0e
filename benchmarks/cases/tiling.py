"""The planner and what goes with it. Only the record has peers: nothing else plans without CANN."""

import ctypes
import struct
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.cases import Case
from jaxcube import tiling
from jaxcube.devices import Ascend
from jaxcube.tiling import CubeFormat, CubeTiling, DataType, PlatformInfo, TPosition

USUAL = (4096, 4096, 4096)
SHAPES = ((16, 16, 16), USUAL, (40960, 40960, 40960), (860, 4535, 5712))
INI = """\
[version]
SoC_version=Ascend910B2
[SoCInfo]
ai_core_cnt=24
[AICoreSpec]
l0_a_size=65536
l0_b_size=65536
l0_c_size=131072
l1_size=524288
ub_size=196608
"""


def describe(shape, **options):
    return ", ".join(["x".join(map(str, shape)), *(f"{k}={v}" for k, v in options.items())])


def planning():
    variants = [{"dtype": dtype} for dtype in ("bfloat16", "float32", "int8", "int4")]
    variants += [{"dtype": "fp8", "platform": "950"}, {"platform": "310P3"}, {"split_k": True}]
    for shape, options in [*((shape, {}) for shape in SHAPES), *((USUAL, v) for v in variants)]:
        work = describe(shape, **options)
        yield Case("tiling.plan", work, partial(tiling.plan, *shape, **options))
    for shape in SHAPES:
        t = tiling.plan(*shape)
        for function in (tiling.check, tiling.estimate):
            yield Case(f"tiling.{function.__name__}", describe(shape), partial(function, t))
    t = tiling.plan(*USUAL)
    others = (tiling.require_legal, tiling.buffer_use, tiling.with_derived_sizes)
    for function in (*others, tiling.as_document):
        yield Case(f"tiling.{function.__name__}", describe(USUAL), partial(function, t))


def build(kind, shape):
    builder = kind()
    builder.set_a_type(TPosition.GM, CubeFormat.ND, DataType.DT_FLOAT16)
    builder.set_b_type(TPosition.GM, CubeFormat.ND, DataType.DT_FLOAT16)
    builder.set_c_type(TPosition.GM, CubeFormat.ND, DataType.DT_FLOAT)
    builder.set_shape(*shape)
    if kind is tiling.MultiCoreMatmulTiling:
        builder.set_dim(24)
    if kind is tiling.BatchMatmulTiling:
        builder.set_batch_info_for_normal(8, 8, *shape)
    return builder.get_tiling()


def builders():
    for kind, shapes in (
        (tiling.MultiCoreMatmulTiling, SHAPES),
        (tiling.MatmulApiTiling, [USUAL]),
        (tiling.BatchMatmulTiling, [(128, 128, 64)]),
    ):
        for shape in shapes:
            yield Case(f"tiling.{kind.__name__}", describe(shape), partial(build, kind, shape))


def records(folder):
    t = tiling.plan(*USUAL)
    raw, fields, layout = t.to_bytes(), t.to_dict(), struct.Struct("<50i")

    class Struct(ctypes.LittleEndianStructure):
        _fields_ = tuple((name, ctypes.c_int32) for name in fields)

    pack = {"struct": lambda: layout.pack(*fields.values())}
    unpack = {
        "struct": lambda: dict(zip(fields, layout.unpack(raw), strict=True)),
        "ctypes": lambda: Struct.from_buffer_copy(raw),
    }
    yield Case("CubeTiling.to_bytes", "200 bytes", t.to_bytes, peers=pack)
    yield Case("CubeTiling.from_bytes", "200 bytes", partial(t.from_bytes, raw), peers=unpack)
    yield Case("CubeTiling.to_dict", "50 fields", t.to_dict)
    yield Case("CubeTiling.from_dict", "50 fields", partial(CubeTiling.from_dict, fields))
    for name in ("t.bin", "t.json"):
        tiling.save(folder / name, t)
        yield Case("tiling.save", name, partial(tiling.save, folder / name, t))
        yield Case("tiling.load", name, partial(tiling.load, folder / name))
    (folder / "chip.ini").write_text(INI)
    yield Case("PlatformInfo.named", "910B2", partial(PlatformInfo.named, "910B2"))
    yield Case(
        "PlatformInfo.from_ini", "10 lines", partial(PlatformInfo.from_ini, folder / "chip.ini")
    )


def flat_quant_plans():
    for chip, shape, options in (
        ("910B2", (4, 16, 16), {}),
        ("910B2", (4096, 64, 64), {}),
        ("910B2", (40960, 64, 64), {"dtype": "bfloat16"}),
        ("910B2", (999, 255, 254), {}),
        ("950", (4096, 64, 64), {"mx": True}),
    ):
        call = partial(Ascend(chip).plan_flat_quant, shape, **options)
        yield Case("Ascend.plan_flat_quant", describe(shape, **options), call, device=chip)
    plan = partial(Ascend("910B2").plan_flat_quant, (4096, 64, 64))
    work = "4096x64x64, with its buffers"
    yield Case("Ascend.plan_flat_quant", work, lambda: dict(plan().buffers), device="910B2")


def commands(folder):
    for words in (["tile", "4096x4096x4096"], ["tile", "--check", "t.json", "--json"], ["devices"]):
        command = [sys.executable, "-m", "jaxcube", *words]
        run = partial(subprocess.run, command, cwd=folder, capture_output=True, check=True)
        yield Case(f"jaxcube {words[0]}", " ".join([*words[1:], "(a new process)"]), run)


def cases():
    with tempfile.TemporaryDirectory() as folder:
        yield from planning()
        yield from builders()
        yield from records(Path(folder))
        yield from flat_quant_plans()
        yield from commands(Path(folder))
