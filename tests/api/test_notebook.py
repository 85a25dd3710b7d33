import sys

import pytest
from jupyter_client.manager import start_new_kernel


@pytest.fixture
def run_cell(monkeypatch, tmp_path):
    for name in ("JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    manager, client = start_new_kernel(startup_timeout=120)

    def run_cell(source):
        messages = []
        reply = client.execute_interactive(source, output_hook=messages.append, timeout=120)
        assert reply["content"]["status"] == "ok", "\n".join(reply["content"].get("traceback", []))
        return next((m["content"]["data"] for m in messages if m["msg_type"] == "execute_result"), None)

    yield run_cell
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.mark.slow
def test_a_real_kernel_shows_tables_and_pictures_with_the_names_from_its_cells(run_cell):
    assert sys.prefix in run_cell("import sys; sys.prefix")["text/plain"]
    run_cell("import torch, gradtrace_cli as gt\nx = torch.tensor(5.0, requires_grad=True)")
    run_cell("def square(value):\n    squared = value ** 2\n    return squared + 0")
    run_cell("batch = {'<b>': torch.ones(2, requires_grad=True)}")
    run_cell(
        "with gt.trace() as t:\n"
        "    twice = 2 * x\n"
        "    loss = twice + square(x) + batch['<b>'].sum()\n"
        "    loss.backward()"
    )
    table = run_cell("t.paths('x')")
    for shown in (table["text/plain"], table["text/html"]):
        assert "x → squared → loss" in shown and "x → twice → loss" in shown
    page = run_cell("t.leaves()")["text/html"]
    assert "&lt;b&gt;" in page and "<b>" not in page
    assert "In[3]:2" in run_cell("t.grads('squared')")["text/plain"]
    assert "twice" in run_cell("t.render()")["image/svg+xml"]
