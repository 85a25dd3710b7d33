"""Bare models: classes, instances and factories, with their inputs, weights and reductions."""

import numpy as np
import pytest
import torch
from plain_run import assert_same_bits, plain_run, saved_gradients
from safetensors.torch import save_file

NET = """
import torch
from torch import nn

class Block(nn.Linear):
    pass

class Net(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.first, self.drop, self.last = Block(3, width), nn.Dropout(0.5), nn.Linear(width, 2)

    def forward(self, x, gain=None):
        h = self.drop(self.first(x).tanh())
        return self.last(h if gain is None else h * gain)
"""
X = torch.linspace(-1, 2, 6).view(2, 3)


@pytest.fixture
def net(write):
    """The model as gradtrace builds it from seed 0."""
    torch.save(X, "x.pt")
    return plain_run(write(NET, "model.py"))["Net"]().eval()


def shapes(result, *names):
    assert result.code == 0, result.err
    return [tensor["grad"]["shape"] for tensor in result.json["tensors"]]


@pytest.mark.parametrize(
    ("extra", "target"),
    [
        ("", "model.py"),
        ("", "model.py:Net"),
        ("", "model:Net(width=4)"),
        ("net = Net()", "model.py"),
        ("net = Net()", "model.py:net"),
        ("torch.set_grad_enabled(False)\nimport os\nos.chdir('..')", "model.py:Net"),
        ("def build(): return Net()", "model.py:build"),
        ("if __name__ == '__main__': raise SystemExit(9)", "model.py:Net"),
        ("net = Net()\nnet(torch.ones(1, 3)).sum().backward()", "model.py:net"),
    ],
)
def test_ways_to_name_a_model(extra, target, net, write, gradtrace):
    write(NET + extra, "model.py")
    net(X).sum().backward()
    assert_same_bits(saved_gradients(gradtrace, f"leaves '{target}' --input x.pt --reduce sum --eval")[0], net)


def test_a_model_in_a_package_with_relative_imports(net, write, gradtrace):
    write("", "pkg/__init__.py")
    write(NET, "pkg/layers.py")
    write("from .layers import Net", "pkg/wide.py")
    assert shapes(gradtrace("grads 'pkg/wide.py:Net(7)' --of first --json")) == [[2, 7]]


def test_several_models_are_listed(write, gradtrace):
    write(NET + "a, b = Net(), Net()", "model.py")
    result = gradtrace("leaves model.py")
    assert result.code == 2
    assert "model.py:a\n" in result.err
    assert "model.py:b\n" in result.err


@pytest.mark.parametrize("spec", ["5x3", "x=5x3", "5,3", "(5, 3)", "[5,3]", "x=5x3:float32", "5×3:float:2.5"])
def test_spellings_of_a_shape(spec, net, gradtrace):
    assert shapes(gradtrace("grads", "model.py", "--input", spec, "--of", "x", "--json")) == [[5, 3]]


@pytest.mark.parametrize(
    "given",
    [
        "--input x.npy --input gain=gain.pt",
        "--input gain=gain.pt --input x=x.pt",
        "--input both.npz",
        "--input both.safetensors",
        "--input x=both.npz --input gain=both.safetensors",
        "--input tuple.pt",
    ],
)
def test_inputs_from_files(given, net, gradtrace):
    gain = torch.tensor([1.0, 2.0, 3.0, 4.0])
    np.save("x.npy", X.double().numpy())
    np.savez("both.npz", x=X.numpy(), gain=gain.numpy())
    save_file({"x": X, "gain": gain}, "both.safetensors")
    torch.save(gain, "gain.pt")
    torch.save((X, gain), "tuple.pt")
    net(X, gain).sum().backward()
    assert_same_bits(saved_gradients(gradtrace, f"leaves model.py {given} --reduce sum --eval")[0], net)


@pytest.mark.parametrize(
    ("how", "reduce"), [("sum", torch.sum), ("mean", torch.mean), ("square", lambda t: t.square().sum())]
)
def test_reductions(how, reduce, net, gradtrace):
    reduce(net(X)).backward()
    found, result = saved_gradients(gradtrace, f"leaves model.py --input x.pt --reduce {how} --eval")
    assert_same_bits(found, net)
    assert f"--reduce {how}" in result.err


