"""Scripts whose verdict an experiment decides, or whose cause it finds."""

# Each has its kind, and words of the finding.
CONFIRMED = {
    "a small term that pairs all samples": (
        "loss_misuse",
        "degrees away",
        """
        def step():
            h = enc(x)
            small = (head(h) - y[:, 0]).square().mean()  # <- # fix: small = (head(h) - y).square().mean()
            return h.square().mean() + 1e-7 * small
        train(step, enc, head)
        """,
    ),
    "an absolute error that is still far from its targets": (
        "loss_misuse",
        "once the predictions are near",
        """
        def step():
            return F.l1_loss(head(enc(x)), y[:, 0] + 50)  # <- # fix: return F.l1_loss(head(enc(x)), y + 50)
        train(step, enc, head, lr=0.01)
        """,
    ),
    "targets that are all the same at first": (
        "loss_misuse",
        "pairs every sample",
        """
        batches = iter([torch.ones(16)] * 3 + [y[:, 0]])
        def step():
            return F.mse_loss(head(enc(x)), next(batches))  # <- # fix: return F.mse_loss(head(enc(x))[:, 0], next(batches))
        train(step, enc, head)
        """,
    ),
    "a sum of pairs": (
        "loss_misuse",
        "16 times as large and has the same direction",
        """
        def step():
            h = enc(x).square()
            return (h[:, :1] + h[:, 1]).sum()  # <- # fix: return (h[:, 0] + h[:, 1]).sum()
        train(step, enc, lr=1e-4)
        """,
    ),
    "a mixture of probabilities": (
        "loss_misuse",
        "Give it their log",
        """
        def step():
            h = enc(x)
            share = h[:, 6:].softmax(1)
            blend = share[:, :1] * h[:, :3].softmax(1) + share[:, 1:] * h[:, 3:6].softmax(1)
            return F.cross_entropy(blend, labels)  # <- # fix: return F.cross_entropy(blend.log(), labels)
        train(step, enc)
        """,
    ),
    "probabilities from attention over labels": (
        "loss_misuse",
        "gets probabilities",
        """
        def step():
            votes = (enc(x) @ enc(x).T).softmax(1) @ F.one_hot(labels, 3).float()
            return F.nll_loss(votes, labels)  # <- # fix: return F.nll_loss(votes.log(), labels)
        train(step, enc)
        """,
    ),
    "probabilities by hand": (
        "loss_misuse",
        "gets probabilities",
        """
        def step():
            odds = enc(x).exp()
            return F.cross_entropy(odds / odds.sum(1, True), labels)  # <- # fix: return F.cross_entropy(odds.log(), labels)
        train(step, enc)
        """,
    ),
    "the last position of a reverse direction": (
        "zero",
        "only the first step of one direction of the lstm",
        """
        reader = nn.LSTM(1, 4, batch_first=True, bidirectional=True)
        def step():
            states, (last, _) = reader(x[:, :, None])
            summary = states[:, -1]  # <- # fix: summary = torch.cat([last[0], last[1]], 1)
            return F.mse_loss(head(summary), y)
        train(step, reader, head)
        """,
    ),
    "the first position of a recurrence": (
        "zero",
        "only the first step of one direction of the gru",
        """
        reader = nn.GRU(1, 8, batch_first=True)
        def step():
            states, _ = reader(x[:, :, None])
            summary = states[:, 0]  # <- # fix: summary = states[:, -1]
            return F.mse_loss(head(summary), y)
        train(step, reader, head)
        """,
    ),
    "a part that is joined and then cut off": (
        "zero",
        "This indexing discards every value that depends on other.",
        """
        other = nn.Linear(4, 8)
        def step():
            both = torch.cat([enc(x), other(x)], 1)
            h = both.tanh()
            h = h[:, :8]  # <- # fix: h = h[:, ::2]
            return F.mse_loss(head(h), y)
        train(step, enc, other, head)
        """,
    ),
    "a layer that is fed zeros in a loop": (
        "zero",
        "an operand that is all zeros",
        """
        push = nn.Linear(1, 1)
        def step():
            state = torch.ones(2)
            for _ in range(3):
                force = push(torch.zeros(1))  # <- # fix: force = push(state[:1])
                state = state + 0.1 * torch.cat([state[1:], force])
            return (state[0] - 3).square()
        train(step, push)
        """,
    ),
    "a mean over the whole batch": (
        "sample_leak",
        "one number for the whole batch",
        """
        def step():
            rows = torch.randperm(16)[:12]
            h = enc(x[rows])
            spread = h.std()  # <- # fix: spread = h.std(1, keepdim=True)
            return F.mse_loss(head(h / spread), y[rows])
        train(step, enc, head)
        """,
    ),
    "first weights that are small": (
        "vanishing",
        "Initialise the weights larger",
        """
        deep = nn.Sequential(*[nn.Linear(8, 8) for _ in range(8)])
        for layer in deep:
            nn.init.normal_(layer.weight, std=0.02)  # <- # fix: nn.init.orthogonal_(layer.weight)
        train(lambda: F.mse_loss(head(deep(enc(x))), y), enc, deep, head)
        """,
    ),
}

