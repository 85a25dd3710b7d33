"""Static pictures, read back from their SVG as a person would read them."""

import re
from pathlib import Path

import pytest
import torch
from picture_reader import norm_in, run_plainly

DEEP = """
    import torch
    from torch import nn

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(4, 4), nn.Linear(4, 4)
            self.fault = lambda h: h

        def forward(self, h):
            return h + self.down(self.fault(self.up(h).tanh()))

    torch.manual_seed(1)
    model = nn.Sequential()
    model.blocks = nn.Sequential(*(Block() for _ in range(40)))
    {fault}
    x = torch.randn(30, 4, requires_grad=True)
    loss = model(x).square().mean()
    loss.backward()
"""


def test_small_script_shows_each_operation_with_its_value(sample, render):
    sample("branches.py")
    seen = render("branches.py")
    assert sorted(seen.titles) == ["b1", "b1 + b2", "b2", "b3", "loss", "x"]
    branches = {later: (label, width) for earlier, later, label, width in seen.lines if earlier == "x"}
    assert {name: label for name, (label, _) in branches.items()} == {
        "b1": "2 · 13.3% of Σ", "b2": "3 · 20.0% of Σ", "b3": "10 · 66.7% of Σ",
    }  # fmt: skip
    assert branches["b1"][1] < branches["b2"][1] < branches["b3"][1]
    assert "Σ 3 branches = 15" in seen.box("x")
    assert "branches are summed here" in seen.text


def test_shares_are_signed_and_paths_ranked(write, render):
    write("""
        import torch
        x = torch.tensor(1.0)
        w = torch.tensor(7.0, requires_grad=True)
        a = 5 * x
        b = -3 * x
        c = a * a
        loss = c / 10 + b + w
        loss.backward()
    """)
    seen = render("train.py --from x")  # the gradient is 2.5 + 2.5 - 3
    assert "w" not in seen.titles
    assert seen.labels("x", "a")[0].startswith("250.0% · 5")
    assert seen.labels("x", "b") == ["-150.0% · -3 path 1"]
    assert [label.split()[0] for label in seen.labels("a", "c")] == ["125.0%", "125.0%"]
    assert "path 1: -150.0%" in seen.text
    assert "a negative share" in seen.text


def test_numbers_on_folded_boxes_match_autograd(write, render):
    plain = run_plainly(write(DEEP.format(fault="")))
    seen = render("train.py")
    blocks, rest = plain["model"].blocks, "blocks.1 … blocks.39"
    assert "39 × Block" in seen.box(rest)
    joint = torch.cat([parameter.grad.flatten() for parameter in blocks[1:].parameters()]).norm().item()
    assert norm_in(seen.box(rest).partition("156 parameters")[2]) == pytest.approx(joint, rel=1e-3)
    assert norm_in(seen.box("blocks.0.up")) == pytest.approx(blocks[0].up.weight.grad.norm().item(), rel=1e-3)
    first = blocks[0](plain["x"])
    (whole,) = torch.autograd.grad(blocks[1:](first).square().mean(), first)
    (label,) = (label for _, later, label, _ in seen.lines if later == rest)  # two edges: the skip and the branch
    assert norm_in(label) == pytest.approx(whole.norm().item(), rel=1e-3)


def test_a_sum_that_the_trace_cannot_know_is_not_shown_as_one(write, render):
    write("""
        import torch
        class Twice(torch.nn.Module):
            def forward(self, h):
                return 3 * h - 2 * h
        model = torch.nn.Sequential(Twice())
        big, small = torch.ones(100, requires_grad=True), torch.ones(1, requires_grad=True)
        loss = model(big).sum() + big.sum() + model(small).sum() + small.sum()
        loss.backward()
    """)
    seen = render("train.py --depth 1 --hide 0")
    labels = [label for earlier, _, label, _ in seen.lines if earlier in ("big", "small") and "hidden" in label]
    assert sorted(labels) == ["1 · 50.0% of Σ via hidden", "2 edges, largest ‖30‖ 50.0% of Σ via hidden"]
    assert "norms do not add" in seen.notes


def test_shares_are_conserved_through_folded_boxes(write, render):
    write(DEEP.format(fault=""))
    seen = render("train.py --from x")

    def total(side, title):
        return sum(float(line[2].partition("%")[0]) for line in seen.lines if line[side] == title)

    assert total(0, "x") == pytest.approx(100, abs=0.11)
    assert total(1, "loss") == pytest.approx(100, abs=0.11)
    for title in set(seen.titles) - {"x", "loss"}:
        assert total(0, title) == pytest.approx(total(1, title), abs=0.21)


