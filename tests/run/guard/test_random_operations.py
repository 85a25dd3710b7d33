"""Whatever a diverted script does to files, it sees what a plain one sees, and the real folder stays as it was."""

import json
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import file_worker
import pytest
from disk import snapshot
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gradtrace_cli.run.guard.workspace import Workspace

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the errors are Linux's")

PARTS = st.sampled_from(["a", "b", "d", "d", "e", "new", "to_a", "to_d", "nowhere"])
PATHS = st.one_of(
    PARTS,
    st.lists(PARTS, min_size=1, max_size=3).map("/".join),
    st.tuples(st.sampled_from(["./{}", "d/../{}", "d/e/{}", "d//{}"]), PARTS).map(lambda pair: pair[0].format(pair[1])),
    st.sampled_from(["d/", "new/", "d/e/"]),
)
OPERATIONS = st.sampled_from([*file_worker.OPERATIONS, "rename", "rename", "remove", "w", "mkdir"])
STEPS = st.lists(st.tuples(st.integers(0, 1), OPERATIONS, PATHS, PATHS, st.text("xyz", max_size=3)), max_size=25)


def fill(folder):
    (folder / "d" / "e").mkdir(parents=True)
    for name in ("a", "b", "d/a", "d/e/b"):
        (folder / name).write_text(f"real {name}")
    for link, target in {"to_a": "a", "to_d": "d/e", "nowhere": "new", "d/to_a": "../a"}.items():
        (folder / link).symlink_to(target)


@pytest.fixture
def workers(tmp_path):
    """One that is plain, and two that share a scratch folder as the ranks of a job do."""
    workspace = Workspace([str(tmp_path)], [], False, [])
    with ExitStack() as stack:
        stack.callback(workspace.close)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        arguments = ([], [workspace.settings.as_text()], [workspace.settings.as_text(), "guarded"])
        yield [
            stack.enter_context(subprocess.Popen([sys.executable, file_worker.__file__, *more], **pipes))
            for more in arguments
        ]


def ask(worker, folder, *operation):
    print(json.dumps([str(folder), *operation]), file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline())


@pytest.mark.parametrize("examples", [80, pytest.param(4000, marks=pytest.mark.slow)])
def test_a_diverted_script_sees_what_a_plain_one_sees(examples, workers, tmp_path):
    plain_worker, *ranks = workers

    @settings(
        max_examples=examples, deadline=None, database=None, derandomize=True, suppress_health_check=list(HealthCheck)
    )
    @given(STEPS)
    def check(steps):
        plain, diverted = (Path(tempfile.mkdtemp(dir=tmp_path), "deep", "down", "here") for _ in range(2))
        fill(plain)
        fill(diverted)
        before = snapshot(diverted.parents[2])
        for rank, *operation in [*steps, (0, "everything"), (1, "everything")]:
            assert ask(ranks[rank], diverted, *operation) == ask(plain_worker, plain, *operation), operation
        assert snapshot(diverted.parents[2]) == before

    check()
