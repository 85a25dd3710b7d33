"""The picture and the page of a history. Most histories here are made by hand, so that every value is known."""

import json
import math
import os
import re
from array import array
from pathlib import Path
from xml.etree import ElementTree

import pytest
from browsers import NotInstalledError, launch
from page_user import PageUser
from selenium.webdriver import Keys

from gradtrace_cli.model.history import MISSING, Alert, History, LetPass, Parameter, Step, Summary, Track
from gradtrace_cli.names.row_labels import RowLabels
from gradtrace_cli.pictures.history.chart import chart_of
from gradtrace_cli.pictures.history.picture import HistoryPicture
from gradtrace_cli.pictures.history.readout import readout_of

HOSTILE = "_</script><img src=x>{{data}}$a_{$&: #0072b2"
LONG = "a_rather_long_name_for_the_backbone.encoder_layers_with_attention"


def track(label, layers, groups=None):
    groups = groups or [0] * len(layers)
    return Track(label, tuple(Parameter(f"{n}.weight", g, True, False) for n, g in zip(layers, groups, strict=True)))


def step(number, norms, track=0, rates=(0.1,), ratios=None, **fields):
    weights, ratios = array("d", [2.0] * len(norms)), array("d", ratios or [0.01] * len(norms))
    loss = fields.pop("loss", 1 / number)
    return Step(number, track, number, loss, list(rates), 1.0, 1.0, 0.01, array("d", norms), weights, ratios, **fields)


def history(tracks, steps, **summary):
    return History(tracks, steps, [], Summary(len(steps), **{"command": "train.py", "ending": "finished", **summary}))


def chart(history):
    return chart_of(history, (), (), None, False)


def gan(critic_steps=1):
    """The critic's loss is its step's number, and the generator's is minus that."""
    turns = ([0] * critic_steps + [1]) * 30
    steps = [step(n, [1.0], t, [(0.004, 0.001)[t]], loss=(n, -n)[t]) for n, t in enumerate(turns, 1)]
    return history([track("opt_d", ["D.fc"]), track("opt_g", ["G.fc"])], steps)


def raised_rate():
    """The rate of layer 30 rises at step 50, and so do its updates. Every gradient follows at step 53."""
    steps = []
    for n in range(1, 81):
        rate = 5.0 if n >= 50 else 0.003
        ratios = [rate if layer == 30 else 0.003 for layer in range(40)]
        steps.append(step(n, [20.0 if n >= 53 else 1.0] * 40, rates=[0.003, rate, 0.003], ratios=ratios))
    groups = [1 if layer == 30 else 2 * (layer % 2) for layer in range(40)]
    message = f"First to move: {LONG}.30.weight. See `watch --csv`."
    alert = Alert("spike", 53, 53, [f"{LONG}.30.weight"], message, "Lower it.", moved_at=50)
    return history([track("Adam", [f"{LONG}.{layer}" for layer in range(40)], groups)], steps, alerts=[alert])


def eventful(name="reward"):
    """It has every mark."""
    norms = {5: MISSING, 6: 0.0, 39: math.nan}
    steps = [
        step(n, [norms.get(n, 1.0), n], terms={"kl": -n, "recon": 1e3}, tracked={name: 2.0 * n}, skipped=n == 7)
        for n in range(1, 41)
    ]
    steps[38].loss = math.inf
    alerts = [
        Alert("spike", 20, 20, [f"{name}.weight"], f"Of {name}.", name, end=25, term="kl"),
        Alert("zero", 34, 34, [], "A zero.", "", ignored=True),
    ]
    summary = {"let_pass": [LetPass("spike", 10, 12, 0, "It does so each epoch.")], "alerts": alerts}
    summary |= {"ending": "crashed", "failure": f"KeyError at train.py:9: {name}"}
    return history([track("SGD", ["body", name])], steps, **summary)


