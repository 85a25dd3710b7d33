"""`split --by term`, against one plain backward pass for each term in float64."""

import csv
import io
import itertools
import random
import runpy
import textwrap

import pytest
import torch
from programs import LINEAR_HOOKS, random_program
from torch.utils.checkpoint import checkpoint

import gradtrace_cli as gt

PRELUDE = """\
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
net = nn.ModuleDict(dict(trunk=nn.Sequential(nn.Linear(4, 8), nn.Tanh()), head=nn.Linear(8, 3))).double()
x, y = torch.randn(6, 4).double(), torch.randn(6, 3).double()
hidden = net.trunk(x)
out = net.head(hidden)
"""
FIT, SIZE = "F.mse_loss(out, y)", "out.abs().mean()"
DECAY = "sum(p.square().sum() for p in net.parameters())"
COLUMNS = [f"F.mse_loss(out[:, {n}], y[:, {n}])" for n in range(3)]

# How a loss is written, and the label, weight and value of each of its terms.
FORMS = {
    "variables": (f"fit = {FIT}\nsize = {SIZE}\nloss = fit - size / 4", [("fit", 1, FIT), ("size", -0.25, SIZE)]),
    "expressions": (f"loss = {FIT} + 0.3 * {SIZE}", [(FIT, 1, FIT), (SIZE, 0.3, SIZE)]),
    "+= and a weight decay": (
        f"loss = {FIT}\nloss += 0.1 * {SIZE}\nloss += 0.01 * {DECAY}",
        [(FIT, 1, FIT), (SIZE, 0.1, SIZE), ("p.square().sum()#*", 0.01, DECAY)],
    ),
    "a dictionary in a function": (
        f"def total():\n    losses = {{'fit': {FIT}}}\n    losses['reg'] = {DECAY}\n"
        "    return sum(weight * term for weight, term in zip((2, 0.1), losses.values()))\nloss = total()",
        [('losses["fit"]', 2, FIT), ('losses["reg"]', 0.1, DECAY)],
    ),
    "a stacked mean": (
        f"parts = [{', '.join(COLUMNS)}]\nloss = torch.stack(parts).mean()",
        [(f"parts[{n}]", 1 / 3, column) for n, column in enumerate(COLUMNS)],
    ),
    "a loop": (
        "loss = 0\nfor n in range(3):\n    part = F.mse_loss(out[:, n], y[:, n])\n    loss = loss + part",
        [(f"part#{n + 1}", 1, column) for n, column in enumerate(COLUMNS)],
    ),
    "one value for each sample": (
        "fit = (out - y).square().sum(1)\nsize = out.abs().sum(1)\nloss = (fit + 0.1 * size).mean()",
        [("fit", 1, "fit.mean()"), ("size", 0.1, "size.mean()")],
    ),
    "a named sum, scaled for accumulation": (
        f"fit = {FIT}\nkl = -0.5 * (1 + out - out.exp()).sum()\nloss = fit + 4 * kl\nloss = loss / 8",
        [("fit", 1 / 8, FIT), ("kl", 0.5, "kl")],
    ),
    "one term inside another": (
        f"fit = {FIT}\nroot = fit.sqrt()\nloss = fit + 2 * root",
        [("fit", 1, FIT), ("root", 2, "root")],
    ),
    "a gradient penalty": (
        f"fit = {FIT}\nslope = torch.autograd.grad(out.sin().sum(), hidden, create_graph=True)[0]\n"
        "penalty = slope.square().mean()\nloss = fit + 10 * penalty",
        [("fit", 1, FIT), ("penalty", 10, "penalty")],
    ),
    "label smoothing is one term": (
        "loss = F.cross_entropy(out, y.argmax(1), label_smoothing=0.1)",
        [("loss", 1, "loss")],
    ),
}


def flat_gradient(scalar, tensors):
    found = torch.autograd.grad(scalar, tensors, retain_graph=True, materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in found])


