"""Runs every example of the user's manual as written, in a shell, from the installed wheel and from the git URL.

Each gets a fresh virtual environment outside the checkout, so this takes many minutes and `make test-install` alone
runs it. The git URL is that of a clone, which has only what is committed.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from test_docs import MANUAL, ROOT, assert_as_shown, cut_like, examples_in, python_in, recipes_in

TORCH = os.environ.get("TORCH", "torch==2.13.0")
NEEDS_THE_EXTRA = "gpt2.py"
PAGES = [page for page in MANUAL if "```" in page.read_text("utf-8")]


def do(*command):
    subprocess.run(list(map(str, command)), check=True, stdin=subprocess.DEVNULL)


class Installation:
    """gradtrace in a virtual environment of its own, as a user has it."""

    def __init__(self, folder, requirement):
        self.programs, self._requirement = folder / "bin", requirement
        do(sys.executable, "-m", "venv", folder)
        self._pip_install(TORCH)  # first, so that nothing pulls in another build of it
        self.install()

    def install(self, extra=""):
        self._pip_install(f"gradtrace{extra} @ {self._requirement}")

    def _pip_install(self, requirement):
        do(self.programs / "pip", "install", "--quiet", requirement)

    def printed_by(self, command):
        """Exit code 1 is a finding or a difference. train.py has neither, and Python also gives 1 for an exception."""
        environment = {**os.environ, "PATH": f"{self.programs}{os.pathsep}{os.defpath}"}
        done = subprocess.run(
            command, shell=True, env=environment, input="", capture_output=True, encoding="utf-8", timeout=600
        )
        is_answer = (
            done.returncode == 1 and command.startswith("gradtrace") and "train.py" not in command and done.stdout
        )
        assert done.returncode == 0 or is_answer, f"{command}\n{done.stdout}{done.stderr}"
        return done.stdout


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONPATH", raising=False)
        if request.param == "wheel":
            do(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", folder, ROOT)
            requirement = next(folder.glob("*.whl")).as_uri()
        else:
            do("git", "clone", "--quiet", ROOT, folder / "clone")
            requirement = f"git+file://localhost{folder / 'clone'}"  # after a name, pip takes no URL without a host
        yield Installation(folder / "venv", requirement)
    shutil.rmtree(folder)


@pytest.fixture(autouse=True)
def samples(folder):
    """All that the examples get of a clone: the samples, with a history for `--rev`."""
    shutil.copytree(ROOT / "sample_models", "sample_models", ignore=shutil.ignore_patterns("__pycache__"))
    do("git", "init", "--quiet")
    do("git", "add", ".")
    for _ in range(2):
        do("git", "-c", "user.name=A", "-c", "user.email=a@example.com", "commit", "-qm", "Samples", "--allow-empty")


def test_the_package_is_the_installed_one(installed):
    where = installed.printed_by("python -c 'import gradtrace_cli; print(gradtrace_cli.__file__)'")
    assert Path(where.strip()).is_relative_to(installed.programs.parent)
    assert "gradtrace" in installed.printed_by("gradtrace --version")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_example_runs(installed, page, write):
    for command in recipes_in(page):
        if NEEDS_THE_EXTRA not in command:
            installed.printed_by(command)
    for command, shown in examples_in(page):
        assert_as_shown(cut_like(shown, installed.printed_by(command)), shown, command)
    if source := python_in(page):
        installed.printed_by(f"python {write(source, 'example.py')}")


def test_the_examples_that_need_an_extra_run(installed):
    """This comes last, so that the others have run without transformers."""
    installed.install("[gpt2]")
    commands = {command for page in PAGES for command in recipes_in(page) if NEEDS_THE_EXTRA in command}
    assert commands
    for command in commands:
        installed.printed_by(command)