def words_in(svg):
    return [text.text for text in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ("finished", "finished after 60 steps, with no alerts"),
        ("crashed", "crashed after 60 steps, with no alerts"),
        ("stopped by --steps 60", "stopped by --steps 60 after 60 steps, with no alerts"),
        ("", "not ended after 60 steps, with no alerts so far"),
    ],
)
def test_the_title_says_how_the_run_ended(ending, words):
    run = gan()
    run.summary.ending = ending
    assert chart(run).outcome == words


def test_each_rate_has_a_line_that_names_its_groups():
    (panel,) = (panel for panel in chart(raised_rate()).panels if panel.kind == "rate")
    lines = {line.label: (line.points[49], line.points[50]) for line in panel.lines}
    assert lines == {
        "groups 0, 2 (39 parameters)": (0.003, 0.003),
        "group 1 (encoder_layers_with_attention.30.weight)": (0.003, 5.0),
    }


@pytest.mark.parametrize("critic_steps", [1, 5])
def test_every_column_has_each_optimizer_under_its_name(critic_steps):
    drawn = chart(gan(critic_steps))
    columns = readout_of(drawn)["columns"]
    assert len(columns) == 30
    for round_, ((critic, of_critic), (generator, of_generator)) in enumerate(columns, 1):
        last = round_ * (critic_steps + 1)
        assert critic.startswith(f"opt_d (D.fc.weight), step {last - 1}")
        assert generator == f"opt_g (G.fc.weight), step {last}"
        assert of_critic[:2] == [("loss", str(last - 1)), ("learning rate", "0.004")]
        assert of_generator[:2] == [("loss", str(-last)), ("learning rate", "0.001")]
    assert {cell.factor for layer in drawn.grid.layers for cell in layer.cells["gradient"]} == {1.0}


def test_the_map_is_of_what_the_first_mover_moved_in():
    run = raised_rate()
    grid, (alert,) = chart(run).grid, run.summary.alerts
    assert grid.telling_measure([alert]) == "update"
    moved = [[cell.step.number for cell in layer.cells["update"] if cell.factor > 3] for layer in grid.layers]
    assert {row: steps[0] for row, steps in enumerate(moved) if steps} == {grid.rows_of(alert)[0]: alert.moved_at}
    for one in run.steps:  # now its gradient moves, and no update does
        one.grad_norms[30], one.update_ratios[30] = one.rates[1], 0.003
    assert chart(run).grid.telling_measure([alert]) == "gradient"


def test_the_term_that_moved_first_has_a_panel_however_many_there_are():
    run = gan()
    for one in run.steps:
        one.terms = {f"t{n}": float(n) for n in range(9)} if one.track else {}
    run.summary.alerts = [Alert("spike", 20, 20, [], "", "", track=1, term="t8")]
    drawn = chart(run)
    terms = {panel.name: panel.lines for panel in drawn.panels if panel.kind == "term"}
    assert list(terms) == ["t0", "t1", "t2", "t3", "t4", "t8"]
    assert [(line.label, line.points[20]) for line in terms["t8"]] == [("opt_g (G.fc.weight)", 8.0)]
    assert any("t5, t6, t7" in remark for remark in drawn.remarks)


@pytest.mark.parametrize(
    "layers",
    [
        [f"{LONG}.{n}.{part}" for n in range(12) for part in ("self_attention.query", "self_attention.key")],
        [f"{side}.model.layers.{n}.mlp" for side in ("student", "teacher") for n in range(3)],
        [f"{'x' * 30}{n}{'y' * 30}" for n in range(2)],
    ],
)
def test_shortened_labels_stay_apart(layers):
    labels = RowLabels([f"{layer}.weight" for layer in layers]).within(layers, 28)
    assert len(set(labels)) == len(layers)
    assert all(len(label) <= 28 or label == layer for label, layer in zip(labels, layers, strict=True))
    assert labels == layers or all(label[-3:] == layer[-3:] for label, layer in zip(labels, layers, strict=True))


MARKS = {
    "an alert begins", "an ignored alert", "while it lasts", "what moved first, and when", "the script crashed",
    "unusual, but not an alert", "no gradient", "not measured", "exactly 0", "NaN or inf", "a scalar of the script's",
}  # fmt: skip


