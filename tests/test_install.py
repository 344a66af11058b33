"""The README's script, and the example from an installed wheel and from a git URL."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import heldout as ho

ROOT = Path(__file__).resolve().parents[1]
UV = shutil.which("uv", path=f"{ROOT / '.tools' / 'bin'}{os.pathsep}{os.environ['PATH']}")


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_readme_script_runs():
    script = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    names = {}
    exec(script, names)
    scores = names["result"].summary.set_index("mechanism").log_score
    assert scores["emax"] > scores["linear"]
    assert "<html" in Path("report.html").read_text()


def installed(folder, requirement):
    if UV is None:
        pytest.skip("uv is not installed")
    run(UV, "venv", "--python", sys.executable, folder)
    pins = ["--constraints", ROOT / "constraints.txt"]
    run(UV, "pip", "install", "--python", folder, *pins, f"heldout[examples] @ {requirement}")
    return Path(folder, "bin").resolve()


@pytest.mark.slow
def test_the_example_runs_from_a_wheel_and_resolves_every_unit():
    if UV is None:
        pytest.skip("uv is not installed")
    run(UV, "build", "--wheel", "--python", sys.executable, "--out-dir", "dist", ROOT)
    (wheel,) = Path("dist").resolve().glob("*.whl")
    printed = run(installed("from-wheel", wheel.as_uri()) / "heldout", "example")
    assert "saturating" in printed
    assert Path("erlotinib.py").is_file()
    assert "<html" in Path("erlotinib-report.html").read_text()
    units = ho.load("erlotinib-result.nc").units
    assert len(units) == 18
    assert units.log_score.notna().all()


@pytest.mark.slow
def test_it_installs_from_a_git_url():
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    python = installed("from-git", f"git+{ROOT.as_uri()}") / "python"
    count = "from heldout.examples.erlotinib import table; print(table.volume.count())"
    assert run(python, "-c", count).strip() == "397"
