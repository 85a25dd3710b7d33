"""`--from x` on a tensor that does not require grad. Expected values are worked out by hand or by plain autograd."""

import textwrap

import pytest
import torch
from plain_run import assert_same_bits, line_of, plain_run, saved_gradients

START = """
import copy
import numpy as np
import torch
from torch import nn

w = torch.tensor([2.0, 3.0], requires_grad=True)
x = torch.tensor([5.0, 7.0])
"""


@pytest.fixture
def script(write):
    return lambda body: write(START + textwrap.dedent(body))


def gradients(result):
    assert result.code == 0, result.err
    return [tensor["grad"] and tensor["grad"]["values"] for tensor in result.json["tensors"]]


@pytest.mark.parametrize(
    "use",
    [
        "pass",
        "x.numpy(), np.asarray(x * 2), x.tolist()",
        "x += 1",
        "x -= x.mean(); x /= x.std()",
        "x[0] = 1; x[1:] *= 2",
        "nn.functional.relu(x, inplace=True)",
        "torch.add(x, 1, out=torch.empty(2))",
        "copy.deepcopy(x * 2)",
        "x = x * 2; x.requires_grad = False",
        "x = torch.from_numpy(x.numpy())",
        "x = torch.stack([x, x])[1]",
    ],
)
@pytest.mark.parametrize("step", [1, 2])
def test_the_script_goes_on_working(use, step, script, gradtrace):
    path = script(f"{use}\nfor _ in range(2):\n    w.grad = None\n    (w * x).sum().backward()")
    result = gradtrace(f"grads train.py --of x --of w --step {step} --json")
    assert gradients(result) == [[2, 3], plain_run(path, step)["w"].grad.tolist()]
    assert "did not require grad, so gradtrace turned that on" in result.err
    assert "changed in place" not in result.err


@pytest.mark.parametrize("write_in", ["x += w", "x[:] += w", "view = x[:]; view.add_(w)"])
def test_a_write_of_something_learned_keeps_its_gradient(write_in, script, gradtrace):
    script(f"{write_in}\nx.square().sum().backward()")
    assert gradients(gradtrace("grads train.py --of x --of w --json")) == [[14, 20], [14, 20]]


def test_a_write_between_two_uses_is_said(script, gradtrace):
    script("early = x + w\nx += 1\n(early + w * x).sum().backward()")
    result = gradtrace("grads train.py --of x --json")
    assert gradients(result) == [[3, 4]]
    assert "changed in place between its uses" in result.err


@pytest.mark.parametrize(("name", "leaf"), [("h#1", [40, 84]), ("h#2", [10, 21]), ("h#3", [2, 3])])
def test_only_the_numbered_value_is_promoted(name, leaf, script, gradtrace):
    script("h = x + 1\nh = h * 4\nh = h * x\n(w * h).sum().backward()")
    assert gradtrace(f"record train.py --from {name} -o run.gtrace").code == 0
    leaves = {found["name"]: found["grad"]["values"] for found in gradtrace("leaves run.gtrace --json").json["leaves"]}
    del leaves["w"]
    assert list(leaves.values()) == [leaf]


def test_only_the_numbered_call_of_a_module_is_promoted(script, gradtrace):
    script("rectify = nn.ReLU()\n(w * rectify(3 * rectify(x))).sum().backward()")
    result = gradtrace("ancestry train.py --from rectify#2 --json")
    assert result.json["grad"]["values"] == [2, 3]
    assert result.json["witness"][0]["op"] == "leaf"


@pytest.mark.parametrize("made", ["torch.ones(2)", "x * 2 + 1"])
def test_the_result_of_a_line(made, script, gradtrace):
    path = script(f"h = {made}\n(w * h).sum().backward()")
    assert gradients(gradtrace(f"grads train.py --of train.py:{line_of(path, 'h = ')} --json")) == [[2, 3]]


