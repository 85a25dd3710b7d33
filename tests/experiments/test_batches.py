"""How the steps see the data: what is in each batch, and how much each sample weighs."""

import json
import subprocess
import sys

import pytest
from scenarios import script

LOOP = """
net = nn.Sequential(enc, nn.Tanh(), nn.Linear(8, 3))
optimizer = torch.optim.SGD(net.parameters(), 0.01)
def learn(loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
DATA = (
    LOOP
    + """
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset
kinds = torch.arange(3).repeat_interleave(96)
rows, mixed = torch.randn(288, 4), torch.randperm(288)
def epoch(loader):
    for a, b in loader:
        learn(F.cross_entropy(net(a), b))
"""
)
UNEVEN = {
    "a mean of means": (
        """
for _ in range(3):
    optimizer.zero_grad()
    for a, b in zip(x.split(7), labels.split(7)):
        (F.cross_entropy(net(a), b) / 3).backward()  # <- # fix: (F.cross_entropy(net(a), b) * len(a) / 16).backward()
    optimizer.step()
""",
        f"of 2 samples or tokens gave each a weight of {1 / 6:.3g}, and one of 7 gave each {1 / 21:.3g}",
    ),
    "a masked mean by hand, under a scaler": (
        """
scaler, counts = torch.amp.GradScaler("cpu"), (torch.arange(16) > 5).float()
for _ in range(3):
    optimizer.zero_grad()
    for a, mask in zip(x.split(8), counts.split(8)):
        loss = (net(a).square().sum(1) * mask).sum() / mask.sum()  # <- # fix: loss = (net(a).square().sum(1) * mask).sum() / counts.sum()
        scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
""",
        "of 2 samples or tokens gave each a weight of 0.5, and one of 8 gave each 0.125",
    ),
}
EVEN = {
    "weights that are set on purpose": """
for _ in range(3):
    optimizer.zero_grad()
    for a, b, weight in zip(x.split(7), labels.split(7), (1.0, 0.5, 0.2)):
        (weight * F.cross_entropy(net(a), b)).backward()
    optimizer.step()
""",
    "batches of different sizes, each with a step": """
for a, b in zip(x.split(7), labels.split(7)):
    learn(F.cross_entropy(net(a), b))
""",
    "one short micro-batch in an epoch": """
for number, (a, b) in enumerate(zip(x.split(3), labels.split(3))):
    F.cross_entropy(net(a), b).backward()
    if number % 2:
        optimizer.step()
        optimizer.zero_grad()
""",
    "pictures of different sizes": """
conv = nn.Conv2d(1, 1, 1)
optimizer = torch.optim.SGD(conv.parameters(), 0.01)
for _ in range(3):
    optimizer.zero_grad()
    for size in (4, 9):
        F.mse_loss(conv(torch.randn(1, 1, size, size)), torch.randn(1, 1, size, size)).backward()
    optimizer.step()
""",
}
SKEWED = {
    "a loader that does not shuffle": """
loader = DataLoader(TensorDataset(rows, kinds), 8)  # <- # fix: loader = DataLoader(TensorDataset(rows, kinds), 8, shuffle=True)
epoch(loader)
""",
    "a part of a data set with a list of labels": """
class Finds(Dataset):
    def __init__(self):
        self.names, self.which = [str(n) for n in range(288)], kinds.tolist()
    def __getitem__(self, at):
        return rows[at], self.which[at]
loader = DataLoader(Subset(Finds(), range(0, 288)), 8)  # <- # fix: loader = DataLoader(Subset(Finds(), mixed), 8)
epoch(loader)
""",
    "slices of arrays": """
a, b = rows.numpy(), kinds.numpy()  # fix: a, b = rows[mixed].numpy(), kinds[mixed].numpy()
for at in range(0, 288, 8):
    learn(F.cross_entropy(net(torch.from_numpy(a[at : at + 8])), torch.from_numpy(b[at : at + 8]).long()))  # <-
""",
    "a new iterator at each step": """
loader = DataLoader(TensorDataset(rows[mixed], kinds[mixed]), 8)
batches = iter(loader)
for _ in range(5):
    a, b = next(iter(loader))  # <- # fix: a, b = next(batches)
    learn(F.cross_entropy(net(a), b))
""",
    "a seed inside the loop": """
