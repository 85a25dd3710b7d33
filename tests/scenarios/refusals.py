"""Scripts with compiled code or reentrant checkpoints, some of which torch refuses to run."""

import torch

MIDDLE = """
import functools
block, other = nn.Linear(8, 8), nn.Linear(8, 8)
again = functools.partial(checkpoint, use_reentrant=True)
def slope(value, of):
    return torch.autograd.grad(value.sum(), of, create_graph=True)[0]
x.requires_grad_()
h = enc(x).tanh()
"""

# Each has a piece of the error that Python gives, or None if it runs.
REENTRANT = {
    "a derivative through it": ("slope(again(block, h), x).square().sum().backward()", "incompatible with .grad"),
    "a derivative after it": ("g = again(block, h)\nslope(head(g).tanh(), g).square().sum().backward()", None),
    "a derivative beside it": ("(again(block, h).sum() + slope(h, x).square().sum()).backward()", None),
    "inputs before it": ("again(block, h).sum().backward(inputs=[enc.weight])", "incompatible with .grad"),
    "inputs after it": ("head(again(block, h)).sum().backward(inputs=[head.weight])", None),
    "a gradient for what is inside": ("torch.autograd.grad(again(block, h).sum(), block.weight)", "not have been used"),
    "a closure that is used again": ("g = other(h)\n(again(lambda t: t * g, h) + g).sum().backward()", "second time"),
    "a closure of two": ("g = other(x.repeat(1, 2))\nf = lambda t: t * g\nagain(f, again(f, "
"h)).sum().backward()", "second time"),
    "a closure that is used once": ("g = other(x.repeat(1, 2))\nagain(lambda t: t * g, h).sum().backward()", None),
    "a closure that saved nothing": ("g = other.bias + 1\n(again(lambda t: t * g, h) + g).sum().backward()", None),
    "a shared layer": ("again(block, again(block, block(h))).sum().backward()", None),
    "one inside another": ("again(lambda t: again(other, block(t)), h).sum().backward()", None),
    "two results, one by one": (
        "a, b = again(lambda s, t: (s.sin(), t.cos()), h, x)\nb.sum().backward()\na.sum().backward()",
        "second time",
    ),
    "twice, with the graph kept": ("g = again(block, h).sum()\ng.backward(retain_graph=True)\ng.backward()", None),
    "nothing that learns": ("(again(lambda t: t.detach() * 2, h) + h).sum().backward()", "none of output"),
}  # fmt: skip

DDP = """
import torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.enc, self.block = enc, block
    def forward(self, x):
        h = self.enc(x)
        for _ in range(USES):
            h = again(self.block, h)
        return h
try:
    net = nn.parallel.DistributedDataParallel(Net(), OPTIONS)
    net(x).sum().backward()
finally:
    dist.destroy_process_group()
"""
WRAPPED = {
    "used once": (1, "static_graph=False", None),
    "used twice": (2, "static_graph=False", "ready only once"),
    "used twice in a static graph": (2, "static_graph=True", None),
    "taken for unused": (1, "find_unused_parameters=True", "ready only once"),
}

PENALTY = "slope(fast(x), x).square().sum().backward()"
NET = "net = nn.Sequential(enc, nn.Tanh(), head)\n"
COMPILED = {
    "a penalty": (f"{NET}fast = torch.compile(net, backend='aot_eager')\n{PENALTY}", "double backward"),
    "a penalty, compiled in place": (
        "class Net(nn.Module):\n    def forward(self, x):\n        return head(enc(x).tanh())\n"
        f"fast = Net()\nfast.compile(backend='aot_eager')\n{PENALTY}",
        "double backward",
    ),
    "a penalty on torch's layers, which older torch does not compile in place": (
        f"{NET}fast = net\nnet.compile(backend='aot_eager')\n{PENALTY}",
        "double backward" if torch.__version__ >= "2.14" else None,
    ),
    "a penalty, with a graph break": (
        "@torch.compile(backend='aot_eager')\ndef fast(x):\n    g = enc(x).tanh()\n    print()\n    return "
f"head(g)\n{PENALTY}",
        "double backward",
    ),
    "a penalty inside": (
        f"{NET}torch.compile(lambda x: slope(net(x), x).square().sum(), backend='aot_eager')(x).backward()",
        "double backward|in-place",
    ),
    "a penalty, with no compiled backward": (f"{NET}fast = torch.compile(net, backend='eager')\n{PENALTY}", None),
    "a penalty on what is kept from the compiler": (
        f"{NET}slow = torch.compiler.disable(lambda x: net(x))\nfast = torch.compile(lambda x: slow(x), "
f"backend='aot_eager')\n{PENALTY}",
        None,
    ),
    "a penalty on the original": (
        f"{NET}fast = torch.compile(net, backend='aot_eager')\n(fast(x).sum() + slope(net(x), "
"x).square().sum()).backward()",
        None,
    ),
    "a derivative that is only a target": (
        f"{NET}fast = torch.compile(net, backend='aot_eager')\n(net(x) * slope(fast(x), x).detach()).sum().backward()",
        None,
    ),
    "one graph": (f"{NET}torch.compile(net, backend='eager', fullgraph=True)(x).sum().backward()", None),
    "one graph with a custom Function and an attribute": (
        """
class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, t):
        return t * 2
    @staticmethod
    def backward(ctx, grad):
        return grad * 2
class Net(nn.Module):
    def forward(self, t):
        self.last = t.detach()
        with torch.no_grad():
            scale = t.abs().max()
        return Twice.apply(enc(t)) / scale
torch.compile(Net(), backend='eager', fullgraph=True)(x).sum().backward()
""",
        None,
    ),
    "one graph that branches on a value": (
        "torch.compile(lambda t: enc(t) if t.sum() > 0 else -enc(t), backend='eager', "
"fullgraph=True)(x).sum().backward()",
        "Data-dependent|Dynamic control flow",
    ),
}  # fmt: skip

WITHOUT_HISTORY = {
    "in a dict": ("g = again(lambda t: {'h': block(t)}, h)['h']  # <-\nloss = head(g).sum()", "in a list or dict"),
    "passed in a list": ("g = again(lambda t: block(t[0]), [h])  # <-\nloss = head(g).sum()", "inside a list"),
    "put aside": (
        "kept = []\ndef both(t):\n    kept.append(other(t[None]))\n    return block(t)\n"
        "g = again(both, h)  # <-\nloss = head(g).sum() + kept[0].square().mean()",
        "is stored elsewhere",
    ),
}
