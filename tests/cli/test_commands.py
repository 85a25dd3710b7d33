"""What each command answers, and the keys that programs rely on."""

import math

import pytest
from safetensors.torch import load_file

STEP = {"op", "name", "module", "file", "line"}
PART = {"path_count", "grad", "share"}
FIGHT = """
    import torch
    x = torch.ones(2, requires_grad=True)
    spare = torch.ones(2, requires_grad=True)
    h = x * 2
    a = (h * torch.tensor([3.0, 4.0])).sum()
    b = (h * torch.tensor([-3.0, 0.0])).sum()
    loss = a + b
    loss.backward()
"""


def test_json_has_the_promised_keys(write, sample, gradtrace):
    write(FIGHT)

    def ask(command, *keys):
        answer = gradtrace(f"{command} --json").json
        assert answer["schema"] == 1
        return [answer[key] for key in keys]

    (leaf,), (missed,) = ask("leaves train.py", "leaves", "unreached")
    assert {key: leaf[key] for key in ("name", "shape", "dtype", "device", "grad")} == {
        "name": "x", "shape": [2], "dtype": "float32", "device": "cpu",
        "grad": {"norm": 8, "shape": [2], "values": [0, 8]},
    }  # fmt: skip
    assert missed["name"] == "spare" and missed["reason"]

    yes, count, witness, grad = ask("ancestry train.py --from x", "is_ancestor", "path_count", "witness", "grad")
    assert (yes, count, grad, witness[0]["name"], witness[-1]["name"]) == (True, "2", leaf["grad"], "x", "loss")
    assert all(set(step) >= STEP for step in witness)

    ((junction,),) = ask("fanin train.py", "junctions")
    assert set(junction) >= {"name", "total", "cancellation", "branches"}
    assert set(junction["branches"][0]) >= STEP | {"grad", "share", "cosine"}
    assert set(ask("grads train.py", "tensors")[0][0]) >= STEP | {"grad"}

    keys = ("path_count", "total", "selected", "rows", "remainder", "adjustment", "exhaustive")
    count, total, selected, (row,), remainder, adjustment, _ = ask("paths train.py --from x --top 1", *keys)
    assert (count, total, adjustment) == ("2", leaf["grad"], None)
    assert set(selected) == set(remainder) == PART and set(row) == PART | {"label", "steps", "length"}
    assert [step["line"] for step in row["steps"]] == [2, 4, 5, 5, 7]

    sample("residual_mlp.py")
    modules, edges = ask("flow residual_mlp.py", "modules", "edges")
    assert set(modules[0]) >= {"module", "share"} and set(edges[0]) == {"source", "consumer", "share"}


def test_values_are_listed_up_to_64_real_elements(write, gradtrace):
    write("""
        import torch
        a, b = torch.ones(64, requires_grad=True), torch.ones(65, requires_grad=True)
        c = torch.ones(2, dtype=torch.complex64, requires_grad=True)
        (a.sum() + b.sum() + c.abs().sum()).backward()
    """)
    leaves = gradtrace("leaves train.py --json").json["leaves"]
    assert {leaf["name"]: "values" in leaf["grad"] for leaf in leaves} == {"a": True, "b": False, "c": False}


def test_fanin_gives_each_branch_its_share_and_cosine(write, gradtrace):
    write(FIGHT)
    (junction,) = gradtrace("fanin train.py --json").json["junctions"]
    assert (junction["name"], junction["total"]["values"], junction["cancellation"]) == ("h", [0, 4], 0.5)
    found = [(b["name"], b["line"], b["share"], b["cosine"]) for b in junction["branches"]]
    assert found == [("a", 5, pytest.approx(1), pytest.approx(0.8)), ("b", 6, 0, 0)]
    assert "the cosine between them is -0.60" in gradtrace("fanin train.py").out


@pytest.mark.parametrize(("script", "first"), [("multi_task.py", "features"), ("transformer.py", "embed.weight")])
def test_fanin_puts_the_most_interesting_junction_first(script, first, sample, gradtrace):
    sample(script)
    assert [j["name"] for j in gradtrace(f"fanin {script} --top 1 --json").json["junctions"]] == [first]


def test_fanin_saves_each_branch(write, gradtrace):
    write(FIGHT)
    gradtrace("fanin train.py --save g.safetensors")
    saved = {name: tensor.tolist() for name, tensor in load_file("g.safetensors").items()}
    assert saved == {"h": [0, 4], "h via a": [3, 4], "h via b": [-3, 0]}


def test_ancestry_warns_of_double_counting(write, gradtrace):
    write(FIGHT)
    result = gradtrace("ancestry train.py --from h --from x --from a --json")
    pairs = {(overlap["earlier"], overlap["later"]) for overlap in result.json["overlaps"]}
    assert pairs == {("x", "h"), ("x", "a"), ("h", "a")}
    assert "paths train.py --from h --avoid a" in gradtrace("ancestry train.py --from a --from h").out
    assert "nothing is counted twice" in gradtrace("ancestry train.py --from a --from b").out


def test_ancestry_follows_to(write, gradtrace):
    write(FIGHT)
    assert gradtrace("ancestry train.py --from h --to b --json").json["grad"]["values"] == [-3, 0]
    no = gradtrace("ancestry train.py --from a --to b --json")
    assert (no.code, no.json["is_ancestor"], no.json["path_count"], no.json["witness"]) == (1, False, "0", [])


def test_an_ancestor_whose_gradient_is_zero(write, gradtrace):
    write("import torch\nx = torch.ones(2, requires_grad=True)\nloss = x.round().sum()\nloss.backward()")
    result = gradtrace("ancestry train.py --from x")
    assert result.code == 0 and "the gradient that arrives is zero" in result.out


def test_the_witness_is_a_route_that_carries_gradient(write, gradtrace):
    write(
        "import torch\nx = torch.ones((), requires_grad=True)\nh = x.sin().sin()\nloss = x.round() + h\nloss.backward()"
    )
    assert "h" in [step["name"] for step in gradtrace("ancestry train.py --from x --json").json["witness"]]


def test_grads_gives_every_value_of_a_variable(write, gradtrace):
    write("""
        import torch
        h = torch.ones((), requires_grad=True)
        for _ in range(3):
            h = h * 0.5
        h.backward()
    """)
    found = gradtrace("grads train.py --of 'h#*' --json").json["tensors"]
    assert [(row["name"], row["grad"]["norm"]) for row in found] == [
        (f"h#{n}", math.pow(2, n - 4)) for n in range(1, 5)
    ]


def test_a_later_step_sees_the_trained_weights_and_not_the_old_grad(write, gradtrace):
    write("""
        import torch
        w = torch.tensor(1.0, requires_grad=True)
        for _ in range(3):
            loss = w * w
            loss.backward()
            w.data += 1
    """)
    assert gradtrace("paths train.py --from w --step 3 --json").json["total"]["values"] == [6]
    assert gradtrace("leaves train.py --step 3 --json").json["leaves"][0]["grad"]["values"] == [6]
