"""Install a wheel and a git URL outside the checkout, and run the README's example with each.

The dependencies come from the environment that runs this script.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet"]


def modules(package: Path) -> set[Path]:
    return {path.relative_to(package) for path in package.rglob("*.py", recurse_symlinks=True)}


def check(source: str, target: Path) -> None:
    subprocess.run([*PIP, "install", "--no-deps", "--target", target, source], check=True)
    added = {path.name for path in target.iterdir() if path.suffix != ".dist-info"} - {"bin"}
    assert added == {"jaxcube"}, added
    assert modules(target / "jaxcube") == modules(ROOT / "jaxcube")
    assert (target / "jaxcube" / "py.typed").exists()
    example = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[0]
    is_this_copy = f"assert jaxcube.devices.__file__.startswith({str(target)!r})"
    subprocess.run([sys.executable, "-c", example + is_this_copy], cwd=target, check=True)


with tempfile.TemporaryDirectory() as name:
    folder = Path(name).resolve()
    subprocess.run(["git", "clone", "--quiet", ROOT, folder / "clone"], check=True)
    subprocess.run([*PIP, "wheel", "--no-deps", "-w", folder, folder / "clone"], check=True)
    check(str(next(folder.glob("*.whl"))), folder / "from-wheel")
    check(f"git+{ROOT.as_uri()}", folder / "from-git")
print("A wheel and a git URL each install, and run the README's example.")
