"""Indices in names, `grads --along` and the arranging of `grads`, against plain backward passes in float64."""

import csv
import io
import random
import runpy

import pytest
import torch
from oracle import Oracle
from programs import LINEAR_HOOKS, random_program
from safetensors.torch import load_file

import gradtrace_cli as gt

INDICES = ["0", "-1", "1, 2", ":, 1:3", "..., -1", "0, ::2", ":1", "1][2:"]
CAUSAL = """\
import torch
from torch import nn

torch.manual_seed(0)
net = nn.ModuleDict(dict(embed=nn.Embedding(9, 6), head=nn.Sequential(nn.Linear(6, 5), nn.Tanh()))).double()
ids = torch.randint(9, (3, 7))
embedded = net.embed(ids)
logits = net.head(embedded.cumsum(1))
loss = logits.square().mean()
"""


def gradient(scalar, tensor):
    return torch.autograd.grad(scalar, tensor, retain_graph=True, materialize_grads=True)[0]


def close(tensor):
    return pytest.approx(tensor.flatten().tolist(), rel=1e-9, abs=1e-12)


def index(tensor, text):
    return eval(f"tensor[{text}]")


def norms(tensor, axis):
    return torch.stack([row.norm() for row in tensor.unbind(axis)])


@pytest.fixture
def causal(write):
    write(f"{CAUSAL}loss.backward()\n")
    return runpy.run_path(str(write(CAUSAL, "plain.py")))


@pytest.mark.parametrize("seed", range(12))
def test_parts_of_the_root_and_of_the_gradient_in_random_programs(gradtrace, write, seed):
    program, chance = random_program(seed, hooks=LINEAR_HOOKS if seed % 2 else ()), random.Random(seed)
    write(program.source)
    plain, (of, to) = Oracle(program).scope, chance.choices(INDICES, k=2)
    expected = index(gradient(index(plain["v6"], to).sum(), plain["v0"]), of)
    along = [f"--along={-1}"] if expected.dim() else []
    (row,) = gradtrace("grads", "train.py", f"--of=v0[{of}]", f"--to=v6[{to}]", "--json", *along).json["tensors"]
    assert (row["grad"]["values"], row["shape"]) == (close(expected), list(expected.shape))
    assert not along or row["along"] == close(norms(expected, -1))
    descent = gradtrace("ancestry", "train.py", f"--from=v0[{of}]", f"--to=v6[{to}]", "--json").json
    assert descent["grad"]["values"] == close(expected)


@pytest.mark.parametrize("seed", range(8))
def test_paths_and_flow_split_the_picked_elements(gradtrace, write, seed):
    program, text = random_program(seed, hooks=LINEAR_HOOKS if seed % 2 else (), steps=4), INDICES[seed]
    write(program.source)
    oracle = Oracle(program)
    paths, total = oracle.paths(oracle.scope["v0"]), index(oracle.total(oracle.scope["v0"]), text)
    answer = gradtrace("paths", "train.py", f"--from=v0[{text}]", "--top=3", "--json").json
    assert answer["total"]["values"] == close(total)
    largest = torch.stack([index(path.gradient, text).norm() for path in paths]).sort(descending=True).values[:3]
    assert [row["grad"]["norm"] if row["grad"] else 0 for row in answer["rows"]] == close(largest)
    by_edge = gradtrace("paths", "train.py", f"--from=v0[{text}]", "--by=edge", "--json").json
    assert sum(torch.tensor(r["grad"]["values"], dtype=total.dtype) for r in by_edge["rows"]).tolist() == close(total)
    flow = gradtrace("flow", "train.py", f"--from=v0[{text}]", "--json").json
    assert flow["norm"] == pytest.approx(total.norm().item())
    for row in flow["modules"] if total.any() else ():
        through = sum(index(path.gradient, text) for path in paths if oracle.passes(path, row["module"]))
        assert row["share"] == pytest.approx(((through * total).sum() / total.square().sum()).item(), abs=1e-9)


