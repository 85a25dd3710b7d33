"""The four naming rules, and that whatever is printed can be typed back in."""

import pytest

SCRIPT = """
    import torch
    from torch import nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc1 = nn.Linear(2, 2)
            self.net = nn.Sequential(nn.Linear(2, 2), nn.Tanh())

        def forward(self, x):
            h = self.fc1(x)
            for _ in range(2):
                h = h + self.net(h)
            return h

    def penalty(t):
        h = t * 3
        return h.square().sum()

    torch.manual_seed(0)
    model = Net()
    batch = {"x": torch.randn(2), "it's": [torch.randn(2, requires_grad=True)]}
    out = model(batch["x"] + batch["it's"][0])
    loss = out.sum() + penalty(out)
    loss.backward()
"""


@pytest.fixture
def find(write, gradtrace):
    write(SCRIPT)
    return lambda name: gradtrace("grads", "train.py", "--json", "--of", name)


@pytest.mark.parametrize(
    ("names", "op", "line"),
    [
        (["model.fc1.weight", "fc1.weight"], "leaf", None),
        (["model.net[0].bias", "net[0].bias", "net.0.bias", "model.net[-2].bias"], "leaf", None),
        (['batch["x"]', "batch['x']"], "leaf", None),
        (['batch["it\'s"][-1]'], "leaf", None),
        (["fc1", "model.fc1", "forward:h#1", "Net.forward:h#1", "train.py:11"], "view", 11),
        (["net#2", "net.1#-1", "model.net[1]#2"], "tanh", 13),
        (["out", "model", "forward:h#-1", "forward:h#3", "train.py:13#2"], "add", 13),
        (["penalty:h", "train.py:17", "t * 3"], "mul", 17),
    ],
)
def test_every_spelling_means_the_same_tensor(names, op, line, find):
    found = [find(name).json["tensors"][0] for name in names]
    assert len({(row["grad"]["norm"], row["op"], row["line"]) for row in found}) == 1
    assert found[0]["op"] == op and (op == "leaf" or found[0]["line"] == line)


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("h", "penalty:h"),
        ("forward:h", "forward:h#3"),
        ("net", "net#2"),
        ("fc1.wieght", "Did you mean fc1.weight"),
        ("forward:h#4", "the last value is forward:h#3"),
        ("forward:h#0", "count from 1"),
        ("train.py:3", "No tensor in the graph was made at"),
        ("n9999", "Nothing is called"),
        ("model.zero_grad()", "Nothing is called"),
        ("", "empty"),
    ],
)
def test_a_name_that_is_ambiguous_or_unknown_gets_help(name, said, find):
    result = find(name)
    assert result.code == 2 and said in result.err


def test_the_first_rule_wins(write, gradtrace):
    write("""
        import torch
        model = torch.nn.ModuleDict({"fc": torch.nn.Linear(1, 1)})
        def step():
            n1 = torch.ones(1, requires_grad=True)
            fc = model.fc(n1) * 2
            return fc * 3
        fc = step()
        loss = fc * 5
        loss.backward()
    """)
    flags = "--of fc --of step:fc --of model.fc --of n1"
    found = gradtrace(f"grads train.py {flags} --json").json["tensors"]
    assert [row["grad"]["values"] for row in found[:3]] == [[5], [15], [30]]
    assert found[3]["line"] == 4


def test_with_several_models_a_path_starts_with_its_models_name(write, gradtrace):
    write("""
        import torch
        teacher, student = (torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False)) for _ in range(2))
        loss = teacher(student(torch.ones(1)))
        loss.backward()
    """)
    assert {leaf["name"] for leaf in gradtrace("leaves train.py --json").json["leaves"]} == {
        "teacher.0.weight",
        "student.0.weight",
    }


def steps_in(value):
    if isinstance(value, dict):
        if "id" in value and "label" in value:
            yield value
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from steps_in(item)


@pytest.mark.parametrize(
    ("script", "source"),
    [("train.py", "fc1.bias"), ("transformer.py", "position"), ("rnn.py", "read.bias"), ("branches.py", "x")],
)
def test_every_printed_name_can_be_typed_back_in(script, source, write, sample, gradtrace):
    write(SCRIPT) if script == "train.py" else sample(script)
    listed = gradtrace("grads", script, "--json").json["tensors"]
    steps = list(steps_in(gradtrace("paths", script, "--json", "--from", source).json["rows"]))
    meant = {step["label"]: step["id"] for step in (*listed, *steps)}
    assert len(meant) > 4
    meant.update({alias: row["id"] for row in listed for alias in row["aliases"]})
    found = gradtrace("grads", script, "--json", *(f"--of={name}" for name in meant if meant[name]))
    assert found.code == 0, found.err
    typed = {row["name"]: row["id"] for row in found.json["tensors"] if row["name"] in meant}
    assert typed == {name: node for name, node in meant.items() if node}
