"""`case.h`: a case's sizes, options, files and tiling struct, for a host in C or C++.

Users' text appears only in string literals, with every doubtful byte escaped.
"""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxcube.golden.writing._job import Job
from jaxcube.golden.writing._tensor import Tensor

HEADER = "case.h"
_RESERVED = """alignas alignof and asm auto bitand bitor bool break case catch char class compl
concept const constexpr continue decltype default delete do double else enum explicit export
extern false float for friend goto if inline int long mutable namespace new noexcept not nullptr
operator or private protected public register requires restrict return short signed sizeof
static struct switch template this throw true try typedef typeid typename typeof union unsigned
using virtual void volatile while xor INFINITY NAN"""


def header(job: Job, sizes: Mapping[str, int]) -> bytes:
    goldens = {each.path: each for each in job.goldens}
    groups: list[Mapping[str, Any]] = [
        {"op": job.op, **sizes, **job.launch},
        {f"option_{name}": value for name, value in job.options.items() if name not in sizes},
        *(_about("input", each.tensor, file=each.path) for each in job.inputs),
        *(_about("output", goldens[o.golden], file=o.path, golden=o.golden) for o in job.outputs),
    ]
    lines = ["/* Written by jaxcube golden. Paths are relative to this file's folder. */"]
    lines += ["#ifndef JAXCUBE_CASE_H", "#define JAXCUBE_CASE_H", ""]
    lines += ["#include <math.h>", "#include <stdint.h>"]
    taken: set[str] = set()
    for group in groups:
        lines.append("")
        for name, value in group.items():
            if value is not None and not (isinstance(value, tuple | list) and not value):
                lines.append(f"#define {_name(f'CASE_{name.upper()}', taken)} {_literal(value)}")
    for each in job.inputs:
        if each.struct is not None:
            kind = _name(f"Case{each.tensor.name.title().replace('_', '')}", taken)
            members = _members(each.struct.dtype, "    ")
            lines += ["", "#pragma pack(push, 1)", "typedef struct {", *members, f"}} {kind};"]
            value = f"{_name(f'CASE_{each.tensor.name.upper()}', taken)} = {_literal(each.struct)}"
            lines += ["#pragma pack(pop)", f"static const {kind} {value};"]
    return "\n".join([*lines, "", "#endif", ""]).encode("ascii")


def _about(role: str, tensor: Tensor, **paths: str) -> dict[str, Any]:
    facts = {
        **paths,
        "dtype": tensor.dtype.name,
        "format": tensor.format,
        "rank": len(tensor.shape),
        "shape": tensor.shape,
        "elements": math.prod(tensor.shape),
        "bytes": tensor.layout.nbytes,
    }
    return {f"{role}_{tensor.name}_{key}": value for key, value in facts.items()}


def _name(text: str, taken: set[str]) -> str:
    """An identifier that is not yet taken."""
    name = re.sub(r"\W|^(?=\d)", "_", text, flags=re.ASCII)
    while name in taken:
        name += "_"
    taken.add(name)
    return name


def _layout(dtype: np.dtype) -> Iterator[tuple[str | None, np.dtype]]:
    """A struct's fields in the order of their offsets, and its gaps as bytes with no name."""
    fields: Any = dtype.fields
    end = 0
    for name in (*sorted(dtype.names or (), key=lambda name: fields[name][1]), None):
        offset = dtype.itemsize if name is None else fields[name][1]
        if offset > end:
            yield None, np.dtype(("u1", offset - end))
        if name is not None:
            yield name, dtype[name]
            end = offset + dtype[name].itemsize


def _members(dtype: np.dtype, indent: str) -> Iterator[str]:
    taken = set(_RESERVED.split())
    for field, kind in _layout(dtype):
        name = _name(field or "padding", taken) + "".join(f"[{size}]" for size in kind.shape)
        if kind.base.names:
            yield from (
                f"{indent}struct {{",
                *_members(kind.base, indent + "    "),
                f"{indent}}} {name};",
            )
        else:
            plain = _c_type(kind.base).name
            c_name = {"float32": "float", "float64": "double"}.get(plain, f"{plain}_t")
            yield f"{indent}{c_name} {name};"


def _c_type(dtype: np.dtype) -> np.dtype:
    """A type that C lacks, such as float16, is held as its bits."""
    known = dtype.kind in "iu" or dtype in (np.float32, np.float64)
    return dtype if known else np.dtype(f"u{dtype.itemsize}")


def _literal(value: Any) -> str:
    if isinstance(value, np.void) and value.dtype.names:
        value = [value[name] if name else [0] for name, _ in _layout(value.dtype)]
    if isinstance(value, list | tuple | np.ndarray):
        return f"{{{', '.join(map(_literal, value))}}}"
    suffix = "f" * isinstance(value, np.float32)
    if isinstance(value, np.generic):
        value = value.view(_c_type(value.dtype)).item()
    if isinstance(value, float):
        text = repr(value) + suffix * math.isfinite(value)
        return text.replace("inf", "INFINITY").replace("nan", "NAN")
    if isinstance(value, int) and -(2**63) <= value < 2**64:
        return "INT64_MIN" if value == -(2**63) else f"{value:d}" + "ULL" * (value >= 2**63)
    raw = str(value).encode(errors="surrogateescape")
    escaped = re.sub(rb'[^ -~]|["\\?]', lambda found: b"\\%03o" % found[0][0], raw)
    return f'"{escaped.decode()}"'
