"""Whether any update can bring the outputs to the targets."""

import math

import pytest
from scenarios import script

UNREACHABLE = {
    "a sigmoid": "train(lambda: F.mse_loss(head(enc(x)).sigmoid(), y), enc, head)  # <- # fix: train(lambda: "
    "F.mse_loss(head(enc(x)), y), enc, head)",
    "a ReLU in a Sequential, with a loss by hand": """
net = nn.Sequential(enc, nn.Tanh(), nn.Linear(8, 4), nn.ReLU())  # <- # fix: net = nn.Sequential(enc, nn.Tanh(), nn.Linear(8, 4))
train(lambda: ((net(x) - x) ** 2).mean(), net)
""",
    "a scaled tanh": """
def step():
    action = head(enc(x)).tanh()  # <-
    return F.l1_loss(2 * action.squeeze(1), 5 * y[:, 0])  # fix: return F.l1_loss(20 * action.squeeze(1), 5 * y[:, 0])
train(step, enc, head, lr=0.001)
""",
    "a softmax": "train(lambda: F.mse_loss(enc(x).softmax(1)[:, :4], x), enc)  # <- # fix: train(lambda: "
    "F.mse_loss(enc(x)[:, "
    ":4], x), enc)",
    "a ReLU before a loss with logits": """
def step():
    logits = enc(x).relu()  # <- # fix: logits = enc(x)
    return F.binary_cross_entropy_with_logits(logits, (x.repeat(1, 2) > 0).float())
train(step, enc)
""",
    "labels of -1 and 1": "train(lambda: F.binary_cross_entropy_with_logits(head(enc(x)), y.sign()), enc, "
    "head)  # <- # fix: "
    "train(lambda: F.binary_cross_entropy_with_logits(head(enc(x)), (y > 0).float()), enc, head)",
    "bounded logits": "train(lambda: F.cross_entropy(enc(x).tanh(), labels), enc)  # <- # fix: train(lambda: "
    "F.cross_entropy(10 * enc(x).tanh(), labels), enc)",
    "a code that is repeated for a decoder without memory": """
series, where, decode = torch.randn(16, 5, 1), torch.randn(5, 8), nn.Sequential(nn.Linear(8, 8), nn.Dropout(), head)
def step():
    code = enc(x)[:, None].expand(16, 5, 8)  # <- # fix: code = enc(x)[:, None] + where
    return F.mse_loss(decode(code), series)
train(step, enc, decode)
""",
    "a decoder that is fed one token": """
words, embed, attend = torch.randint(8, (16, 5)), nn.Embedding(8, 8), nn.Linear(8, 8)
def step():
    so_far = torch.zeros_like(words)  # <- # fix: so_far = torch.arange(5).expand(16, 5)
    return F.cross_entropy(attend(embed(so_far) + enc(x)[:, None]).flatten(0, 1), words.flatten())
train(step, enc, embed, attend)
""",
}
REACHABLE = {
    "targets at the ends of the range": "train(lambda: F.mse_loss(head(enc(x)).sigmoid(), (y > 0).float()), enc, head)",
    "a scale that is learnt": """
scale = nn.Parameter(torch.ones(()))
train(lambda: F.mse_loss(head(enc(x)).tanh() * scale, 5 * y), enc, head, scale)
""",
    "a clipped value loss": """
def step():
    value = head(enc(x))
    clipped = value.clamp(-0.2, 0.2)
    return torch.max((value - y) ** 2, (clipped - y) ** 2).mean()
train(step, enc, head)
""",
    "the likelihood of sampled actions": """
advantage = torch.rand(16, 1)
train(lambda: -(torch.distributions.Normal(head(enc(x)).tanh(), 1).log_prob(3 * y) * advantage).mean(), enc, head)
""",
    "a positive output": "train(lambda: F.mse_loss(F.softplus(head(enc(x))), 1e5 * y.abs()), enc, head, lr=1e-9)",
    "a last layer that starts at zero": """
series, rnn = torch.randn(16, 5, 1), nn.GRU(8, 8, batch_first=True)
nn.init.zeros_(head.weight)
train(lambda: F.mse_loss(head(rnn(enc(x)[:, None].expand(16, 5, 8))[0]), series), enc, rnn, head)
""",
}
POLICY = """
liked, disliked = torch.randint(8, (16, 1)), torch.randint(8, (16, 1))
policy = nn.Sequential(enc, nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 8))
frozen = copy.deepcopy(policy).requires_grad_(False)
def score(model, choice):
    return model(x).log_softmax(1).gather(1, choice)
def margin(model):
    return score(model, liked) - score(model, disliked)
"""
NO_PROGRESS = {
    "under no_grad": """
def step():
    with torch.no_grad():
        usual = margin(policy)  # <- # fix: usual = margin(frozen)
    return -F.logsigmoid(0.1 * (margin(policy) - usual)).mean()
train(step, policy)
""",
    "detached, beside another term": """
def step():
    own = margin(policy)
    usual = margin(policy).detach()  # <- # fix: usual = margin(frozen)
    return -F.logsigmoid(own - usual).mean() - score(policy, liked).mean()
train(step, policy)
""",
}
PROGRESS = {
    "a reference that is computed before training": """
with torch.no_grad():
    usual = margin(policy)
train(lambda: -F.logsigmoid(margin(policy) - usual).mean(), policy)
""",
    "an importance ratio of one": """
def step():
    with torch.no_grad():
        old = score(policy, liked)
    return -((score(policy, liked) - old).exp() * (y - y.mean())).mean()
train(step, policy)
""",
    "a ratio that is spelt out": """
def step():
    own = score(policy, liked)
    return -(own - own.detach()).exp().mean()
train(step, policy)
""",
    "a target from the same network": """
def step():
    with torch.no_grad():
        target = 0.9 * policy(x.flip(0)).amax(1, True)
    return (policy(x).gather(1, liked) - target).square().mean()
train(step, policy)
""",
}


@pytest.mark.parametrize("name", UNREACHABLE)
def test_targets_out_of_reach_are_found(verdicts, name):
    verdicts.fault(UNREACHABLE[name], "unreachable_target")


@pytest.mark.parametrize("name", REACHABLE)
def test_targets_within_reach_are_checked_and_silent(verdicts, name):
    assert verdicts.healthy(REACHABLE[name], "unreachable_target") == []


def test_the_range_and_the_least_error_are_right(verdicts):
    body = (
        "train(lambda: F.mse_loss(3 * head(enc(x)).sigmoid() - 1, torch.tensor([[-3.0], [1.0]]).repeat(8, "
        "1)), enc, head)"
    )
    (found,) = verdicts.of(script(body))["findings"]
    assert "between -1 and 2, and 50% of the targets" in found["message"]
    assert "leaves 50% of" in found["evidence"][1]  # half the targets miss by 2, and their variance is 4


@pytest.mark.parametrize("name", NO_PROGRESS)
def test_a_reference_that_is_the_policy_is_found(verdicts, name):
    verdicts.fault(POLICY + NO_PROGRESS[name], "no_progress", f"stays at {math.log(2):.4f}")


@pytest.mark.parametrize("name", PROGRESS)
def test_a_loss_that_teaches_something_is_checked_and_silent(verdicts, name):
    assert verdicts.healthy(POLICY + PROGRESS[name], "no_progress") == []