@pytest.mark.parametrize(
    ("fault", "words"),
    [("(h * 0).sqrt()", "NaN or inf starts here"), ("h * 0", "zero starts here"), ("h.detach()", "cut by .detach()")],
)
@pytest.mark.slow
def test_a_fault_deep_in_a_repeat_stays_in_sight(write, render, fault, words):
    write(DEEP.format(fault=f"model.blocks[23].fault = lambda h: {fault}"))
    for arguments in ("", "--hide 'blocks.*'"):
        seen = render(f"train.py {arguments}")
        assert words in seen.text
        assert "train.py:16" in seen.text
        assert {"blocks.23.up", "blocks.23.down"} & set(seen.titles)
    assert words in render("train.py --depth 1").text


def test_a_cut_is_drawn_between_what_it_starves_and_what_uses_it(sample, render):
    sample("lost_gradient.py")
    seen = render("lost_gradient.py")
    assert "lost_gradient.py:15 | scaled = features.detach() / 2" in seen.box("cut by .detach()")
    assert "encoder.weight" in seen.box("2 tensors")
    route = [("2 tensors", "features"), ("features", "cut by .detach()"), ("cut by .detach()", "head")]
    assert set(route) <= {line[:2] for line in seen.lines}
    assert "cut off by" in render("lost_gradient.py --from encoder.weight").notes


def test_a_root_with_no_history_shows_its_cut(write, render):
    write("""
        import torch
        w = torch.ones(3, requires_grad=True)
        error = w.sum()
        loss = torch.tensor(error.item())
        loss.backward()
    """)
    seen = render("train.py")
    assert "does not require grad" in seen.box("loss")
    assert [earlier for earlier, later, *_ in seen.lines if later == "loss"] == ["cut by .item()"]
    assert "no gradient arrives" in seen.box("w")


def test_a_harmless_mask_is_not_a_cut_and_an_unused_layer_is_shown(write, render):
    write("""
        import torch
        model = torch.nn.ModuleDict({"used": torch.nn.Linear(2, 2), "spare": torch.nn.Linear(2, 2)})
        y = model["used"](torch.ones(2))
        loss = (y * (y > -9)).sum()
        loss.backward()
    """)
    seen = render("train.py")
    assert "cut" not in seen.text
    assert "spare.weight | spare.bias | no gradient: unused" in seen.box("2 tensors")


SPRAWLING = {
    "loop": "for _ in range(1500): h = (h * w).tanh() + h",
    "nested loops": "for _ in range(20):\n    for _ in range(9): h = h * w\n    h = h.tanh()",
    "no pattern": "for _ in range(900): h = random.choice([torch.sin, torch.cos, w.mul, h.add])(h).clamp(-2, 2)",
    "many leaves": "h = torch.stack([torch.ones(3, requires_grad=True) for _ in range(500)]).sum(0)",
    "dense": "seen = [h]\nfor _ in range(60): seen.append(torch.stack(seen).mean(0).sin())\nh = seen[-1]",
    "many cuts": "\n".join(f"h = h.sin() + (w * {count}).detach()" for count in range(60)),
    "many zeros": "for _ in range(200): h = h + torch.ones(3, requires_grad=True) * random.choice([0, 1])",
}


@pytest.mark.parametrize("body", SPRAWLING.values(), ids=SPRAWLING)
@pytest.mark.slow
def test_any_graph_fits_a_page(write, render, body):
    start = "import random, torch\nrandom.seed(0)\nh = w = torch.full((3,), 0.5, requires_grad=True)"
    write(f"{start}\n{body}\nloss = h.sum()\nloss.backward()")
    seen = render("train.py")
    assert len(seen.boxes) <= 80
    assert max(seen.size) <= 3000
    assert "loss" in seen.titles


def test_every_turn_of_a_loop_is_counted(sample, render):
    sample("rnn.py")
    seen = render("rnn.py -- --length 50")
    rolled = sum(int(count or 1) for count in re.findall(r"(?:(\d+) × )?\(Linear, Linear, add, tanh\)", seen.text))
    assert rolled + len(re.findall(r"^turn \d+$", seen.text, re.MULTILINE)) == 50
    assert len(seen.boxes) < 15


def test_a_tied_weight_is_a_junction_outside_both_layers(sample, render):
    sample("transformer.py")
    seen = render("transformer.py")
    assert {later for earlier, later, *_ in seen.lines if earlier == "embed.weight"} == {"embed", "logits = head"}


def test_each_result_of_one_operation_has_its_own_name(write, render):
    write("""
        import torch
        x = torch.ones(2, requires_grad=True)
        a, b = x.chunk(2)
        loss = torch.sub(a, b, alpha=4)
        loss.backward()
    """)
    assert sorted(render("train.py").labels("a, b", "loss")) == ["a 1", "b -4"]


