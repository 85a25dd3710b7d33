"""What the picture of a history shows of real runs, and that its heat map agrees with their alerts."""

import statistics
from pathlib import Path

import pytest
import torch
from runs import BROKEN

import gradtrace_cli as gt
from gradtrace_cli.model.formats.history_file import load_history
from gradtrace_cli.pictures.history.chart import chart_of
from gradtrace_cli.pictures.history.grid import HeatCell
from gradtrace_cli.pictures.history.readout import readout_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

RED, STRETCH = 3, 8  # the factor at which a cell is plainly red, and the steps over which the eye takes its colour


def kept_chart():
    return chart_of(load_history(Path("run.gtrace")), (), (), None, False)


def red_since(cells, until):
    """The step from which a row of the map stays red up to another, if it does."""
    cells = [cell for cell in cells if isinstance(cell, HeatCell) and cell.step.number <= until]
    since, end = None, len(cells)
    while end >= STRETCH and statistics.median(cell.factor for cell in cells[end - STRETCH : end]) >= RED:
        since, end = cells[end - STRETCH // 2].step.number, end - 1
    return since


def check_agreement(chart):
    if not chart.alerts:
        pytest.skip("there is no alert to agree with; the tests of the alerts judge that")
    alert = chart.alerts[0]
    named = chart.grid.rows_of(alert)
    earlier = {
        (layer.label, measure): since
        for row, layer in enumerate(chart.grid.layers)
        for measure, cells in layer.cells.items()
        if named and row not in named
        if (since := red_since(cells, alert.step)) is not None and since < alert.moved_at - STRETCH
    }
    assert earlier == {}, alert.message


@pytest.mark.parametrize("name", BROKEN)
def test_no_layer_on_the_map_moves_before_the_one_that_the_alert_names(name):
    torch.manual_seed(0)
    with gt.watch(output="run.gtrace"):
        BROKEN[name]()
    check_agreement(kept_chart())


def test_a_slow_rise_is_dated_as_the_map_shows_it(sample, gradtrace):
    sample("diverging.py")
    gradtrace("watch diverging.py --seed 0 -o run.gtrace")
    chart = kept_chart()
    check_agreement(chart)
    assert (
        f"whose {chart.grid.telling_measure(chart.alerts)} " in chart.alerts[0].message.partition("The first sign")[2]
    )


def test_the_groups_terms_tracked_scalars_and_crash_of_a_script_are_drawn(write, gradtrace):
    write("""
        import torch
        from torch import nn
        model = nn.ModuleDict({"body": nn.Linear(4, 4), "head": nn.Linear(4, 1)})
        optimizer = torch.optim.SGD([{"params": part.parameters()} for part in model.values()], 0.01)
        for step in range(1, 99):
            optimizer.param_groups[1]["lr"] = step / 1000
            reward = 2.0 * step
            hidden = model.body(torch.randn(8, 4 if step < 20 else 5))
            error, size = model.head(hidden).square().mean(), hidden.square().mean()
            loss = error + 0.1 * size
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            print(error.item())
    """)
    result = gradtrace("watch train.py --track reward -o run.gtrace")
    chart = kept_chart()
    assert chart.outcome == "crashed after 19 steps, with no alerts"
    (_, values), tracked = readout_of(chart)["columns"][6]
    values = dict(values)
    assert float(values["term error"]) == pytest.approx(float(result.out.split()[6]), rel=5e-3)
    assert (values["rate of group 0 (body)"], values["rate of group 1 (head)"]) == ("0.01", "0.007")
    assert tracked == ("tracked, step 7", [("reward", "14")])
    assert [panel.name for panel in chart.panels][:4] == ["loss", "error", "size", "reward"]
    assert gradtrace("render run.gtrace -o run.html").code == 0
    assert "The script crashed after step 19. RuntimeError" in Path("run.html").read_text(encoding="utf-8")