def test_the_default_reduction_gets_through_a_softmax(write, gradtrace):
    write("from torch import nn\nnet = nn.Sequential(nn.Linear(3, 4), nn.Softmax(-1))", "model.py")
    net = plain_run("model.py")["net"]
    torch.save(X, "x.pt")
    projection = saved_gradients(gradtrace, "grads model.py --input x.pt --of output")[0]["output"]
    net(X).backward(projection)
    assert net[0].weight.grad.norm() > 0.01
    assert_same_bits(saved_gradients(gradtrace, "leaves model.py --input x.pt")[0], net)


def test_train_mode_has_seeded_dropout(net, gradtrace):
    torch.manual_seed(0)
    net.train()(X).sum().backward()
    assert_same_bits(saved_gradients(gradtrace, "leaves model.py --input x.pt --reduce sum --train")[0], net)


@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        save_file,
        lambda state, path: torch.save({"epoch": 3, "state_dict": state}, path),
        lambda state, path: torch.save({f"module.{key}": value for key, value in state.items()}, path),
    ],
)
def test_weights(save, net, gradtrace):
    trained = type(net)().eval()
    save(trained.state_dict(), "weights")
    trained(X).sum().backward()
    command = "leaves model.py:Net --weights weights --input x.pt --reduce sum --eval"
    assert_same_bits(saved_gradients(gradtrace, command)[0], trained)


@pytest.mark.parametrize(
    ("returned", "expected"),
    [
        ("(2 * self.w, 3 * self.w)", [5, 5]),
        ("{'a': 2 * self.w, 'b': [self.w, self.w.argmax()]}", [3, 3]),
        ("{'loss': 7 * self.w.sum(), 'logits': self.w}", [7, 7]),
        ("(7 * self.w.sum(), self.w)", [7, 7]),
    ],
)
def test_structured_outputs(returned, expected, write, gradtrace):
    write(f"""
        import torch

        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.w = torch.nn.Parameter(torch.ones(2))

            def forward(self):
                return {returned}
    """)
    assert saved_gradients(gradtrace, "leaves train.py --reduce sum")[0]["w"].tolist() == expected


def test_a_transformers_model_with_integer_keyword_inputs(write, gradtrace):
    write("""
        from transformers import GPT2Config, GPT2LMHeadModel

        model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=20)).eval()
    """)
    model, ids = plain_run("train.py")["model"], torch.tensor([[3, 1, 4, 1, 5]])
    torch.save(ids, "ids.pt")
    model(input_ids=ids, labels=ids).loss.backward()
    found, result = saved_gradients(gradtrace, "leaves train.py --input input_ids=ids.pt --input labels=ids.pt")
    assert_same_bits(found, model)
    assert "loss is the model's own" in result.err
    assert shapes(gradtrace("grads train.py --input ids=1x6:int64:20 --of ids --json")) == [[1, 6, 8]]
    assert shapes(gradtrace("grads train.py --of output.logits --json")) == [[2, 8, 20]]


@pytest.mark.parametrize(
    ("layers", "spelled"),
    [
        ("nn.Conv2d(3, 2, 3), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(2 * 26 * 26, 1)", "2x3x28x28:float32"),
        ("nn.Embedding(9, 4), nn.Linear(4, 1)", "2x8:int64"),
        ("nn.LSTM(5, 4).double()", "2x8x5:float64"),
        ("nn.Flatten(), nn.Linear(784, 2)", "2x784:float32"),
    ],
)
def test_inputs_are_inferred_from_the_first_layer(layers, spelled, write, gradtrace):
    write(f"from torch import nn\nnet = nn.Sequential({layers})", "model.py")
    result = gradtrace("leaves model.py")
    assert result.code == 0
    assert spelled in result.err


def test_a_pickled_module_with_the_flag(net, gradtrace):
    model = torch.nn.Sequential(torch.nn.Linear(3, 2))
    torch.save(model, "whole.pt")
    model(X).sum().backward()
    assert_same_bits(saved_gradients(gradtrace, "leaves whole.pt --unpickle --input x.pt --reduce sum")[0], model)


@pytest.mark.parametrize("target", ["model.py", "model.py:Net"])
@pytest.mark.parametrize(
    "command",
    [
        "ancestry --from x --to first",
        "fanin",
        "flow",
        "paths --from h --to output",
        "check",
        "why --of first.weight",
        "render -o graph.svg",
        "record -o run.gtrace",
    ],
)
def test_every_command(target, command, net, gradtrace):
    result = gradtrace(f"{command} {target}")
    assert result.code == 0, result.err + result.out
