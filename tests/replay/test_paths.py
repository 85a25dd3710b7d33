import math
import re

import pytest
from safetensors.torch import load_file

from gradtrace_cli.model.corridor import corridor, count_paths
from gradtrace_cli.model.trace import Edge, Node, Tensor, Trace
from gradtrace_cli.replay import memory
from gradtrace_cli.replay.passes import Passes
from gradtrace_cli.report.text import exact_count, short_count

START = "import torch\nx = torch.tensor(5.0, requires_grad=True)\n"


def value(part):
    return part["grad"]["values"][0]


def rows(answer):
    return {row["label"]: value(row) for row in answer["rows"]}


@pytest.fixture
def paths(write, gradtrace):
    """Runs statements that make `loss` from x = 5."""

    def paths(statements, flags=""):
        write(START + statements.replace("; ", "\n") + "\nloss.backward()\n")
        return gradtrace(f"paths train.py --from x --json {flags}")

    return paths


def test_nameless_terms_are_shown_as_their_source(paths):
    answer = paths("loss = 2*x + 3*x + x**2").json
    assert list(rows(answer).items()) == [("x → x ** 2 → loss", 10), ("x → 3 * x → loss", 3), ("x → 2 * x → loss", 2)]
    assert answer["total"]["values"] == [15] and answer["exhaustive"]


def test_parallel_edges_are_separate_paths(paths):
    assert rows(paths("loss = x * x").json) == {"x → loss (input 1)": 5, "x → loss (input 2)": 5}
    assert len(rows(paths("loss = x * x", "--by edge").json)) == 2


def test_avoid_gives_what_another_tensor_does_not_account_for(paths):
    answer = paths("b = 3 * x; loss = b * b + 7 * x", "--avoid b").json
    assert (value(answer["selected"]), answer["selected"]["path_count"], answer["path_count"]) == (7, "1", "3")


def test_a_module_that_does_nothing_is_said_to_stand_for_its_output(paths):
    result = paths("model = torch.nn.Sequential(torch.nn.Identity()); loss = model(x) + 2 * x", "--via model[0]")
    assert result.json["selected"]["path_count"] == "2" and "adds no operation" in result.err


def test_no_path_exits_with_1_and_says_why(paths):
    result = paths("w = torch.ones((), requires_grad=True); loss = x.detach() * w")
    assert (result.code, result.json["path_count"], result.json["total"]) == (1, "0", None)
    assert paths("a = 2 * x; b = 3 * x; loss = a + b", "--via a --via b").code == 1


@pytest.mark.parametrize("on", ["x", "h"])
def test_a_clamp_after_the_sum_is_the_adjustment(on, paths):
    answer = paths(f"h = x * 1; {on}.register_hook(lambda g: g.clamp(max=1)); a = 2 * h; b = 3 * h; loss = a + b").json
    assert sorted(rows(answer).values()) == [2, 3]
    assert (answer["adjustment"]["values"], answer["total"]["values"]) == ([-4], [1])


@pytest.mark.parametrize("on", ["x", "h"])
def test_an_adjustment_shared_with_other_paths_is_not_selected(on, paths):
    hook = f"{on}.register_hook(lambda g: g.clamp(max=1))"
    result = paths(f"h = x * 1; {hook}; a = 2 * h; b = 3 * h; loss = a + b", "--via a")
    assert (value(result.json["selected"]), result.json["adjustment"]) == (2, None)
    assert "changed several paths together" in result.err


def test_a_hook_on_a_lone_path_belongs_to_it(paths):
    answer = paths("a = 2 * x; a.register_hook(lambda g: g.clamp(max=0.25)); b = 3 * x; loss = a + b").json
    assert (rows(answer), answer["adjustment"]) == ({"x → b → loss": 3, "x → a → loss": 0.5}, None)


def test_paths_are_ranked_after_the_hooks_on_the_source(write, gradtrace):
    write("""
        import torch
        x = torch.ones(2, requires_grad=True)
        x.register_hook(lambda g: g * torch.tensor([1.0, 100.0]))
        loss = 5 * x[0] + x[1]
        loss.backward()
    """)
    assert gradtrace("paths train.py --from x --top 1 --json").json["rows"][0]["grad"]["values"] == [0, 100]


def test_a_hook_that_writes_in_place(paths):
    answer = paths("h = x * 1; h.register_hook(lambda g: g.mul_(10)); loss = 2 * h + 3 * h + 7 * x").json
    assert sorted(rows(answer).values()) == [7, 20, 30] and answer["adjustment"] is None


def test_a_linear_hook_belongs_to_the_rows_even_where_they_cancel(paths):
    answer = paths("h = x * 1; h.register_hook(lambda g: 10 * g); loss = 2 * h + -2 * h + 7 * x").json
    assert sorted(rows(answer).values()) == [-20, 7, 20]


def test_direct_uses_are_the_same_recorded_or_replayed(paths):
    program = "h = x * 1; h.register_hook(lambda g: g.clamp(max=1)); loss = 2 * h + 3 * h + 7 * x"
    recorded, replayed = (paths(program, f"--by edge {flags}").json for flags in ("", "--save g.safetensors"))
    assert rows(recorded) == rows(replayed) and sorted(rows(recorded).values()) == [1, 7]


def test_the_sum_is_checked_at_run_time(paths, monkeypatch):
    program = "h = x.sin(); loss = 2 * h + 3 * h"
    assert "Warning" not in paths(program).err
    conform = Passes.conform
    monkeypatch.setattr(Passes, "conform", lambda *arguments: conform(*arguments) * 1.01)
    result = paths(program)
    assert "Warning: the rows differ from autograd's total" in result.err
    assert result.json["total"]["values"] == pytest.approx([5 * math.cos(5)])


