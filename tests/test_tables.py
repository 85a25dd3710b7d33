import csv
import io

import pytest

from gradtrace_cli.model.trace import Grad
from gradtrace_cli.report.bars import bar_maker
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
def test_the_users_text_stays_text(command, write, gradtrace):
    write(AWKWARD)
    table, sheet = (gradtrace(f"{command.format('x')} train.py --all {flag}") for flag in ("", "--csv"))
    assert table.code == sheet.code == 0
    assert "\x1b" not in table.out + sheet.out and max(map(len, table.out.splitlines())) <= 80
    header, *rows = csv.reader(io.StringIO(sheet.out))
    assert rows and {len(row) for row in rows} == {len(header)}
    for cell in (cell for row in rows for cell in row if cell[:1] in tuple("=+-@")):
        float(cell)
    if not command.startswith("ancestry"):
        assert "[bold red]x[/nope]" in table.out and ":smile:" in table.out
        assert any("=SUM(A1)" in cell for row in rows for cell in row)


@pytest.mark.parametrize("command", [*COMMANDS, "paths --from {} --by length"])
def test_tables_fit_80_columns_without_cutting_a_number(command, sample, gradtrace):
    sample("transformer.py")
    table = gradtrace(f"{command.format('ids')} transformer.py").out
    assert 0 < max(map(len, table.splitlines())) <= 80
    assert "…" not in table and all(line.count("‖") % 2 == 0 for line in table.splitlines())


def test_a_table_says_what_it_left_out_and_keeps_what_is_wrong(write, gradtrace):
    write("""
        import torch
        weights = torch.nn.ParameterList(torch.ones(1) for _ in range(50))
        loss = sum(weight * (number != 45) for number, weight in enumerate(weights))
        loss.backward()
    """)
    table = gradtrace("leaves train.py").out
    assert "20 more leaves" in table and "--all" in table and "45" in table and "44" not in table
    assert "44" in gradtrace("leaves train.py --all").out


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