@pytest.mark.slow
def test_a_picture_has_the_new_series_and_a_legend_of_the_marks_that_it_uses():
    words = words_in(HistoryPicture(eventful()).svg())
    assert {"term kl", "term recon", "reward", "1 · spike at 20", "KeyError at train.py:9: reward", *MARKS} <= {*words}
    assert "train.py: crashed after 40 steps, with 1 alert (1 ignored)" in words
    assert MARKS.isdisjoint(words_in(HistoryPicture(gan()).svg()))


ODD = {
    "one step": [step(1, [1.0, 1.0])],
    "no loss and no rate": [step(n, [1.0, MISSING], loss=None, rates=()) for n in range(1, 9)],
    "all NaN": [step(n, [math.nan, math.inf], loss=math.nan, ratios=[math.nan, math.inf]) for n in range(1, 9)],
    "all zero": [step(n, [0.0, 0.0], loss=0.0, rates=[0.0, 0.0]) for n in range(1, 9)],
    "to the ends of float64": [
        step(n, [1e30**n, 1e-30**n], loss=(-1e30) ** n, terms={"up": 1e30**n, "down": 1e-30**n}) for n in range(1, 11)
    ],
}


@pytest.mark.parametrize("name", ODD)
@pytest.mark.filterwarnings("error")
@pytest.mark.slow
def test_an_odd_history_is_drawn_without_a_warning(name):
    words = words_in(HistoryPicture(history([track("SGD", ["a", "b"])], ODD[name])).svg())
    assert {"loss", "a", "b"} <= set(words)
    assert ("NaN or inf" in words, "larger than 1e100" in words) == ("NaN" in name, "float64" in name)


@pytest.mark.slow
def test_of_many_optimizers_the_first_are_named_once_and_the_rest_are_grey():
    tracks = [track(f"opt{n}", [f"a{n}", f"b{n}", f"c{n}"]) for n in range(9)]
    words = words_in(HistoryPicture(history(tracks, [step(n, [1.0] * 3, n % 9) for n in range(1, 91)])).svg())
    assert [word for word in words if word.startswith("opt")] == [f"opt{n}" for n in range(6)]
    assert "other groups or optimizers" in words


@pytest.mark.slow
def test_histories_of_earlier_formats_are_drawn_in_every_form(gradtrace):
    for number, suffix in ((2, "html"), (2, "PNG"), (3, "pdf"), (3, "svg")):
        kept = Path(__file__).parents[1] / "data" / f"format{number}.gtrace"
        assert gradtrace("render", kept, "-o", f"run.{suffix}").code == 0
    assert Path("run.PNG").read_bytes().startswith(b"\x89PNG")
    assert Path("run.pdf").read_bytes().startswith(b"%PDF")
    assert "1 · spike at 60" in words_in(Path("run.svg").read_text(encoding="utf-8"))
    assert "spike at step 60" in Path("run.html").read_text(encoding="utf-8")


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser(request):
    try:
        driver = launch(request.param)
    except NotInstalledError as error:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(str(error))
    with driver:
        user = PageUser(driver)
        user.resize(1280, 720)
        yield user


@pytest.fixture
def show(browser):
    def show(history, name="run.html"):
        HistoryPicture(history).save(name)
        browser.visit(Path(name))
        browser.wait_until(lambda: browser.all("#chart svg" if name.endswith("html") else "#readout"))
        return browser

    yield show
    errors, browser.errors = browser.errors, []
    assert errors == []


def readout(page):
    values = "Object.fromEntries([...e.querySelectorAll('dt')].map((t) => [t.textContent, t.nextSibling.textContent]))"
    return dict(page.each("#details section", f"[e.firstChild.textContent, {values}]"))


