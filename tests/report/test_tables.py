import csv
import io

import pytest
from rich.text import Text

from gradtrace_cli.model.trace import Grad, Names
from gradtrace_cli.report.bars import bar_maker
from gradtrace_cli.report.endings import path_shorteners
from gradtrace_cli.report.routes import shared_and_own
from gradtrace_cli.report.table import Table
from gradtrace_cli.report.text import grad_text, number, percent, short_count

COMMANDS = [
    "leaves",
    "ancestry --from {}",
    "fanin",
    "grads",
    "paths --from {}",
    "paths --from {} --by edge",
    "flow --edges",
]
AWKWARD = """
    import torch
    from torch import nn
    names = ["=SUM(A1)", "[bold red]x[/nope]", "-2,\\"3\\"", "a\\x1b[2Jb", ":smile:", "long" * 40]
    model = nn.ModuleDict({name: nn.Linear(1, 1) for name in names})
    x = torch.ones(1, requires_grad=True)
    loss = sum(layer(x) for layer in model.values())
    loss.backward()
"""


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.slow
def test_the_users_text_stays_text(command, write, gradtrace):
    write(AWKWARD)
    table, sheet = (gradtrace(f"{command.format('x')} train.py --all {flag}") for flag in ("", "--csv"))
    assert table.code == sheet.code == 0
    assert "\x1b" not in table.out + sheet.out
    assert all(len(line) <= 80 or " " not in line.strip() for line in table.out.splitlines())
    header, *rows = csv.reader(io.StringIO(sheet.out))
    assert rows and {len(row) for row in rows} == {len(header)}
    for cell in (cell for row in rows for cell in row if cell[:1] in tuple("=+-@")):
        float(cell)
    if not command.startswith("ancestry"):
        assert "[bold red]x[/nope]" in table.out and ":smile:" in table.out and "long" * 40 in table.out
        assert any("=SUM(A1)" in cell for row in rows for cell in row)


@pytest.mark.parametrize("command", [*COMMANDS, "paths --from {} --by length"])
def test_tables_fit_80_columns_without_cutting_a_number(command, sample, gradtrace):
    sample("transformer.py")
    table = gradtrace(f"{command.format('ids')} transformer.py").out
    assert 0 < max(map(len, table.splitlines())) <= 80
    assert "…" not in table and all(line.count("‖") % 2 == 0 for line in table.splitlines())


DEEP_NAMES = """
    import torch
    from torch import nn

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.post_attention_layernorm = nn.LayerNorm(4)
            self.block_sparse_mixture_of_experts = nn.ModuleDict({"intermediate_projection": nn.Linear(4, 4)})

        def forward(self, x):
            return x + self.block_sparse_mixture_of_experts["intermediate_projection"](self.post_attention_layernorm(x))

    layers = nn.Sequential(Block(), Block(), Block())
    model = nn.ModuleDict({"base_model": nn.ModuleDict({"language_model": nn.ModuleDict({"layers": layers})})})
    model.base_model.language_model.layers[2].post_attention_layernorm.register_forward_hook(lambda *a: a[2].detach())
    x = torch.randn(2, 4, requires_grad=True)
    model.base_model.language_model.layers(x).square().sum().backward()
"""


@pytest.mark.parametrize("columns", [40, 80])
@pytest.mark.slow
def test_no_word_is_cut_and_a_shortened_name_means_the_same(columns, write, gradtrace, monkeypatch):
    script = write(DEEP_NAMES, "a_training_script_with_a_name_that_goes_on.py").name
    for command in [*COMMANDS[:-1], "flow --edges --depth 9", "check"]:  # a rolled flow may drop its classes
        tables = []
        for width in (1000, columns):
            monkeypatch.setenv("COLUMNS", str(width))
            tables.append(gradtrace(f"{command.format('x')} {script}").out)
        wide, narrow = ({word for word in table.split() if word.strip("─█▒▏▎▍▌▋▊▉▁▂▃▄▅▆▇")} for table in tables)
        assert all(any(f".{whole}".endswith(f".{word}") for word in narrow) for whole in wide - {"module"}), command
        assert all(any(f".{whole}".endswith(f".{word}") for whole in wide) for word in narrow), command
        assert all(len(line) <= columns or " " not in line.strip() for line in tables[1].splitlines()), command
    whole = gradtrace(f"leaves {script} --json").json["leaves"][-1]
    printed = next(word for word in gradtrace(f"leaves {script}").out.split()[::-1] if word.endswith("projection.bias"))
    assert len(printed) < len(whole["name"])
    assert gradtrace("grads", script, "--of", printed, "--json").json["tensors"][0]["id"] == whole["id"]