def test_rounding_in_a_sum_that_cancels_is_not_an_adjustment(write, gradtrace):
    write("""
        import torch
        x = torch.randn(500, requires_grad=True)
        h = x.tanh()
        h.register_hook(lambda g: g / 3)
        loss = (1000 * h.sin() - 999.9 * h.sin()).sum()
        loss.backward()
    """)
    result = gradtrace("paths train.py --from x --json")
    assert result.json["adjustment"] is None and "Warning" not in result.err


def test_a_top_that_cannot_fit_is_refused_with_one_that_does(paths, monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 1e6)
    program = "loss = x; for _ in range(40): loss = loss + loss.sin()"
    refused = paths(program, f"--top {10**30}")
    fits = int(re.search(r"--top (\d+) would fit", refused.err)[1])
    assert refused.code == 2 and fits > 0
    assert len(paths(program, f"--top {fits}").json["rows"]) == fits
    assert paths(program, f"--top {fits + 1}").code == 2


def test_a_top_beyond_the_number_of_paths_costs_nothing(paths):
    assert len(paths("loss = x + x", f"--top {10**30}").json["rows"]) == 2


@pytest.mark.slow
def test_a_count_of_50_000_digits():
    """The graph is written by hand, since running 50,000 operations would add nothing but seconds."""
    trace = Trace(nodes=[Node("AccumulateGrad", 0)], roots=[50_000])
    trace.nodes += [Node("StackBackward0", number) for number in range(1, 50_001)]
    trace.tensors += [Tensor(number, 0, ()) for number in range(50_001)]
    trace.edges += [Edge(number, number + 1, slot) for number in range(50_000) for slot in range(10)]
    count = count_paths(trace, corridor(trace, [0], trace.roots))
    assert (exact_count(count), short_count(count)) == ("1" + "0" * 50_000, "1.00e50000")


@pytest.mark.slow
def test_a_tensor_with_100_000_uses(write, gradtrace):
    write(START + "loss = torch.stack([x] * 100_000).sum()\nloss.backward()")
    answer = gradtrace("paths train.py --from x --top 2 --json").json
    assert (answer["path_count"], answer["remainder"]["path_count"]) == ("100000", "99998")
    assert [value(part) for part in (*answer["rows"], answer["remainder"])] == [1, 1, 99_998]


def test_lengths_follow_the_binomial_law(write, gradtrace):
    write("""
        import torch
        from torch import nn
        layers = nn.ModuleList(nn.Linear(1, 1, bias=False) for _ in range(54)).double()
        x = torch.ones(1, dtype=torch.float64)
        h = x
        for layer in layers:
            nn.init.constant_(layer.weight, 0.25)
            h = h + layer(h)
        h.backward()
    """)
    found = gradtrace("paths train.py --from x --by length --json").json["rows"]
    assert [int(row["path_count"]) for row in found] == [math.comb(54, k) for k in range(55)]
    assert list(map(value, found)) == pytest.approx([math.comb(54, k) / 4**k for k in range(55)], rel=1e-12, abs=0)


def test_count_picks_the_outermost_modules_that_match(sample, gradtrace):
    sample("residual_mlp.py")
    found = gradtrace("paths residual_mlp.py --from x --by length --count '*.branch*' --json").json["rows"]
    assert [(row["length"], row["path_count"]) for row in found] == list(enumerate("14641"))
    assert "matches no module" in gradtrace("paths residual_mlp.py --from x --by length --count nope").err
    assert gradtrace("paths residual_mlp.py --from x --count stem").code == 2


def test_long_rows_show_their_choices_and_can_be_typed_back(sample, gradtrace):
    sample("transformer.py")
    found = {row["label"]: row for row in gradtrace("paths transformer.py --from ids --top 20 --json").json["rows"]}
    assert {"ids → loss", "ids → blocks.0.attn (v) → loss", "ids → blocks.{0-1}.mlp → loss"} <= set(found)
    flags = "--via blocks.{0-1}.mlp --avoid blocks.{0-2}.attn --avoid blocks.2.mlp"
    selected = gradtrace(f"paths transformer.py --from ids --json {flags}").json["selected"]
    assert selected["path_count"] == "1"
    assert selected["share"] == pytest.approx(found["ids → blocks.{0-1}.mlp → loss"]["share"], rel=1e-4)


def test_a_small_top_finds_paths_that_start_small_and_grow(sample, gradtrace):
    sample("transformer.py")
    few, every = (gradtrace(f"paths transformer.py --from ids --top {top} --csv").out.splitlines() for top in (3, 512))
    assert [row.split(",")[1] for row in few[:4]] == [row.split(",")[1] for row in every[:4]]


def test_a_large_remainder_points_to_the_tables_that_hold_it_all(sample, gradtrace):
    sample("residual_mlp.py")
    assert "--by length" not in gradtrace("paths residual_mlp.py --from x").out
    sample("deep_residual.py")
    table = gradtrace("paths deep_residual.py --from x --top 1").out
    assert "paths deep_residual.py --from x --by length" in table and "flow deep_residual.py --from x" in table
    assert "ranking is a search" in table


def test_save_writes_every_row(paths):
    paths("a = 2 * x; b = 3 * x; loss = a + b", "--top 1 --save g.safetensors")
    saved = {name: tensor.item() for name, tensor in load_file("g.safetensors").items()}
    assert saved == {"1: x → b → loss": 3, "remainder": 2, "selected": 5, "total": 5}