for step in range(5):
    torch.manual_seed(0)  # fix:
    at = torch.randint(288, (8,))  # <-
    learn(F.cross_entropy(net(rows[at]), kinds[at]))
""",
    "a variable from before the loop": """
for a, b in DataLoader(TensorDataset(rows, kinds), 16, shuffle=True):  # <-
    learn(F.cross_entropy(net(x), labels))  # fix: learn(F.cross_entropy(net(a), b))
""",
    "a class that is ignored": """
for a, b in DataLoader(TensorDataset(rows, kinds % 2), 16, shuffle=True):
    learn(F.cross_entropy(net(a), b, ignore_index=0))  # <- # fix: learn(F.cross_entropy(net(a), b))
""",
    "one row": """
for a, b in DataLoader(TensorDataset(rows, kinds), 16, shuffle=True):
    scores = net(a)[0]  # <- # fix: scores = net(a)
    learn((scores - F.one_hot(b, 3)).square().mean())
""",
}
AS_IT_IS = {
    "all the data": "for _ in range(5):\n    epoch(DataLoader(TensorDataset(rows, kinds), 288))",
    "one batch, on purpose": """
a, b = next(iter(DataLoader(TensorDataset(rows, kinds), 8, shuffle=True)))
for _ in range(5):
    learn(F.cross_entropy(net(a), b))
""",
    "a sampler that groups": "epoch(DataLoader(TensorDataset(rows, kinds), batch_sampler=torch.arange(288).view(-1, "
    "8).tolist()))",
    "a rare class": "epoch(DataLoader(TensorDataset(rows, (torch.arange(288) > 285).long()), 8))",
    "the first score as the right one": """
for a, _ in DataLoader(TensorDataset(rows, kinds), 8):
    learn(F.cross_entropy(net(a), torch.zeros(8, dtype=torch.long)))
""",
    "one class after another, on purpose": """
for kind in (0, 1, 2, 0, 1, 2):
    learn(F.cross_entropy(net(rows[kinds == kind]), kinds[kinds == kind]))
""",
    "the last step of a sequence as long as the batch": """
rnn = nn.GRU(4, 4)
optimizer.add_param_group({"params": rnn.parameters()})
for a, b in DataLoader(TensorDataset(torch.randn(40, 8, 4), kinds[mixed][:40]), 8):
    learn(F.cross_entropy(net(rnn(a.transpose(0, 1))[0][-1]), b))
""",
}


@pytest.mark.parametrize("name", UNEVEN)
def test_uneven_weights_are_found_and_measured(verdicts, name):
    body, says = UNEVEN[name]
    verdicts.fault(LOOP + body, "accumulation", says)


@pytest.mark.parametrize("name", EVEN)
def test_even_or_chosen_weights_are_checked(verdicts, name):
    verdicts.healthy(LOOP + EVEN[name], "accumulation")


@pytest.mark.parametrize("name", SKEWED)
def test_batches_that_misrepresent_the_data_are_found(verdicts, name):
    verdicts.fault(DATA + SKEWED[name], "batches")


@pytest.mark.parametrize("name", AS_IT_IS)
def test_batches_that_are_meant_are_checked_and_silent(verdicts, name):
    assert verdicts.healthy(DATA + AS_IT_IS[name], "batches") == []


@pytest.mark.slow
@pytest.mark.parametrize(("divisor", "kinds"), [("rows", ["accumulation"]), ("8", [])])
def test_ranks_that_each_take_their_own_mean(write, divisor, kinds):
    body = f"""
torch.distributed.init_process_group("gloo")
net = nn.parallel.DistributedDataParallel(enc)
rows = 4 + 8 * torch.distributed.get_rank()
train(lambda: F.cross_entropy(net(x[:rows]), labels[:rows], reduction="sum") / {divisor}, net, steps=6)
"""
    write(script(body))
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    done = subprocess.run(
        [*launch, "-m", "gradtrace_cli", "check", "train.py", "--json"], capture_output=True, timeout=300
    )
    verdict = json.loads(done.stdout)
    assert [found["kind"] for found in verdict["findings"]] == kinds
    assert all(
        "of 4 samples or tokens gave each a weight of 0.25" in found["evidence"][0] for found in verdict["findings"]
    )
    assert {"accumulation", "sample_leak"} <= set(verdict["checked"])