def test_terms_split_the_picked_elements(gradtrace, write):
    source = f"{CAUSAL}size = embedded.abs().mean()\ntotal = loss + size\n"
    write(f"{source}total.backward()\n")
    plain = runpy.run_path(str(write(source, "plain.py")))
    answer = gradtrace("split train.py --of 'embedded[1, 2]' --json").json
    for part, term in zip(answer["parts"], ("loss", "size"), strict=True):
        assert part["grad"]["values"] == close(gradient(plain[term], plain["embedded"])[1, 2])


@pytest.mark.parametrize(
    ("flags", "scalar"),
    [
        ("--to 'logits[0, 4, 1]'", "logits[0, 4, 1]"),
        ("--to 'logits[:, 4]' --reduce mean", "logits[:, 4].mean()"),
        ("--to 'logits[1, :5]' --reduce square", "logits[1, :5].square().sum()"),
        ("--to 'logits[0, 4]' --to 'logits[:2, 4, 0]'", "logits[0, 4].sum() + logits[:2, 4, 0].sum()"),
    ],
)
def test_along_says_which_positions_an_output_depends_on(gradtrace, causal, flags, scalar):
    expected = norms(gradient(eval(scalar, causal), causal["embedded"]), 1)
    for of in ("embedded --along 1", "ids --along -1"):
        assert gradtrace(f"grads train.py {flags} --of {of} --json").json["tensors"][0]["along"] == close(expected)
    assert "It is zero at 2 positions of 7: 5-6." in gradtrace(f"grads train.py {flags} --of ids --along 1").out


def test_positions_are_those_of_the_whole_tensor_in_every_format(gradtrace, causal):
    expected = gradient(causal["loss"], causal["embedded"])[1, 2::2]
    command = "grads train.py --of 'ids[1, 2::2]' --along 0"
    (row,) = gradtrace(f"{command} --json --save part.safetensors").json["tensors"]
    assert (row["positions"], row["along"]) == ([2, 4, 6], close(norms(expected, 0)))
    assert torch.equal(load_file("part.safetensors")["ids[1, 2::2]"], expected)
    rows = list(csv.DictReader(io.StringIO(gradtrace(f"{command} --csv").out)))
    assert ([r["position"] for r in rows], [float(r["norm"]) for r in rows]) == (["2", "4", "6"], row["along"])


def test_a_list_leaves_out_the_axis_where_a_tensor_lacks_it(gradtrace, causal):
    rows = {row["name"]: row["along"] for row in gradtrace("grads train.py --along 1 --json").json["tensors"]}
    assert (rows["head.0.bias"], rows["loss"]) == (None, None)
    assert rows["head.0.weight"] == close(norms(gradient(causal["loss"], causal["net"].head[0].weight), 1))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("grads --of 'embedded[17]'", "out of range: embedded has shape (3, 7, 6)"),
        ("grads --to 'logits[0, 7]'", "out of range: logits has shape (3, 7, 5)"),
        ("paths --from 'ids[0, 0, 0]'", "too many indices: ids has shape (3, 7)"),
        ("grads --of 'embedded[i]'", "only whole numbers"),
        ("grads --of 'embedded[0]' --along 2", "--along 2 is out of range: embedded[0] has shape (7, 6)"),
        ("grads --along 3", "--along 3 is out of range"),
        ("grads --along 0 --depth 1", "Choose one"),
        ("fanin --at 'embedded[0]'", "takes a whole tensor"),
        ("leaves --of 'embed.weight[0]'", "grads"),
        ("split --of 'embedded[0]' --of 'embedded[1]'", "names embedded twice"),
    ],
)
def test_bad_indices_are_explained(gradtrace, causal, command, message):
    result = gradtrace(f"{command} train.py")
    assert (result.code, message in " ".join(result.err.split())) == (2, True), result.err