def shares_of(gradients):
    total = sum(gradients)
    return pytest.approx([float(gradient @ total / (total @ total)) for gradient in gradients], abs=1e-10)


def column(answer, key):
    return [part[key] for part in answer["parts"]]


def assert_matches(answer, terms, tensors):
    gradients = [flat_gradient(term, tensors) for term in terms]
    assert column(answer, "share") == shares_of(gradients)
    norms = [grad["norm"] if grad else 0 for grad in column(answer, "grad")]
    assert norms == pytest.approx([float(gradient.norm()) for gradient in gradients], rel=1e-10, abs=1e-13)
    assert answer["total"]["norm"] == pytest.approx(float(sum(gradients).norm()), rel=1e-10)
    for (row, first), (col, second) in itertools.product(enumerate(gradients), repeat=2):
        if min(first.norm(), second.norm()) > 1e-12:
            assert answer["cosines"][row][col] == pytest.approx(float(first @ second / first.norm() / second.norm()))
    assert not any("Warning" in remark for remark in answer["remarks"])


@pytest.fixture
def script(write):
    """Writes a script that ends in backward, and gives the variables of a plain run that stops before it."""

    def script(ending, prelude=PRELUDE):
        source = f"{prelude}{textwrap.dedent(ending)}\n"
        write(f"{source}loss.backward()\n")
        return runpy.run_path(str(write(source, "plain.py")))

    return script


@pytest.mark.parametrize("form", FORMS)
def test_terms_are_found_named_and_measured(gradtrace, script, form):
    ending, expected = FORMS[form]
    plain = script(ending)
    labels, weights, sources = zip(*expected, strict=True)
    values = [eval(source, plain) for source in sources]
    terms = [weight * value for weight, value in zip(weights, values, strict=True)]
    answer = gradtrace("split train.py --by term --json").json
    assert column(answer, "label") == list(labels)
    assert column(answer, "weight") == pytest.approx(weights)
    assert column(answer, "value") == pytest.approx([value.item() for value in values])
    assert_matches(answer, terms, list(plain["net"].parameters()))
    assert [row["module"] for row in answer["modules"]] == ["trunk", "trunk.0", "head"]
    for row in answer["modules"]:
        inside = list(plain["net"].get_submodule(row["module"]).parameters())
        assert row["shares"] == shares_of([flat_gradient(term, inside) for term in terms])
    typed_back = gradtrace("split", "train.py", "--json", *(f"--term={label}" for label in labels)).json
    assert column(typed_back, "share") == pytest.approx(column(answer, "share"))


@pytest.mark.parametrize("seed", range(16))
def test_random_programs(gradtrace, script, seed):
    program, chance = random_program(seed, hooks=LINEAR_HOOKS if seed % 2 else ()), random.Random(seed)
    used = [program.variables[-1], *chance.sample(program.variables, 2)]
    weights = [round(chance.uniform(-2, 2), 2) for _ in used]
    lines = [f"term{n} = ({variable} + {n}).sin().sum()" for n, variable in enumerate(used)]
    lines.append("loss = " + " + ".join(f"{weight} * term{n}" for n, weight in enumerate(weights)))
    plain = script("\n".join(lines), program.source.removesuffix("loss.backward()\n"))
    terms = [weight * plain[f"term{n}"] for n, weight in enumerate(weights)]
    answer = gradtrace("split train.py --json --of v0 --of net").json
    assert column(answer, "weight") == pytest.approx(weights)
    assert_matches(answer, terms, [plain["v0"], *plain["net"].parameters()])


def test_a_lone_term_keeps_its_name_when_it_is_divided_for_accumulation(gradtrace, script, write):
    plain = script(f"loss = {FIT}")
    write(f"{PRELUDE}loss = {FIT}\n(loss / 4).backward()\n")
    (part,) = gradtrace("split train.py --json").json["parts"]
    assert (part["label"], part["weight"], part["value"]) == ("loss", 0.25, pytest.approx(plain["loss"].item()))


