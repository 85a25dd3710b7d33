"""Sorting, grouping and rolling of the lists that `leaves` and `grads` print."""

import csv
import io
import re
import runpy

import pytest
import torch

from gradtrace_cli.names.rolling import name_of_family
from gradtrace_cli.report.outliers import outliers

STACK = """
    import torch
    from torch import nn
    torch.manual_seed(1)

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.up, self.down = nn.LayerNorm(4), nn.Linear(4, 8), nn.Linear(8, 4)
            self.gain = 0.1

        def forward(self, x):
            return x + self.gain * self.down(self.up(self.norm(x)).tanh())

    model = nn.ModuleDict({"layers": nn.Sequential(*(Layer() for _ in range(24))), "head": nn.Linear(4, 2)}).double()
    # CHANGE
    loss = model.head(model.layers(torch.randn(16, 4).double())).square().mean()
    loss.backward()
"""


@pytest.fixture
def stack(write):
    """Writes the script with one more line, and gives its parameters after a plain run."""
    return lambda line="": dict(runpy.run_path(str(write(STACK.replace("# CHANGE", line))))["model"].named_parameters())


def test_rms_and_ratio_match_a_plain_backward(stack, gradtrace):
    parameters = stack()
    leaves = gradtrace("leaves train.py --stats --json").json["leaves"]
    sheet = list(csv.DictReader(io.StringIO(gradtrace("leaves train.py --stats --csv").out)))
    assert [leaf["name"] for leaf in leaves] == [row["name"] for row in sheet] == list(parameters)
    for leaf, row, weight in zip(leaves, sheet, parameters.values(), strict=True):
        assert leaf["rms"] == float(row["rms"]) == pytest.approx(weight.grad.square().mean().sqrt().item(), rel=1e-12)
        ratio = (weight.grad.norm() / weight.norm()).item()
        assert leaf["ratio"] == (pytest.approx(ratio, rel=1e-12) if weight.any() else None)


@pytest.mark.parametrize(
    ("key", "value_of"),
    [
        ("norm", lambda weight: weight.grad.norm()),
        ("rms", lambda weight: weight.grad.square().mean()),
        ("ratio", lambda weight: weight.grad.norm() / weight.norm()),
    ],
)
def test_sorting_puts_the_largest_first_and_the_unknown_last(key, value_of, stack, gradtrace):
    values = {name: value_of(weight) for name, weight in stack().items()}
    known = sorted((name for name in values if values[name].isfinite()), key=values.get)
    for flag, expected in (("", known[::-1]), ("--reverse", known)):
        names = [leaf["name"] for leaf in gradtrace(f"leaves train.py --sort {key} {flag} --json").json["leaves"]]
        assert names[: len(known)] == expected and len(names) == len(values)
    assert gradtrace(f"leaves train.py --sort {key}").out.splitlines()[4].startswith(f"{known[-1]} ")


def test_names_are_sorted_by_their_numbers(stack, gradtrace):
    stack()
    groups = gradtrace("leaves train.py --sort name --depth 2 --json").json["groups"]
    assert [group["name"] for group in groups] == ["head", *(f"layers.{number}" for number in range(24))]


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_a_module_is_its_parameters_laid_end_to_end(depth, stack, gradtrace):
    parameters = stack()
    groups = gradtrace(f"leaves train.py --depth {depth} --stats --json").json["groups"]
    assert sum(group["count"] for group in groups) == len(parameters)
    for group in groups:
        inside = [weight for name, weight in parameters.items() if name.startswith(group["module"] + ".")]
        grad, weight = torch.cat([w.grad.flatten() for w in inside]), torch.cat([w.flatten() for w in inside])
        expected = [grad.norm(), grad.square().mean().sqrt(), grad.norm() / weight.norm()]
        assert [group["grad"]["norm"], group["rms"], group["ratio"]] == pytest.approx([x.item() for x in expected])
    assert len(gradtrace(f"leaves train.py --depth {depth} --csv").out.splitlines()) == len(groups) + 1


def test_a_module_says_how_many_of_its_members_get_nothing(stack, gradtrace):
    stack("model.layers[3].down.weight.data.zero_()")
    assert re.search(r"layers +144 \(4 zero\)", gradtrace("leaves train.py --depth 1").out)


def test_a_saved_trace_has_no_ratios_and_says_so(stack, gradtrace):
    stack()
    gradtrace("record train.py -o run.gtrace")
    assert "does not keep the weights" in gradtrace("leaves run.gtrace --stats").err
    assert "gradtrace leaves train.py --sort ratio" in gradtrace("leaves run.gtrace --sort ratio").err


def test_repeated_layers_roll_and_keep_what_stands_out(stack, gradtrace):
    parameters = stack(
        "model.layers[:12].requires_grad_(False); model.layers[15].gain = 0; model.layers[20].gain = 1e-6"
    )
    table = gradtrace("leaves train.py").out
    rows = {line.split()[0]: line for line in table.splitlines() if line}
    assert len(table.splitlines()) <= 32
    assert "zero for 6 of them" in table and "72 parameters: all frozen" in table
    assert re.search(r"layers\.\{0-11\} +72 +frozen", table)
    assert table.index("layers.15.up.weight") < table.index("layers.{") and rows["layers.15.up.weight"].endswith(" 0")
    assert "e-5×)" in rows["layers.20.up.weight"] or "e-6×)" in rows["layers.20.up.weight"]
    norms = [parameters[f"layers.{n}.up.weight"].grad.norm().item() for n in range(12, 24) if n not in (15, 20)]
    shown = re.findall("‖(.*?)‖", rows["layers.{12-14,16-19,21-23}.up.weight"])
    assert list(map(float, shown)) == pytest.approx([min(norms), max(norms)], rel=0.05)
    everything = gradtrace("leaves train.py --all").out.split()
    assert all(name in everything for name in parameters)