# Nothing bears the usual advice out, so it is not given. Each has words of the advice that is.
OTHER_ADVICE = {
    "a model that its steps collapse": (
        "Lower the learning rate",
        """
        deep = nn.Sequential(*[nn.Linear(8, 8) for _ in range(8)])
        for layer in deep:
            nn.init.orthogonal_(layer.weight)
        net = nn.Sequential(enc, deep, head)
        optimizer = torch.optim.AdamW(net.parameters(), lr=1e-3, weight_decay=500)  # <- # fix: optimizer = torch.optim.AdamW(net.parameters())
        for _ in range(6):
            optimizer.zero_grad()
            F.mse_loss(net(x), y).backward()
            optimizer.step()
        """,
    ),
    "a model that a high learning rate saturates": (
        "Lower the learning rate",
        """
        torch.manual_seed(0)
        first = nn.Linear(8, 32)
        deep = [part for _ in range(6) for part in (nn.Tanh(), nn.Linear(32, 32))]
        net = nn.Sequential(first, *deep, nn.Tanh(), nn.Linear(32, 3))
        optimizer = torch.optim.SGD(net.parameters(), lr=30)  # <- # fix: optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        for _ in range(10):
            optimizer.zero_grad()
            x = torch.randn(32, 8)
            F.cross_entropy(net(x), x[:, :3].argmax(1)).backward()
            optimizer.step()
        """,
    ),
    "a factor in each layer": (
        "Look for a constant",
        """
        deep = nn.ModuleList(nn.Linear(8, 8) for _ in range(8))
        for layer in deep:
            nn.init.kaiming_normal_(layer.weight)  # <-
        def step():
            h = enc(x)
            for layer in deep:
                h = 0.03 * layer(h)  # fix: h = 0.7 * layer(h)
            return F.mse_loss(head(h), y)
        train(step, enc, deep, head, lr=0.01)
        """,
    ),
}

# Each has the kind that it looks like, and words of the note that it gets, if any.
CLEARED = {
    "a mean of two terms that were broadcast": (
        "loss_misuse",
        "the gradient is the same as without that",
        """
        def step():
            h = enc(x).square()
            return (h[:, :1] + h[:, 1]).mean()
        train(step, enc)
        """,
    ),
    "targets that are all the same": (
        "loss_misuse",
        "the gradient is the same as without that",
        "train(lambda: F.mse_loss(head(enc(x)), torch.ones(16)), enc, head)",
    ),
    "logits that are all positive": (
        "loss_misuse",
        None,
        "train(lambda: F.cross_entropy(enc(x).square(), labels), enc)",
    ),
    "a KL estimate at a gap of zero": (
        "zero",
        "at its present value only",
        """
        reference = copy.deepcopy(enc).requires_grad_(False)
        def step():
            gap = reference(x).log_softmax(1) - enc(x).log_softmax(1)
            return (gap.exp() - gap - 1).mean()
        train(step, enc)
        """,
    ),
    "a batch norm by hand": (
        "sample_leak",
        None,
        """
        def step():
            rows = torch.randperm(16)[:12]
            h = enc(x[rows])
            return F.mse_loss(head((h - h.mean(0)) / h.var(0).mean().sqrt() + h), y[rows])
        train(step, enc, head)
        """,
    ),
    "a quantiser's scale": (
        "sample_leak",
        None,
        """
        def step():
            rows = torch.randperm(16)[:12]
            h = enc(x[rows])
            scale = (h.abs().mean() / 8).detach()
            return F.mse_loss(head(h + ((h / scale).round() * scale - h).detach()), y[rows])
        train(step, enc, head)
        """,
    ),
    "a loss that ignores the scale of a batch": (
        "sample_leak",
        None,
        """
        def step():
            rows = torch.randperm(16)[:12]
            h = enc(x[rows])
            return F.mse_loss(h / h.std(), x[rows].repeat(1, 2))
        train(step, enc)
        """,
    ),
}