def test_a_saved_trace_answers_for_the_gradients_that_it_keeps_whole(gradtrace, causal):
    gradtrace("record train.py -o run.gtrace --to 'logits[0, 4]'")
    expected = gradient(causal["logits"][0, 4].sum(), causal["net"].head[0].weight)[1:4, 2:]
    command = "grads run.gtrace --of 'head.0.weight[1:4, 2:]' --along 1 --json"
    (row,) = gradtrace(f"{command} --to 'logits[0,4]'").json["tensors"]
    assert (row["grad"]["values"], row["along"]) == (close(expected), close(norms(expected, 1)))
    assert "logits[0, 4] depends on" in gradtrace("leaves run.gtrace").out
    refused = ["grads --of 'embedded[0]'", "grads --of embedded --along 1", "paths --by edge --from 'embedded[0]'"]
    for command in (*refused, "leaves --to logits", "leaves --to 'logits[1]'"):
        result = gradtrace(f"{command} run.gtrace")
        assert (result.code, "needs a run of the script" in result.err) == (2, True), command


def test_one_number_after_a_container_picks_a_layer_and_any_other_index_its_output(gradtrace, causal):
    rows = gradtrace("grads train.py --of 'head[0]' --of 'head[0, 5]' --of 'head#1[0]' --json").json["tensors"]
    assert [(row["op"], row["shape"]) for row in rows] == [("view", [3, 7, 5]), ("tanh", [5]), ("tanh", [7, 5])]


def test_only_parts_that_share_an_element_count_twice(gradtrace, causal):
    answer = gradtrace("ancestry train.py --json --from 'logits[0]' --from 'logits[1]' --from 'logits[1:, 2]'").json
    assert answer["overlaps"] == [{"earlier": "logits[1]", "later": "logits[1:, 2]"}]


def test_grads_sorts_groups_and_measures_as_leaves_does(gradtrace, causal):
    parameters = dict(causal["net"].named_parameters())
    grads = {name: gradient(causal["loss"], weight) for name, weight in parameters.items()}
    ratios = {name: (grad.norm() / parameters[name].norm()).item() for name, grad in grads.items()}
    rows = gradtrace("grads train.py --sort ratio --json").json["tensors"]
    assert [(row["name"], row["ratio"]) for row in rows[:3]] == [
        (name, pytest.approx(ratios[name])) for name in sorted(ratios, key=ratios.get, reverse=True)
    ]
    rms = {row["name"]: row["rms"] for row in rows}
    assert rms["logits"] == pytest.approx(gradient(causal["loss"], causal["logits"]).square().mean().sqrt().item())
    (group,) = gradtrace("grads train.py --of 'head.0.*' --depth 1 --json").json["groups"]
    together = torch.cat([grads["head.0.weight"].flatten(), grads["head.0.bias"]])
    assert (group["name"], group["count"], [group["grad"]["norm"]]) == ("head", 2, close(together.norm()))
    (row,) = gradtrace("grads train.py --of 'head.0.weight[2]' --stats --json").json["tensors"]
    assert [row["ratio"]] == close(grads["head.0.weight"][2].norm() / parameters["head.0.weight"][2].norm())


def test_the_api_with_a_scaler_and_sparse_tiny_complex_and_infinite_gradients():
    table = torch.nn.Embedding(4, 2, sparse=True).double()
    tiny, wild = (torch.ones(3, 2, dtype=torch.float64, requires_grad=True) for _ in range(2))
    wave = torch.ones(2, 2, dtype=torch.complex128, requires_grad=True)
    factors = torch.tensor([[1.0], [torch.inf], [torch.nan]])
    with gt.trace(table) as t:
        loss = table(torch.tensor([1, 1, 3])).sum() + 1e-200 * tiny.sum() + (wild * factors).sum()
        loss = loss + (wave[0] * (3 + 4j)).real.sum()
        torch.amp.GradScaler("cpu").scale(loss).backward()
    found = [row.along for row in t.grads("table.weight", tiny, wild, wave, along=0).tensors]
    expected = [[0, 2, 0, 1], [1e-200] * 3, [1, torch.inf, torch.nan], [5, 0]]
    assert found == [pytest.approx([2**0.5 * n for n in row], rel=1e-9, abs=0, nan_ok=True) for row in expected]
    assert t.grad("table.weight[1]").tolist() == [2, 2]