def test_rolled_stats_keep_to_one_line_a_row(stack, gradtrace):
    parameters = stack("model.layers[15].gain = 0")
    rows = {line.split()[0]: line for line in gradtrace("leaves train.py --stats").out.splitlines() if line}
    weights = [parameters[f"layers.{n}.up.weight"] for n in range(24) if n != 15]
    rms = [weight.grad.square().mean().sqrt().item() for weight in weights]
    ratios = [(weight.grad.norm() / weight.norm()).item() for weight in weights]
    shown = re.findall(r"(\S+) to (\S+)", rows["layers.{0-14,16-23}.up.weight"])
    expected = [min(rms), max(rms), min(ratios), max(ratios)]
    assert [float(end) for span in shown for end in span] == pytest.approx(expected, rel=0.05)
    assert rows["layers.15.up.weight"].split()[1:] == ["0", "0"]


def test_flow_rolls_repeats_into_the_range_of_their_shares(stack, gradtrace):
    stack()
    table, whole = gradtrace("flow train.py").out, gradtrace("flow train.py --json").json["modules"]
    shares = [100 * row["share"] for row in whole if row["module"].endswith(".up")]
    shown = re.search(r"\.up +Linear +(\S+)% to (\S+)%", table).groups()
    assert len(table.splitlines()) < 15 and len(shares) == 24
    assert list(map(float, shown)) == pytest.approx([min(shares), max(shares)], abs=0.05)


def test_fanin_shows_a_sum_that_every_layer_has_once(stack, gradtrace):
    stack()
    table, junctions = gradtrace("fanin train.py").out, gradtrace("fanin train.py --json").json["junctions"]
    others = [100 * junction["cancellation"] for junction in junctions[1:]]
    assert table.count("branches, total") == 1 and table.startswith(junctions[0]["name"])
    assert f"22 other junctions, where {min(others):.1f}% to {max(others):.1f}% cancels" in table
    assert gradtrace("fanin train.py --top 6").out.count("branches, total") == 6


def test_lengths_that_do_not_fit_are_summed(stack, gradtrace):
    stack("model.layers.extend(Layer().double() for _ in range(8))")
    table = gradtrace("paths train.py --from layers.0 --by length").out
    *shares, total = map(float, re.findall(r"(\S+)%", table))
    assert "10 rows are summed" in table and len(shares) == 23
    assert sum(shares) == pytest.approx(total, abs=0.6)


def test_a_last_part_alone_is_told_the_glob_for_all(stack, gradtrace):
    stack()
    glob = re.search(r"24 names end so, and --of '(.*)' takes", gradtrace("leaves train.py --of up").err)[1]
    assert len(gradtrace("leaves", "train.py", "--of", glob, "--json").json["leaves"]) == 48


def test_every_row_can_be_typed_back(stack, gradtrace):
    parameters = stack("model.layers[:12].requires_grad_(False); model.layers[20].gain = 1e-6")
    rows = [line.split()[0] for line in gradtrace("leaves train.py").out.splitlines() if re.match(r"\w+\.", line)]
    gradtrace("record train.py -o run.gtrace")
    answers = [gradtrace("leaves", "run.gtrace", "--of", row, "--json").json for row in rows]
    picked = [leaf["name"] for answer in answers for leaf in answer["leaves"] + answer["unreached"]]
    assert len(rows) < 24 and sorted(picked) == sorted(parameters)


def test_of_picks_by_glob_module_and_name(stack, gradtrace):
    parameters = stack()
    found = gradtrace("leaves train.py --of '*.up.weight' --of model.head --of layers.3.norm.bias.grad --json").json
    expected = [name for name in parameters if re.search("up.weight|head|layers.3.norm.bias", name)]
    assert [leaf["name"] for leaf in found["leaves"]] == expected
    refusal = gradtrace("leaves train.py --of loss")
    assert refusal.code == 2 and "`gradtrace grads train.py --of loss`" in refusal.err


def test_a_list_that_cannot_roll_drops_healthy_rows_first(write, gradtrace):
    write("""
        import string, torch
        model = torch.nn.ParameterDict({f"w_{letter}": torch.ones(1) for letter in string.ascii_letters})
        sum(weight * (name != "w_z") for name, weight in model.items()).backward()
    """)
    table = gradtrace("leaves train.py").out
    assert "28 more leaves not shown, all finite and not zero" in table and "w_z " in table and "w_y" not in table


@pytest.mark.parametrize(
    ("names", "rolled"),
    [
        (["h.9.w", "h.10.w", "h.12.w"], "h.{9-10,12}.w"),
        (["l.0.e.0.w1", "l.0.e.1.w1", "l.1.e.0.w1", "l.1.e.1.w1"], "l.{0-1}.e.{0-1}.w1"),
        (["l.0.e.0.w1", "l.0.e.1.w1", "l.1.e.0.w1"], "l.*.e.*.w1"),
        (["block_01.w", "block_02.w"], "block_*.w"),
    ],
)
def test_a_range_names_exactly_its_members(names, rolled):
    assert name_of_family(names) == rolled


def test_a_steady_fall_has_no_outliers():
    assert outliers([0.1**depth for depth in range(24)]) == {}
    assert outliers([1.0, 1.1, 0.9, 1.0, 50.0, 1.0, 2.0]) == {4: pytest.approx(50)}
