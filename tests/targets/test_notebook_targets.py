"""A notebook as the target of a command."""

import ast
import json
import re
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

CASES = Path(__file__).parents[1] / "cases"
SET_UP = "import torch\nw = torch.tensor(2.0, requires_grad=True)"


@pytest.fixture
def notebook(folder, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")

    def notebook(*cells, name="train.ipynb"):
        path = folder / name
        path.parent.mkdir(exist_ok=True)
        cells = [new_code_cell(cell) if isinstance(cell, str) else cell for cell in cells]
        nbformat.write(new_notebook(cells=cells), path)
        return path

    return notebook


def place_of(row):
    return f"{Path(row['file']).name}:{row['line']}"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["digits_from_scratch", "cooling_curve", "low_precision_linear", "spectrum_gan"])
@pytest.mark.slow
def test_a_script_cut_into_cells_has_the_same_findings_at_the_same_lines(name, notebook, write, gradtrace):
    source = (CASES / f"{name}.py").read_text()
    ends = [0, *(statement.end_lineno for statement in ast.parse(source).body)]
    write(source)
    notebook(*("\n".join(source.split("\n")[ends[at] : ends[at + 1]]) for at in range(len(ends) - 1)))
    expected, found = gradtrace("check train.py --json"), gradtrace("check train.ipynb --json")
    in_script = re.sub(
        r'\.ipynb:cell_(\d+)(", "line": |:)(\d+)', lambda m: f".py{m[2]}{ends[int(m[1]) - 1] + int(m[3])}", found.out
    )
    assert found.code == 1 and json.loads(in_script) == expected.json


def test_lines_are_named_by_cell_everywhere_and_can_be_typed_back(notebook, gradtrace):
    notebook(
        new_markdown_cell("# Title"),
        SET_UP + "\nv = torch.ones(2, requires_grad=True)\nopt = torch.optim.SGD([w, v], lr=0.1)",
        "  \n",
        "\n\ndef f(a):\n    return a * 3",
        "h = v.sum().detach()\nloss = f(w) ** 2 + h\nloss.backward()",
        "open('after', 'w')\nnot python",
    )
    (row,) = gradtrace("grads train.ipynb --of train.ipynb:cell_2:4 --json").json["tensors"]
    assert place_of(row) == "train.ipynb:cell_2:4" and row["grad"]["values"] == [12]
    assert "--> train.ipynb:cell_3:1" in gradtrace("check train.ipynb --steps 1").out
    assert "cell_3:1" in gradtrace("render train.ipynb").out
    gradtrace("record train.ipynb -o run.gtrace")
    assert "train.ipynb:cell_2:4" in gradtrace("grads run.gtrace --of 'a * 3'").out
    assert not Path("after").exists()


def test_a_number_is_followed_from_cell_to_cell(notebook, gradtrace):
    notebook(
        SET_UP + "\nv = torch.ones((), requires_grad=True)\nopt = torch.optim.SGD([w, v], lr=0.1)",
        "penalty = (v * v).item()",
        "scaled = 0.1 * penalty",
        "loss = w * w + scaled\nloss.backward()",
    )
    (finding,) = gradtrace("check train.ipynb --json").json["findings"]
    assert (finding["kind"], finding["severity"], place_of(finding)) == ("cut", "error", "train.ipynb:cell_2:1")


def test_magics_run_and_move_no_line(notebook, gradtrace_forked, monkeypatch):
    monkeypatch.setenv("FACTOR", "1")
    notebook(
        "%matplotlib inline\n%load_ext autoreload\n%env FACTOR=5\nwords = !echo 7\n" + SET_UP,
        "%%writefile helper.py\nOFFSET = 11",
        "pwd",
        "from __future__ import annotations\nimport asyncio, os, helper\nawait asyncio.sleep(0)\ndisplay(w)",
        "def f(a: Undefined): ...\n!echo one \\\n  two\n%time a = w * int(os.environ['FACTOR'])",
        "\n%%time\nb = a * int(words[0])\n(b * helper.OFFSET).backward()",
        name="sub/train.ipynb",
    )
    result = gradtrace_forked("grads sub/train.ipynb --of a --of b --of w --json --write")
    a, b, w = result.json["tensors"]
    assert [place_of(a), place_of(b)] == ["train.ipynb:cell_5:4", "train.ipynb:cell_6:3"]
    assert w["grad"]["values"] == [5 * 7 * 11] and "one two" in result.err and Path("sub/helper.py").exists()


