"""The built wheel, installed outside the checkout beside the dependencies that are already here."""

import json
import os
import site
import subprocess
import sys
import venv
from pathlib import Path
from xml.etree import ElementTree

import pytest

CHECKOUT = Path(__file__).parent.parent


def run(*command):
    done = subprocess.run(command, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_three_commands_from_an_installed_wheel(tmp_path, write, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, CHECKOUT)
    venv.create(tmp_path / "venv")
    programs = tmp_path / "venv" / ("Scripts" if os.name == "nt" else "bin")
    python = programs / ("python.exe" if os.name == "nt" else "python")
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", *tmp_path.glob("*.whl"))
    # Folders named in a .pth file do not have their own .pth files read, so the editable install stays out of sight.
    packages = Path(run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip())
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    assert run(python, "-c", "import gradtrace_cli; print(gradtrace_cli.__file__)").startswith(str(packages))

    write(
        """
        import torch

        x = torch.tensor(5.0, requires_grad=True)
        loss = 2 * x + 3 * x + x**2
        loss.backward()
        """,
        "model.py",
    )
    gradtrace = programs / "gradtrace"
    assert "15" in run(gradtrace, "leaves", "model.py")
    paths = json.loads(run(gradtrace, "paths", "--from", "x", "--to", "loss", "--json"))
    assert [row["grad"]["values"] for row in paths["rows"]] == [[10], [3], [2]]
    run(gradtrace, "render", "-o", "graph.svg")
    assert "loss" in "".join(ElementTree.parse("graph.svg").getroot().itertext())
    # The page's script and styles are data files, which a wheel can leave out.
    run(gradtrace, "render", "-o", "graph.html")
    assert "<script" in Path("graph.html").read_text(encoding="utf-8")
    history = CHECKOUT / "tests" / "data" / "format2.gtrace"
    run(gradtrace, "render", history, "-o", "run.html")
    assert "pointermove" in Path("run.html").read_text(encoding="utf-8")