def test_a_model_may_return_terms_with_one_value_for_each_sample(gradtrace, script):
    plain = script("""
        class Both(nn.Linear):
            def forward(self, h):
                scores = super().forward(h)
                return (scores - y).square().sum(1), scores.abs().sum(1)

        net["both"] = Both(3, 3).double()
        fit, size = net.both(out)
        loss = (fit - size).mean()
    """)
    answer = gradtrace("split train.py --json").json
    assert column(answer, "label") == ["fit", "size"]
    assert_matches(answer, [plain["fit"].mean(), -plain["size"].mean()], list(plain["net"].parameters()))


def test_named_terms_leave_a_rest_and_of_picks_parameters_or_a_tensor(gradtrace, script):
    plain = script(f"fit = {FIT}\nsize = {SIZE}\nloss = fit * size.detach().exp() + size.square()")
    terms = [plain["fit"] * plain["size"].detach().exp(), plain["size"].square()]
    net = plain["net"]
    for of, tensors in {"*.bias": [net.trunk[0].bias, net.head.bias], "hidden": [plain["hidden"]]}.items():
        answer = gradtrace("split", "train.py", "--term", "fit", "--of", of, "--json").json
        assert column(answer, "label") == ["fit", "(the rest)"]
        assert_matches(answer, terms, tensors)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--term fit --term fit", "name the same tensor"),
        ("--term fit --term loss", "fit is a part of loss"),
        ("--term y", "--term y gives no gradient"),
        ("--of '*.mlp'", "matches no name"),
        ("--of unused", "No gradient reaches unused"),
    ],
)
def test_bad_names_are_explained(gradtrace, script, flags, message):
    script(f"unused = out * 2\nfit = {FIT}\nloss = fit + {SIZE}")
    result = gradtrace(f"split train.py {flags}")
    assert (result.code, message in result.err) == (2, True), result.err


def test_a_hook_that_is_not_linear_fails_the_check_of_the_sum(gradtrace, script):
    script(f"hidden.register_hook(lambda g: g.clamp(-1e-3, 1e-3))\nloss = {FIT} + {SIZE}")
    assert "the terms differ from autograd's total" in gradtrace("split train.py").err


def test_an_edit_changes_the_terms_that_pass_it(gradtrace, script):
    plain = script(f"fit = {FIT}\nsize = hidden.abs().mean()\nloss = fit + size")
    answer = gradtrace("split train.py --of trunk --json --edit 'hidden via head: scale -3'").json
    assert_matches(answer, [-3 * plain["fit"], plain["size"]], list(plain["net"].trunk.parameters()))


def test_a_drowned_term_is_judged_where_both_act(gradtrace, script):
    plain = script(f"fit = {FIT}\nsmall = 1e-4 * hidden.square().mean()\nloss = fit + small")
    large, small = (flat_gradient(plain[name], list(plain["net"].trunk.parameters())) for name in ("fit", "small"))
    ratio = pytest.approx(float(large.norm() / small.norm()))
    expected = {"term": "small", "by": "fit", "ratio": ratio, "module": "trunk.0"}
    assert gradtrace("split train.py --json").json["drowned"] == [expected]
    assert "small is drowned out in trunk.0" in gradtrace("split train.py").out


def test_the_module_of_most_conflict(gradtrace, script):
    script(f"fit = {FIT}\nagainst = -F.mse_loss(hidden @ net.head.weight.detach().T, y)\nloss = fit + 0.5 * against")
    conflict = gradtrace("split train.py --json").json["conflict"]
    assert (conflict["terms"], conflict["module"], conflict["cosine"] < -0.5) == (["fit", "against"], "trunk.0", True)
    script(f"fit = {FIT}\nalike = F.l1_loss(out, y)\nloss = fit + alike")
    healthy = gradtrace("split train.py --json").json
    assert (healthy["conflict"], healthy["drowned"]) == (None, [])