def test_colabs_comments_may_stand_above_a_magic_and_captured_code_keeps_its_lines(notebook, gradtrace):
    notebook(
        "#@title Set up\n%%writefile factor.txt\n3",
        "# quietly\n\n%%capture said\n" + SET_UP + "\nh = w * int(open('factor.txt').read())\nprint(5)",
        "%%capture more\n(h * int(said.stdout)).backward()",
    )
    h, w = gradtrace("grads train.ipynb --of h --of w --json").json["tensors"]
    assert place_of(h) == "train.ipynb:cell_2:6" and w["grad"]["values"] == [15]


def test_a_script_under_run_stops_and_fails_as_a_cell_does(notebook, write, gradtrace):
    notebook("%run part.py", "open('after', 'w')")
    write(SET_UP + "\n(w * 3).backward()", "part.py")
    stopped = gradtrace("leaves train.ipynb --json")
    assert stopped.json["leaves"][0]["grad"]["values"] == [3] and "Traceback" not in stopped.err
    write("1 / 0", "part.py")
    failed = gradtrace("leaves train.ipynb")
    assert failed.code == 3 and "ZeroDivisionError" in failed.err and not Path("after").exists()


def test_tags_skip_a_cell_or_let_it_fail(notebook, gradtrace):
    skipped = new_code_cell("w = w * 100", metadata={"tags": ["skip-execution"]})
    failing = new_code_cell("h = w * 3\n1 / 0", metadata={"tags": ["raises-exception"]})
    notebook(SET_UP, skipped, failing, "loss = h * h")
    assert gradtrace("leaves train.ipynb --json").json["leaves"][0]["grad"]["values"] == [36]


def test_calls_pass_until_a_later_cell_binds_the_root(notebook, gradtrace):
    notebook(SET_UP, "(w * 2).backward()", "later = w * 5\nlater.backward()")
    assert gradtrace("leaves train.ipynb --to later --json").json["leaves"][0]["grad"]["values"] == [5]


def test_a_class_in_a_notebook_is_a_model(notebook, gradtrace):
    notebook("from torch import nn", "class Net(nn.Linear):\n    def __init__(self): super().__init__(3, 2)")
    for target in ("train.ipynb", "train.ipynb:Net"):
        assert [leaf["name"] for leaf in gradtrace(f"leaves {target} --json").json["leaves"]][-2:] == ["weight", "bias"]


@pytest.mark.parametrize(("cell", "shown"), [("\nw.nothing", "w.nothing"), ("\nw w", "SyntaxError")])
def test_a_traceback_names_the_cell(cell, shown, notebook, gradtrace):
    notebook(SET_UP, cell)
    result = gradtrace("leaves train.ipynb")
    assert result.code == 3 and 'train.ipynb:cell_2", line 2' in result.err and shown in result.err
    assert "gradtrace_cli" not in result.err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_notebook_saved_on_windows_gives_the_same(encoding, notebook, gradtrace):
    path = notebook(SET_UP.replace("\n", "\r\n"), "%%time\r\ngröße = w * 3\r\ngröße.backward()", name="Train.IPYNB")
    path.write_text(path.read_text("utf-8"), encoding)
    (row,) = gradtrace("grads Train.IPYNB --of größe --json").json["tensors"]
    assert place_of(row) == "Train.IPYNB:cell_2:2"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:-20], "not a notebook that Jupyter could open"),
        (lambda text: "[]", "not a notebook that Jupyter could open"),
        (
            lambda text: text.replace('\n "metadata": {}', '"metadata": {"kernelspec": {"language": "R"}}'),
            "only Python",
        ),
        (lambda text: text.replace('"code"', '"raw"'), "no code cells"),
        (lambda text: text.replace('"code"', '"Code"'), "a cell's type is 'Code'"),
    ],
)
def test_what_cannot_be_run_is_refused_with_the_cause(change, message, notebook, gradtrace):
    path = notebook(SET_UP)
    path.write_text(change(path.read_text()))
    result = gradtrace("leaves train.ipynb")
    assert result.code == 2 and message in result.err
