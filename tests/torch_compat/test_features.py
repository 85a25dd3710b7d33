"""Every private name of torch's is declared, and losing one costs only its feature."""

import ast
import importlib
import inspect
import io
import json
import multiprocessing
import pkgutil
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from gradtrace_cli import torch_compat
from gradtrace_cli.findings.rules import KINDS
from gradtrace_cli.run import runner
from gradtrace_cli.torch_compat import engine, features, jit, nodes, saved, stamps, tensors, wrappers

for found in pkgutil.iter_modules(torch_compat.__path__):
    importlib.import_module(f"{torch_compat.__name__}.{found.name}")

PACKAGE = Path(torch_compat.__file__).parent.parent
OWNERS = {path: feature for feature in features.FEATURES for path in feature.paths}
PRIVATE = re.compile(r"_[A-Za-z]\w*")
OF_OTHERS = {"_pytest", "_target"}
OF_PYTHON = {"_getframe", "_replace", "_asdict", "_exit", "_extra_reducers", "_showwarnmsg", "_run_finalizers"}


def private_names_in(source):
    """Those that a file reads from an object, imports from torch or has in a string, and does not define itself."""
    used, own = set(), set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            is_own = isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")
            (own if is_own else used).add(node.attr)
        elif isinstance(node, ast.FunctionDef):
            own.add(node.name)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            used.update(re.split(r"[.:]", node.value) if re.fullmatch(r"torch\.[\w.:]+", node.value) else [node.value])
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            paths = [f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".") for alias in node.names]
            used.update(part for parts in paths if parts[0] == "torch" for part in parts)
    return set(filter(PRIVATE.fullmatch, used - own - OF_PYTHON - OF_OTHERS))


def undeclared_in(source):
    declared = {part for path in OWNERS for part in re.findall(r"\w+", path)} | features.IN_SOME_VERSIONS
    declared.update(member for feature in features.FEATURES for member in feature.members)
    return private_names_in(source) - declared - {"_saved_", "_raw_saved_"}  # the stems of declared names


def test_every_private_name_is_declared():
    sources = {path: path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py")}
    uses_torch = re.compile(r"^\s*(import|from) (torch|gradtrace_cli\.torch_compat)\b", re.MULTILINE)
    found = {str(path): undeclared_in(source) for path, source in sources.items() if uses_torch.search(source)}
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "line",
    ["torch._C._novel()", "getattr(x, '_novel')", "from torch._novel import a", "import torch.a._novel", "x._novel"],
)
def test_an_undeclared_name_is_noticed(line):
    assert undeclared_in(line) == {"_novel"}


def test_this_torch_has_all_that_is_declared():
    assert [feature.loss for feature in features.FEATURES if not feature.is_available] == []
    assert {kind for feature in features.FEATURES for kind in feature.kinds} <= set(KINDS)


@pytest.fixture
def features_restored():
    yield
    for feature in features.lost_features():
        feature.missing = None
        del feature.is_available


@pytest.mark.usefixtures("features_restored")
def test_a_member_that_is_gone_loses_its_feature():
    wrapper = type("OptimizedModule", (torch.nn.Module,), {})()
    assert wrappers.unwrap_module(wrapper) is wrapper
    assert nodes.custom_backward(SimpleNamespace()) is None
    assert jit.script_forward(torch.nn.Identity()) is None
    assert {feature.missing for feature in features.lost_features()} == {"_orig_mod", "_forward_cls", "_c"}


@pytest.mark.usefixtures("features_restored")
def test_a_member_that_the_answer_needs_is_named_in_an_error():
    with pytest.raises(features.UnavailableError, match="has no _get_fsdp_state"):
        list(wrappers.gathered_parameters(type("FSDPModule", (torch.nn.Module,), {})()))
    with pytest.raises(features.UnavailableError, match="has no input_saver"):
        saved.checkpoint_inputs(SimpleNamespace())
    with pytest.raises(AttributeError, match="other"), wrappers.COMPILED_MODULES.attempted():
        _ = SimpleNamespace().other