def test_a_term_that_was_cut_and_one_that_is_not_finite_are_pointed_out(gradtrace, script):
    script(f"loss = {FIT} + {SIZE}.item()")
    assert "left the graph by .item()" in gradtrace("split train.py").out
    script(f"fit = {FIT}\nbad = (0 * out).sqrt().mean()\nloss = fit + bad")
    assert [grad["norm"] == "nan" for grad in column(gradtrace("split train.py --json").json, "grad")] == [False, True]
    assert "The gradient of bad is not finite" in gradtrace("split train.py").out


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_and_a_scaler_in_the_api(reentrant):
    torch.manual_seed(0)
    first, second = torch.nn.Linear(3, 3).double(), torch.nn.Linear(3, 3).double()
    x, parameters = torch.randn(5, 3).double(), [*first.parameters(), *second.parameters()]
    with gt.trace(first, second) as t:
        out = checkpoint(second, first(x).tanh(), use_reentrant=reentrant)
        fit, size = out.square().mean(), out.abs().mean()
        torch.amp.GradScaler("cpu").scale((fit + 3 * size) / 2).backward()
    answer = t.split("term", term=[fit, "size"]).to_dict()
    assert column(answer, "weight") == [0.5, 1.5]
    plain = second(first(x).tanh())
    assert_matches(answer, [plain.square().mean() / 2, 1.5 * plain.abs().mean()], parameters)


def test_shares_of_each_tensor_by_itself():
    w = torch.tensor([1.0, 2.0], requires_grad=True)
    with gt.trace() as t:
        h = w * 2
        one, three = h.sum(), (3 * h).sum()
        loss = one + three
        loss.backward()
    for name, shares in (("h", [0.25, 0.75]), ("three", [0, 1])):
        answer = t.split("term", of=name).to_dict()
        assert (column(answer, "label"), column(answer, "share")) == (["one", "three"], shares)


def test_csv_and_a_saved_trace(gradtrace, script):
    script(FORMS["variables"][0])
    rows = list(csv.DictReader(io.StringIO(gradtrace("split train.py --csv").out)))
    assert [row["row"] for row in rows] == ["term"] * 2 + ["module"] * 6 + ["pair"]
    assert sum(float(row["share"]) for row in rows[:2]) == pytest.approx(1)
    gradtrace("record train.py -o run.gtrace")
    result = gradtrace("split run.gtrace --by term")
    assert (result.code, "gradtrace split train.py --by term" in result.err) == (2, True)


def test_fanin_names_the_term_of_each_branch_and_sends_the_loss_to_split(gradtrace, script):
    script(f"fit = {FIT}\nsize = {SIZE}\nspread = hidden.std()\nloss = fit + size + spread")
    gradtrace("record train.py -o run.gtrace")
    for target in ("train.py", "run.gtrace"):
        branches = gradtrace(f"fanin {target} --at hidden --json").json["junctions"][0]["branches"]
        assert {branch["name"]: branch["terms"] for branch in branches} == {
            "out": ["fit", "size"],
            "spread": ["spread"],
        }
    assert "fit, size" in gradtrace("fanin train.py --at hidden").out
    assert "gradtrace split train.py --by term" in gradtrace("fanin train.py --at loss").out


def test_terms_inside_a_library_are_named_from_its_source_and_can_be_typed_back(write, gradtrace):
    write("""
        import torch
        from transformers import MixtralConfig, MixtralForCausalLM

        sizes = dict(vocab_size=20, hidden_size=8, intermediate_size=8, num_attention_heads=2, num_key_value_heads=2)
        model = MixtralForCausalLM(MixtralConfig(**sizes, num_hidden_layers=1, output_router_logits=True))
        ids = torch.randint(20, (2, 5))
        loss = model(ids, labels=ids).loss
        loss.backward()
    """)
    parts = gradtrace("split train.py --by term --json").json["parts"]
    assert [part["label"] for part in parts] == ["fixed_cross_entropy#1", "overall_loss#1"]
    named = gradtrace("split train.py --by term --json --term fixed_cross_entropy#1 --term overall_loss#1")
    assert [part["grad"] for part in named.json["parts"]] == [part["grad"] for part in parts]
