"""`jaxcube.golden` in this process, and its commands as whole processes, beside NumPy scripts."""

import compileall
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import golden_peers
from benchmarks.cases import Case
from jaxcube import golden

ROOT = Path(__file__).parents[2]
JAXCUBE = [sys.executable, "-m", "jaxcube"]
SCRIPT = [sys.executable, golden_peers.__file__]

# The peer's arguments: tiny, usual and ten times that, which also run as commands; then odd
# shapes and other dtypes.
JOBS = {
    "flat_quant": [
        (4, 16, 16),
        (4096, 64, 64),
        (40960, 64, 64),
        (1001, 43, 100),
        (4096, 64, 64, "bfloat16"),
    ],
    "w4a8": [(16, 16, 16), (860, 4535, 5712), (8600, 4535, 5712), (1, 4097, 11001)],
    "matmul": [
        (16, 16, 16),
        (1024, 2048, 2048),
        (10240, 2048, 2048),
        (1001, 333, 4099),
        *((1024, 2048, 2048, dtype) for dtype in ("bfloat16", "float32", "int8")),
    ],
    "philox": [(1024,), (1 << 23,), (10 << 23,), (1_000_003,)],
    "clamp": [
        (128,),
        (1 << 21,),
        (10 << 21,),
        (1_000_003,),
        *((1 << 21, dtype) for dtype in ("float16", "int32")),
    ],
}
OPTIONS = {
    "flat_quant": lambda k, m, n, dtype="float16": {"shape": f"{k},{m},{n}", "dtype": dtype},
    "w4a8": lambda m, n, k: {"m": m, "n": n, "k": k},
    "matmul": lambda m, n, k, dtype="float16": {"m": m, "n": n, "k": k, "dtype": dtype},
    "philox": lambda count: {"count": count},
    "clamp": lambda count, dtype="float32": {"count": count, "dtype": dtype, "mode": 1},
}


def either_way(c: np.ndarray) -> np.ndarray:
    """Directions at random, since errors of one sign are a fault."""
    return np.random.default_rng(1).choice(np.array([-9, 9], c.dtype), c.shape)


# What a kernel may have done to its golden, and the exit status that follows.
OUTPUTS = {
    "equal": (lambda c: c, 0),
    "all off by an ulp": (lambda c: np.nextafter(c, either_way(c)), 0),
    "tail unwritten": (lambda c: np.where(np.arange(len(c))[:, None] < len(c) * 0.9, c, 0), 1),
    "all wrong": (lambda c: c[::-1], 1),
}
PAIRS = [
    ((16, 16), "float16", "equal"),
    ((16, 16), "float16", "all wrong"),
    ((2048, 2048), "float16", "equal"),
    ((1001, 4099), "float16", "all wrong"),
    ((20480, 2048), "float32", "equal"),
    ((20480, 2048), "float32", "tail unwritten"),
    *(((2048, 2048), "float32", output) for output in OUTPUTS),
]


def run(*command: object, status: int = 0) -> None:
    process = subprocess.run(list(map(str, command)), cwd=ROOT, capture_output=True, text=True)
    if process.returncode != status:
        raise RuntimeError(f"{command} exited {process.returncode}: {process.stderr}")


def in_new_folder(write: Callable[[str], object]) -> Callable[[], None]:
    def call() -> None:
        with tempfile.TemporaryDirectory() as folder:
            write(folder)

    return call


def writing(op: str, job: tuple[object, ...], as_command: bool) -> Case:
    options = OPTIONS[op](*job)
    flags = [f"--{name}={value}" for name, value in options.items()]
    work, name = " ".join(flags).replace("=", " "), op.replace("_", "-")
    if as_command:
        ours = in_new_folder(lambda folder: run(*JAXCUBE, "golden", name, *flags, "-o", folder))
        peer = in_new_folder(lambda folder: run(*SCRIPT, op, folder, *job))
        return Case(f"jaxcube golden {name}", work, ours, peers={"NumPy script": peer})
    ours = in_new_folder(partial(getattr(golden, op), **options))
    peer = in_new_folder(lambda folder: getattr(golden_peers, op)(folder, *job))
    return Case(f"golden.{op}", work, ours, peers={"NumPy": peer})


def comparing(
    work: str, paths: list[Path], options: dict[str, str], peer: tuple[object, ...], status: int
) -> Iterator[Case]:
    """The function, and then the command."""
    ours, theirs = partial(golden.compare, *paths, **options), partial(golden_peers.compare, *peer)
    yield Case("golden.compare", work, ours, peers={"NumPy": theirs})
    flags = [f"--{name}={value}" for name, value in options.items()]
    command = partial(run, *JAXCUBE, "compare", *paths, *flags, status=status)
    script = partial(run, *SCRIPT, "compare", *peer)
    yield Case("jaxcube compare", work, command, peers={"NumPy script": script})


def pairs(folder: Path) -> Iterator[Case]:
    paths = [folder / "output.bin", folder / "golden.bin"]
    for (rows, columns), dtype, output in PAIRS:
        expected = np.random.default_rng(0).standard_normal((rows, columns), "f4").astype(dtype)
        spoil, status = OUTPUTS[output]
        for path, array in zip(paths, (spoil(expected), expected), strict=True):
            np.ascontiguousarray(array).tofile(path)
        options = {"dtype": dtype, "shape": f"{rows}x{columns}"}
        work = f"{rows}x{columns} {dtype}, {output}"
        function, command = comparing(work, paths, options, (*paths, dtype), status)
        yield from (function, command) if (rows, dtype) != (2048, "float32") else (function,)
    report = golden.compare(*paths, **options)
    yield Case("golden.plot", work, partial(golden.plot, report, folder / "map.png"))


def folders(folder: Path) -> Iterator[Case]:
    """The peer compares the largest output as it is stored, and checks no checksum."""
    for write, options, dtype in (
        (golden.flat_quant, {"shape": "20480,64,64"}, "uint8"),
        (golden.philox, {"count": 10 << 21}, "float32"),
    ):
        manifest = write(folder, **options)
        for output in manifest.outputs:
            shutil.copyfile(folder / output.golden, folder / output.path)
        work = f"folder of {manifest.op} {next(iter(options.values()))}, equal"
        peer = (folder / output.path, folder / output.golden, dtype)
        yield from comparing(work, [folder], {}, peer, 0)
    yield Case("golden.Manifest.read", manifest.op, partial(golden.Manifest.read, folder))


def cases() -> Iterator[Case]:
    for package in ("jaxcube", "jaxcube/devices"):  # as installing it would
        compileall.compile_dir(ROOT / package, quiet=1)
    yield Case("jaxcube --help", "", partial(run, *JAXCUBE, "--help"))
    for op, jobs in JOBS.items():
        yield from (writing(op, job, as_command=False) for job in jobs)
        yield from (writing(op, job, as_command=True) for job in jobs[:3])
    for rows in (pairs, folders):
        with tempfile.TemporaryDirectory() as folder:
            yield from rows(Path(folder))