@pytest.mark.slow
def test_the_keys_go_through_steps_layers_and_alerts_and_a_link_keeps_the_place(show):
    page = show(raised_rate())
    page.press("n")
    layer = f"{LONG}.30"
    assert page.address == {"step": "50", "layer": layer}
    assert readout(page)[layer]["update norm"] == "10 at step 50, 1,700× its median"
    assert readout(page)["step 50"]["rate of group 1 (encoder_layers_with_attention.30.weight)"] == "5"
    # The cursor's row is in sight, and its line passes through the ring on what moved first.
    band, line = (page.area(page.find(f"#cursor {part}")) for part in ("rect", "path"))
    assert page.is_within(page.find("#cursor rect"), "#chart")
    ring = page.area(page.all("#chart use[style*='--paper']")[0])
    assert (
        ring["left"] < line["left"] < ring["right"] and ring["top"] < band["top"] + band["height"] / 2 < ring["bottom"]
    )

    page.press(Keys.LEFT, Keys.UP, "c")
    page.driver.refresh()
    assert list(readout(page)) == [f"{LONG}.29", "step 49"]
    assert any(text.startswith("gradient norm, over") for text in page.texts("#chart text"))
    page.press(Keys.END, Keys.RIGHT)
    assert page.address["step"] == "80"
    page.press(Keys.ESCAPE)
    assert readout(page) == {}
    assert "`" not in page.texts("#panels")[0] and LONG not in page.texts("#panels")[0]


@pytest.mark.slow
def test_the_pointer_reads_both_optimizers_in_the_page_and_in_an_svg(show):
    page = show(gan())
    tick = page.area(page.find("#chart text", "30"))
    move = "arguments[0].dispatchEvent(new PointerEvent('pointermove', {clientX: arguments[1], clientY: arguments[2]}))"
    page.run(move, page.find("#chart"), tick["left"] + tick["width"] / 2, tick["top"] - 30)
    losses = {title: values["loss"] for title, values in readout(page).items()}
    assert losses == {"opt_d (D.fc.weight), step 29": "29", "opt_g (G.fc.weight), step 30": "-30"}
    show(gan(), "run.svg")
    tick = page.area(page.find("text", "30"))
    page.run(move, page.find("svg"), tick["left"] + tick["width"] / 2, tick["top"] - 30)
    assert {*losses, "loss 29", "loss -30"} <= set(page.texts("#readout text"))


def luminance(colour):
    channels = [float(part) / 255 for part in re.findall(r"[\d.]+", colour)[:3]]
    linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


@pytest.mark.slow
def test_all_text_can_be_read_in_both_themes_and_the_legend_is_in_sight(show):
    page = show(eventful())
    assert page.texts("#outcome, #crash") == [
        "crashed after 40 steps, with 1 alert (1 ignored)",
        "The script crashed after step 40. KeyError at train.py:9: reward",
    ]
    assert set(page.texts("#legend text")) == MARKS
    assert all(page.is_within(text, "body") for text in page.all("#legend text"))
    assert min(page.each("#graph text", "parseFloat(getComputedStyle(e).fontSize) * e.getScreenCTM().a")) >= 11
    papers = []
    for _ in ("this theme", "the other"):
        papers.append(luminance(page.each("body", "getComputedStyle(e).backgroundColor")[0]))
        for ink in set(page.each("#graph text", "getComputedStyle(e).fill")):
            darker, lighter = sorted([luminance(ink), papers[-1]])
            assert (lighter + 0.05) / (darker + 0.05) > 4.5, ink
        page.press("t")
    assert min(papers) < 0.05 < 0.9 < max(papers)
    page.click(page.find("#tabs button", "Not alerts"))
    page.click(page.find("#panels button", "spike at step 10"))
    assert readout(page)["step 10"].items() >= {"term kl": "-10", "term recon": "1,000"}.items()
    assert readout(page)["tracked, step 10"] == {"reward": "20"}


@pytest.mark.slow
def test_the_users_text_stays_text(show):
    name = HOSTILE[:17]  # which a panel's label has room for
    assert name in words_in(HistoryPicture(eventful(name)).svg())
    page = show(eventful(HOSTILE))
    page.press("n")
    assert readout(page).keys() >= {HOSTILE}
    assert f"Of {HOSTILE}." in page.texts("#panels p")
    assert any(text.endswith(": #0072b2") for text in page.texts("#chart text"))
    assert page.all("img") == []
    assert json.loads(page.texts("#data")[0])["crash"].endswith(HOSTILE)