SCRIPT = """
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient

torch.manual_seed(0)
model = nn.ModuleDict({name: nn.Linear(4, 4) for name in ("lost", "first", "second", "head")})
scripted = torch.jit.script(nn.Tanh())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(3):
    x = torch.randn(8, 4)
    with FlopCounterMode(display=False):
        x.sum()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
        h = model.first(x) + model.lost(x).detach()
    h = h + checkpoint(lambda h: model.second(h).sin(), h, use_reentrant=False)
    loss = model.head(scripted(Double.apply(h + h.cos()))).square().mean()
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 10.0)
    optimizer.step()
"""
# Each command, with the part of its answer that must not change.
COMMANDS = {
    "leaves": lambda answer: [(leaf["name"], leaf["grad"]) for leaf in answer["leaves"]],
    "paths --from x": lambda answer: [answer["total"], [row["share"] for row in answer["rows"]]],
    "memory": lambda answer: answer["total_bytes"],
    "check": lambda answer: [(finding["kind"], finding["line"]) for finding in answer["findings"]],
    "watch -o run.gtrace": lambda answer: [answer["steps"], answer["alerts"]],
}
_TRACED = {"leaves", "paths", "memory", "check"}
# The commands that cannot answer for this script without a feature. Every other must.
NEEDED_BY = {
    **dict.fromkeys((engine.ENGINE, tensors.AUTOGRAD, wrappers.MODULE_MEMBERS), _TRACED | {"watch"}),
    **dict.fromkeys((nodes.SAVED_VALUES, nodes.SAVED_TENSORS, saved.SAVED_MEMORY), frozenset({"memory"})),
    tensors.TRACING: _TRACED,
    nodes.REREADING: {"paths"},
    stamps.ANOMALY_STAMPS: set() if hasattr(torch.autograd.graph, "node_creation_hook") else _TRACED,
}


def is_gradtrace(frame):
    return frame.f_globals["__name__"].startswith("gradtrace_cli")


def hide(path):
    """From gradtrace alone, since torch itself needs most. A name on a type written in C can only be denied."""
    from gradtrace_cli.torch_compat import features

    owner_path, name = re.fullmatch(r"(.*)[.:](\w+)", path).groups()
    look_up = features.look_up
    owner = importlib.import_module(owner_path) if ":" in path or owner_path == "torch" else look_up(owner_path)
    if inspect.ismodule(owner):

        def get(module, wanted):
            if wanted == name and is_gradtrace(sys._getframe(1)):
                raise AttributeError(f"module has no attribute '{name}'")
            return type(sys).__getattribute__(module, wanted)

        owner.__class__ = type("Hiding", (type(owner),), {"__getattribute__": get})
        sys.modules.pop(f"{owner.__name__}.{name}", None)
        return
    if owner is torch.Tensor:
        original = inspect.getattr_static(owner, name)

        def read(tensor):
            if is_gradtrace(sys._getframe(1)):
                raise AttributeError(f"'Tensor' object has no attribute '{name}'")
            return original.__get__(tensor)

        setattr(owner, name, property(read, getattr(original, "__set__", None)))
    features.look_up = lambda wanted: features._GONE if wanted == path else look_up(wanted)


def run_commands(path):
    """In a fork. gradtrace is imported afresh, so that it has never seen the name."""
    for name in [name for name in sys.modules if name.startswith(("gradtrace_cli", "in_process"))]:
        del sys.modules[name]
    if path is not None:
        hide(path)
    run = importlib.import_module("in_process").run
    declared = importlib.import_module("gradtrace_cli.torch_compat.features")
    results = {}
    for command in COMMANDS:
        with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
            code = run([*command.split(), "train.py", "--json"])
        lost = declared.lost_features()
        results[command] = SimpleNamespace(code=code, out=out.getvalue(), err=err.getvalue(), was_needed=bool(lost))
        for feature in lost:
            feature.missing = None
            with suppress(AttributeError):
                del feature.is_available
    return results