def test_a_hook_on_a_junction_is_shown_apart_from_the_sum(write, render):
    write("""
        import torch
        x = torch.tensor(1.0, requires_grad=True)
        x.register_hook(lambda grad: grad.clamp(max=1))
        a, b = 2 * x, 3 * x
        (a + b).backward()
    """)
    seen = render("train.py")
    assert "= 5, hooked to 1" in seen.box("x")
    assert seen.labels("x", "a") + seen.labels("x", "b") == ["2", "3"]


@pytest.mark.slow
def test_depth_focus_hide_and_full(write, render, gradtrace):
    write(DEEP.format(fault=""))
    assert not [title for title in render("train.py --depth 1").titles if "blocks." in title]
    assert sum("blocks." in title for title in render("train.py --depth 2 --full").titles) == 40
    focused = render("train.py --focus blocks.7").titles
    assert {"blocks.0 … blocks.6", "blocks.7.up", "blocks.8 … blocks.39"} <= set(focused)
    assert "blocks.0.up" not in focused
    hidden = render("train.py --hide '*.up'")
    assert "blocks.0.up" not in hidden.titles
    assert any(earlier == "x" and "via hidden" in label for earlier, _, label, _ in hidden.lines)
    # Each block has 4 parameters, 2 transposes, 2 products, a tanh and a sum. x, the square and the mean are besides.
    assert len(re.findall(r"\bid=b\d+", gradtrace("render train.py --full").out)) == 40 * 10 + 3


@pytest.mark.slow
def test_the_users_text_stays_text(write, render):
    name = r"""<b>&lt;&x; "q" \N\l\\ ]]> {a|b}"""
    write(f"""
        import torch
        model = torch.nn.ModuleDict({{{name!r}: torch.nn.Linear(2, 2), "bell\\a\\\\": torch.nn.Tanh()}})
        h = torch.ones(2)
        for layer in model.values():
            h = layer(h).exp()
        loss = h.sum()
        loss.backward()
    """)
    seen = render("train.py")
    assert {name, "bell\\x07\\"} <= set(seen.titles)
    assert name in render("train.py --full").text


@pytest.mark.parametrize(("suffix", "start"), [("png", b"\x89PNG"), ("pdf", b"%PDF"), ("dot", b"digraph")])
def test_formats_need_nothing_on_the_path(sample, gradtrace, monkeypatch, suffix, start):
    sample("branches.py")
    monkeypatch.setenv("PATH", "")
    assert gradtrace(f"render branches.py -o graph.{suffix}").code == 0
    assert Path(f"graph.{suffix}").read_bytes().startswith(start)


def test_a_saved_trace_falls_back_to_sizes(sample, gradtrace, render):
    sample("branches.py")
    assert gradtrace("record branches.py -o run.gtrace").code == 0
    seen = render("run.gtrace --from x")
    assert seen.labels("x", "b3") == ["10"]
    assert "no shares" in seen.notes


@pytest.mark.parametrize(
    ("limit", "words"), [("--layout-seconds 0.001", "more than 0.001 s"), ("--layout-memory 1", "more than 1 MB")]
)
def test_a_layout_past_its_limit_leaves_advice_and_the_dot_file(sample, gradtrace, limit, words):
    sample("branches.py")
    Path("graph.dot").write_text("the user's own")
    result = gradtrace(f"render branches.py -o graph.svg {limit}")
    assert result.code == 2
    assert all(part in result.err for part in (words, "--focus", "graph.2.dot"))
    assert Path("graph.2.dot").read_text(encoding="utf-8") == gradtrace("render branches.py").out
    assert Path("graph.dot").read_text() == "the user's own"
    assert not Path("graph.svg").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("-o graph.jpeg", ".svg, .png"),
        ("-o missing/graph.svg", "no folder"),
        ("--focus b4", "--focus 'b4' matches no"),
        ("--hide nothing", "--hide 'nothing' matches no"),
        ("--from y", "Nothing is called 'y'"),
        ("--layout-seconds 0", "more than 0 seconds"),
    ],
)
def test_bad_options_name_their_cause(sample, gradtrace, arguments, words):
    sample("branches.py")
    result = gradtrace(f"render branches.py {arguments}")
    assert (result.code, result.out) == (2, "")
    assert words in result.err


@pytest.mark.pretrained
@pytest.mark.slow
def test_gpt2_fits_one_screen_and_a_small_page(sample, gradtrace, render):
    sample("gpt2.py")
    assert gradtrace("record gpt2.py -o run.gtrace").code == 0
    seen = render("run.gtrace")
    assert len(seen.boxes) <= 25
    assert max(seen.size) <= 1600
    assert "11 × GPT2Block" in seen.box("h.1 … h.11")
    result = gradtrace("render run.gtrace -o graph.html")
    assert "cannot be opened" not in result.err
    assert Path("graph.html").stat().st_size < 3_000_000