def test_a_path_keeps_the_parts_that_tell_it_from_another():
    paths = [f"model.{side}.block.0.attention.query" for side in ("encoder", "decoder")]
    for shorten in path_shorteners(Names(modules=dict.fromkeys(paths, "Linear"))):
        assert shorten(Text(paths[0])).plain == "encoder.block.0.attention.query"


def test_a_long_expression_names_its_result_by_its_outline(write, gradtrace):
    write("""
        import torch
        import torch.nn.functional as F
        student_logits, teacher_logits = torch.randn(3, 4, requires_grad=True), torch.randn(3, 4)
        loss = student_logits.mean() + F.kl_div(
            F.log_softmax(student_logits / 2, dim=-1), F.softmax(teacher_logits / 2, dim=-1), reduction="batchmean"
        )
        loss.backward()
    """)
    term = gradtrace("ancestry train.py --from 'student_logits / 2' --json").json["witness"][-2]
    assert term["label"] == "F.kl_div(...)"
    assert gradtrace("grads", "train.py", "--of", term["label"], "--json").json["tensors"][0]["id"] == term["id"]


def test_long_paths_say_once_what_they_share():
    labels = ["x → h.0 → h.0.attn (v) → h.1 → h.{1-2}.mlp → loss", "x → h.{0-1} → h.2.mlp → (9 more) → loss"]
    shared, own = shared_and_own(labels)
    assert (shared, own) == ("x → h.{0-1} → h.2.mlp → loss", ["h.0.attn (v) → h.1.mlp", "(9 more)"])


def test_the_rest_of_a_wrapped_cell_does_not_look_like_a_row():
    table = Table("step", ">n")
    table.add_row("one two three", "1")
    assert [line.plain for line in table.lines(11)][2:] == ["one two   1", "  three"]


def test_csv_rows_add_up(sample, gradtrace):
    sample("branches.py")
    rows = csv.DictReader(io.StringIO(gradtrace("paths branches.py --from x --top 1 --csv").out))
    assert [(row["row"], row["path_count"], row["value"]) for row in rows] == [
        ("path", "1", "10.0"),
        ("remainder", "2", "5.0"),
        ("total", "3", "15.0"),
    ]


def test_a_nameless_junction_says_where_it_is(write, gradtrace):
    write("""
        import torch
        model = torch.nn.Sequential(torch.nn.TransformerEncoderLayer(4, 1, 8, dropout=0.0))
        model(torch.randn(3, 1, 4)).square().sum().backward()
    """)
    assert "in 0.self_attn)  3 branches" in gradtrace("fanin train.py").out


def test_numbers_are_never_rounded_to_a_false_zero():
    assert [percent(share) for share in (0, -0.0, 1e-9, -0.25, None)] == ["0.0%", "0.0%", "1e-7%", "-25.0%", "-"]
    assert [number(value) for value in (1e-30, 123456.0, -0.0)] == ["1e-30", "1.235e5", "0"]
    assert [grad_text(Grad(norm, (100,))) for norm in (0.0, 1e-40)] == ["0", "‖1e-40‖"]
    assert short_count(2**48) == "2.81e14"


def test_bars_grow_both_ways_from_one_axis():
    bar = bar_maker([1.5, -0.5], 8)
    assert [bar(share).plain for share in (1.5, -0.5, None)] == ["  ██████", "▒▒", ""]