def in_fork(path):
    if not runner.CAN_FORK:
        pytest.skip("needs a fork")
    import torch._dynamo  # noqa: F401  (every optimizer imports it)

    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(run_commands, path).result()


_USUAL = {}


def results_without(path, write):
    """Also checks that each command either names what it lacks, or gives the usual answer."""
    write(SCRIPT)
    if not _USUAL:
        _USUAL.update(in_fork(None))
        assert [result.code for result in _USUAL.values()] == [0, 0, 0, 1, 0]
    results = in_fork(path)
    for command, result in results.items():
        usual = _USUAL[command]
        if result.code == 2 or result.was_needed:
            assert f"is unavailable with torch {torch.__version__}, which has no {path}" in result.out, command
        if result.code != 2:
            assert result.code == usual.code, (command, result.err)
            assert COMMANDS[command](json.loads(result.out)) == COMMANDS[command](json.loads(usual.out)), command
    return results


@pytest.mark.slow
@pytest.mark.parametrize("path", OWNERS)
def test_each_private_name_can_be_taken_away(write, path):
    results = results_without(path, write)
    refused = {command.split()[0] for command, result in results.items() if result.code == 2}
    assert refused == NEEDED_BY.get(OWNERS[path], set())
    check = results["check"]
    if check.was_needed and check.code != 2:
        assert set(OWNERS[path].kinds) <= {row["kind"] for row in json.loads(check.out)["unchecked"]}


def test_a_name_that_the_script_does_not_need_can_be_deleted(gradtrace_forked, write, monkeypatch):
    monkeypatch.delattr(torch.utils.checkpoint, "_recomputation_hook")
    monkeypatch.delitem(vars(nodes.RECOMPUTATION), "is_available", raising=False)
    write("import torch\nx = torch.ones(2, requires_grad=True)\n(3 * x).sum().backward()")
    result = gradtrace_forked("leaves train.py")
    assert result.code == 0 and "[3, 3]" in result.out
    assert "second forward pass" in result.err and "_recomputation_hook" in result.err


def test_check_lists_the_kinds_that_depend_on_a_lost_feature(gradtrace_forked, write, monkeypatch):
    monkeypatch.delattr(torch._C, "_jit_pass_inline")
    monkeypatch.delitem(vars(jit.SCRIPT_EDITING), "is_available", raising=False)
    write("import torch\ntorch.jit.script(torch.nn.Linear(2, 2))(torch.ones(2)).sum().backward()")
    unchecked = gradtrace_forked("check train.py --json").json["unchecked"]
    assert {row["kind"] for row in unchecked if "_jit_pass_inline" in row["reason"]} == {"cut", "nonfinite"}


def test_a_name_that_nothing_works_without_is_an_error_of_usage(gradtrace_forked, write, monkeypatch):
    monkeypatch.delattr(torch._C, "_current_autograd_node")
    monkeypatch.delitem(vars(tensors.TRACING), "is_available", raising=False)
    write("import torch\ntorch.ones(2, requires_grad=True).sum().backward()")
    result = gradtrace_forked("leaves train.py")
    assert result.code == 2 and "torch._C._current_autograd_node" in result.err and "Traceback" not in result.err


@pytest.mark.slow
def test_modules_are_seen_under_a_torch_that_has_no_inner_call(write, monkeypatch):
    monkeypatch.setattr(torch.nn.Module, "__call__", torch.nn.Module._call_impl)
    monkeypatch.delattr(torch.nn.Module, "_call_impl")
    write(SCRIPT)
    results = in_fork(None)
    assert "second" in results["paths --from x"].out
    assert [result.code for result in results.values()] == [0, 0, 0, 1, 0]