@pytest.mark.parametrize("step", [1, 2])
def test_a_failure_that_promotion_may_have_caused_says_so(step, script, gradtrace):
    script("h = x.exp()\nh += 1\nfor _ in range(2):\n    (w * h).sum().backward()")
    result = gradtrace(f"grads train.py --of x --step {step}")
    assert result.code == 3
    assert "gradtrace had made x require grad" in result.err


def test_a_frozen_parameter_is_not_trained_by_being_asked_about(script, gradtrace):
    path = script("""
        model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            model(x).square().sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    """)
    found, _ = saved_gradients(gradtrace, "grads train.py --step 3 --of 0.weight --of 1.weight --of 1.bias")
    assert found["0.weight"].norm() > 0
    assert_same_bits(found, plain_run(path, step=3)["model"])


@pytest.mark.parametrize("prepare", ["pass", "x = x * 2"])
def test_a_script_that_wants_the_gradient_itself(prepare, script, gradtrace):
    path = script(f"""
        {prepare}
        x.requires_grad_()
        (w * x).sum().backward()
        ((x + x.grad) ** 2).sum().backward()
    """)
    value = plain_run(path)["x"].detach()
    result = gradtrace("grads train.py --of x --step 2 --json")
    assert gradients(result) == [(2 * (value + torch.tensor([2, 3]))).tolist()]
    assert prepare != "pass" or "turned that on" not in result.err


@pytest.mark.parametrize(("data", "method"), [("x[None]", "fork"), ("x[None] * 1", "fork"), ("x[None] * 1", "spawn")])
@pytest.mark.slow
def test_dataloader_workers(data, method, script, gradtrace):
    script(f"""
        dataset = torch.utils.data.TensorDataset({data})
        for _ in range(2 if __name__ == "__main__" else 0):
            for (x,) in torch.utils.data.DataLoader(dataset, num_workers=1, multiprocessing_context="{method}"):
                (w * x).sum().backward()
    """)
    assert gradients(gradtrace("grads train.py --of x --of w --step 2 --json")) == [[2, 3], [5, 7]]


@pytest.mark.parametrize("frozen", [True, False])
def test_integers_stand_for_their_embedding(frozen, script, gradtrace):
    script(f"""
        table = nn.Embedding(5, 2).requires_grad_({not frozen})
        ids = torch.tensor([[1, 4]])
        (w * table(ids.flatten())).sum().backward()
    """)
    result = gradtrace("paths train.py --from ids --json")
    assert result.json["total"]["values"] == [2, 3, 2, 3]
    assert "holds integers" in result.err


def test_a_frozen_transformer_says_that_it_left_its_fast_path(script, gradtrace):
    path = script("""
        layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval().requires_grad_(False)
        tokens = torch.randn(1, 3, 4)
        (layer(tokens)[..., :2] * w).sum().backward()
    """)
    plain = plain_run(path)
    tokens = plain["tokens"].requires_grad_()
    (plain["layer"](tokens)[..., :2] * plain["w"]).sum().backward()
    found, result = saved_gradients(gradtrace, "grads train.py --of tokens --of linear1")
    assert torch.equal(found["tokens"], tokens.grad)
    assert "without its inference kernels" in result.err
    assert "inference kernels" not in gradtrace("leaves train.py").err


def test_what_was_turned_on_is_not_taken_for_an_untrained_parameter(write, gradtrace):
    write("""
        import torch
        model = torch.nn.Sequential(torch.nn.Embedding(9, 4).requires_grad_(False), torch.nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model[1].parameters(), lr=0.1)
        ids = torch.arange(3)
        model(ids).sum().backward()
        optimizer.step()
    """)
    for name in ("ids", "0.weight"):
        gradtrace(f"record train.py --from {name} -o run.gtrace")
        verdict = gradtrace("check run.gtrace --json").json
        assert "not_optimized" not in [found["kind"] for found in verdict["findings"] + verdict["notes"]]
