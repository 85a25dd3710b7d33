"""A script, and what some patterns mean in it. The matcher in Python and the one in the page are both held to this."""

TOWER = """
    import torch
    from torch import nn

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.mlp = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2))

        def forward(self, h):
            return h + self.mlp(h)

    class Tower(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.ModuleDict({"blocks": nn.ModuleList(Block() for _ in range(3))})
            self.head1, self.head2 = nn.Linear(2, 1), nn.Linear(2, 1)

        def forward(self, h):
            for block in self.body.blocks:
                h = block(h)
            return self.head1(h) + self.head2(h)

    torch.manual_seed(0)
    tower = Tower()
    x = torch.ones(2, requires_grad=True)
    gains = [torch.ones(2, requires_grad=True) for _ in range(3)]
    scaled = x * gains[0]
    scaled = scaled * gains[1]
    scaled = scaled * gains[2]
    loss = tower(scaled).sum()
    loss.backward()
"""


def _in_blocks(rest, numbers=(0, 1, 2)):
    return {f"body.blocks.{number}{rest}" for number in numbers}


PATTERNS = {
    "body.blocks.{1-2}": _in_blocks("", (1, 2)),
    "blocks.{0,2}.mlp": _in_blocks(".mlp", (0, 2)),
    "blocks.{0-1}.mlp.{0,2}.weight": _in_blocks(".mlp.0.weight", (0, 1)) | _in_blocks(".mlp.2.weight", (0, 1)),
    "{0-2}.mlp.2.bias": _in_blocks(".mlp.2.bias"),
    "*.mlp": _in_blocks(".mlp"),
    "blocks.*.mlp.0.b?as": _in_blocks(".mlp.0.bias"),
    "blocks.[01].mlp": _in_blocks(".mlp", (0, 1)),
    "blocks.[!1].mlp": _in_blocks(".mlp", (0, 2)),
    "head{1-2}.weight": {"head1.weight", "head2.weight"},
    "head?.bias.grad": {"head1.bias", "head2.bias"},
    "tower.body.blocks.*.mlp": _in_blocks(".mlp"),
    'tower.body["blocks"][{0-1}].mlp[0]': _in_blocks(".mlp.0", (0, 1)),
    "tower.body.blocks[-1].mlp.*.weight": {"body.blocks.2.mlp.0.weight", "body.blocks.2.mlp.2.weight"},
    "blocks[*].mlp[2].weight": _in_blocks(".mlp.2.weight"),
    "gains[{0-1}]": {"gains[0]", "gains[1]"},
    "gains[*]": {"gains[0]", "gains[1]", "gains[2]"},
    "scaled#{1-2}": {"scaled#1", "scaled#2"},
}
