"""Pictures of real architectures can be read, and their names and shares are right."""

import re

import pytest
import torch
from picture_reader import norm_in, run_plainly

GPT2 = """
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=16, n_layer=3, n_head=2)).eval()
    ids = torch.randint(50, (1, 6))
    loss = model(ids, labels=ids).loss
    loss.backward()
"""

MIXTRAL = """
    import torch
    from transformers import MixtralConfig, MixtralForCausalLM
    model = MixtralForCausalLM(MixtralConfig(
        vocab_size=50, hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2,
        num_key_value_heads=2, num_local_experts=4, output_router_logits=True,
    ))
    ids = torch.randint(50, (2, 6))
    loss = model(ids, labels=ids).loss
    loss.backward()
"""

SPIKING = """
    import torch
    from torch import nn

    class Leaky(nn.Module):
        def forward(self, current, potential):
            potential = 0.9 * potential + current - (potential > 1).float()
            soft = torch.sigmoid(potential - 1)
            return soft + ((potential > 1).float() - soft).detach(), potential

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc1, self.lif1, self.fc2, self.lif2 = nn.Linear(6, 8), Leaky(), nn.Linear(8, 3), Leaky()

        def forward(self, x):
            hidden, last, spikes = torch.zeros(8), torch.zeros(3), []
            for _ in range(25):
                fired, hidden = self.lif1(self.fc1(x), hidden)
                spike, last = self.lif2(self.fc2(fired), last)
                spikes.append(spike)
            return torch.stack(spikes).sum(0)

    net = Net()
    loss = nn.functional.cross_entropy(net(torch.randn(4, 6)), torch.tensor([0, 1, 2, 0]))
    loss.backward()
"""

VARIATIONAL = """
    import torch
    from torch.distributions import Bernoulli, Normal, kl_divergence
    mean, spread = torch.ones(4, requires_grad=True), torch.ones(4, requires_grad=True)
    q = Normal(mean, spread)
    z = q.rsample()
    fit = Bernoulli(logits=z).log_prob(torch.ones(4))
    kl = kl_divergence(q, Normal(0.0, 1.0))
    loss = torch.sum(kl - fit)
    loss.backward()
"""


@pytest.mark.slow
def test_q_k_and_v_have_the_librarys_names_which_can_be_typed_back(write, render, gradtrace):
    plain = run_plainly(write(GPT2))
    seen = render("train.py --focus h.0.attn")
    split = "query_states#1, key_states#1, value_states#1"
    labels = {label.split()[0]: norm_in(label) for earlier, _, label, _ in seen.lines if earlier == split}
    made = []
    plain["model"].transformer.h[0].attn.c_attn.register_forward_hook(lambda *call: made.append(call[-1]))
    (grad,) = torch.autograd.grad(plain["model"](plain["ids"], labels=plain["ids"]).loss, made)
    expected = dict(zip(split.split(", "), (part.norm().item() for part in grad.chunk(3, -1)), strict=True))
    assert labels == pytest.approx(expected, rel=1e-3)
    (typed,) = gradtrace("grads train.py --of key_states#1 --json").json["tensors"]
    assert typed["grad"]["norm"] == pytest.approx(expected["key_states#1"], rel=1e-4)
    assert "turn" not in seen.text  # three lines that look alike are no loop


@pytest.mark.slow
def test_boxes_give_their_share_of_all_parameters_gradient(write, render):
    model = run_plainly(write(GPT2))["model"]
    seen = render("train.py")

    def share(parameters):
        squares = [sum(each.grad.square().sum().item() for each in some) for some in (parameters, model.parameters())]
        return pytest.approx(100 * squares[0] / squares[1], abs=0.051)

    def shown(title):
        return float(re.search(r"([\d.]+)% of all", seen.box(title))[1])

    assert shown("transformer.wte.weight") == share([model.transformer.wte.weight])
    assert shown("h.0.attn") == share(model.transformer.h[0].attn.parameters())
    assert shown("h.1 … h.2") == share(model.transformer.h[1:].parameters())
    assert [
        line for line in seen.text.splitlines() if re.search(r"\d%(?! of (all|Σ))", line) and "cancel" not in line
    ] == []


def test_with_a_source_a_box_gives_the_share_that_flow_does(write, render, gradtrace):
    write(GPT2)
    seen = render("train.py --from ids --depth 4")
    shares = {row["module"]: row["share"] for row in gradtrace("flow train.py --from ids --json").json["modules"]}
    for module in ("h.0.attn", "h.0.mlp"):
        shown = float(re.search(r"share of ids: (.*?)%", seen.box(module))[1])
        assert shown == pytest.approx(100 * shares[f"transformer.{module}"], abs=0.051)
    assert "% of all" not in seen.text


def test_a_mixture_of_experts_shows_its_router_and_experts(write, render):
    write(MIXTRAL)
    seen = render("train.py")
    # Older torch has nodes for slices that take everything, and their box uses up the room.
    first_column = torch.ones(2, 2, requires_grad=True)[:, 0]
    has_idle_slices = first_column.grad_fn.next_functions[0][0].name() == "SliceBackward0"
    assert ("slice, slice, slice" in seen.titles) == has_idle_slices
    mlp = ["layers.0.mlp"] if has_idle_slices else ["layers.0.mlp.gate", "layers.0.mlp.experts"]
    assert {"layers.0.self_attn", *mlp, "layers.1"} <= set(seen.titles)
    assert len(seen.boxes) <= 25
    assert seen.struck_words() == []


def test_a_spiking_net_shows_one_step_and_rolls_up_the_rest(write, render):
    write(SPIKING)
    seen = render("train.py")
    assert {"fc1#1", "fc2#1"} <= set(seen.titles)
    assert "24 × (Linear, Leaky, Linear, Leaky)" in seen.text
    assert len(seen.boxes) <= 20
    assert seen.struck_words() == []


def test_a_call_of_a_distribution_is_one_box(write, render):
    write(VARIATIONAL)
    seen = render("train.py")
    assert sorted(seen.titles) == ["fit", "kl", "kl - fit", "loss", "mean", "spread", "z"]
    assert "kl_divergence(…)" in seen.box("kl")


@pytest.mark.parametrize("arguments", ["", "--from ids --depth 4", "--focus h.0.attn"])
def test_no_line_strikes_through_a_title_or_a_label(write, render, arguments):
    write(GPT2)
    seen = render(f"train.py {arguments}")
    assert len(seen.frame_titles) >= 2
    assert seen.struck_words() == []


def test_a_member_of_a_sequential_model_is_named_so_that_focus_takes_it(write, render):
    write("""
        import torch
        from torch import nn
        model = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2), nn.Tanh()))
        model(torch.ones(2)).sum().backward()
    """)
    assert {"model[0]", "model[1][0]", "model[1][1]"} <= set(render("train.py").titles)
    assert "model[1][1]" not in render("train.py --hide model[1][1]").titles
    assert "model[1][0]" in render("train.py --focus model[1]").titles
