"""Whatever is typed gives a result or a GradtraceError."""

import random
from contextlib import suppress

import pytest

from gradtrace_cli.model.edits import parse_edit
from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.model.formats.trace_file import load_trace
from gradtrace_cli.names.globs import expand_ranges
from gradtrace_cli.names.rolling import fold_numbered
from gradtrace_cli.names.spelling import parse_name
from gradtrace_cli.queries.common.edit_plan import plan_edits
from gradtrace_cli.queries.inquiry import Inquiry
from gradtrace_cli.targets.input_specs import parse_input

PIECES = [
    *"xn017.[]()#*:-,=\"'\\{} \n\t\0é²٣×\ud800",
    *("h", "blocks", "loss", "stem.weight", "model", "forward", "residual_mlp.py", " via ", "zero", "scale ", "clip "),
    *("nan", "1e999", "9" * 30, "9" * 5000, "int64", "float16", "bool", ".npy", "\\N", "\\x", "#-1", "#*", "{0-3}"),
]


def mutations(seed, examples, count=1000):
    chance = random.Random(seed)
    for _ in range(count):
        text = chance.choice(["", *examples])
        for _ in range(chance.randint(1, 3)):
            at = chance.randint(0, len(text))
            text = text[:at] + chance.choice(PIECES) * (chance.random() < 0.8) + text[at + chance.randint(0, 2) :]
        yield text


def count_accepted(parse, texts):
    accepted = 0
    for text in texts:
        with suppress(GradtraceError):
            parse(text)
            accepted += 1
    return accepted


@pytest.fixture
def resolver(sample, gradtrace, folder):
    sample("residual_mlp.py")
    assert gradtrace("record residual_mlp.py -o run.gtrace").code == 0
    return Inquiry(load_trace(folder / "run.gtrace")).resolver


@pytest.mark.filterwarnings("error")
def test_names(resolver):
    names = ["h#2", "model.blocks[0].branch", 'model["stem"]', "residual_mlp.py:13", "n17.0", "blocks.{0,2-3}.branch"]
    assert 0 < count_accepted(resolver.tensors, mutations(0, names)) < 1000
    assert count_accepted(resolver.regions, mutations(1, names))


def test_edits(resolver):
    edits = ["stem via blocks.0: scale 0.5", "stem via residual_mlp.py:13: zero", "head via loss: clipnorm 1e-3"]
    assert 0 < count_accepted(lambda text: plan_edits(resolver, [parse_edit(text)]), mutations(2, edits)) < 1000


def test_inputs():
    inputs = ["x=2x3x32x32", "ids=1x128:int64:50257", "(2, 3):float16:0.5", "[2,3]", "x=batch.npy"]
    assert 0 < count_accepted(parse_input, mutations(3, inputs, 10_000)) < 10_000


def test_folding_and_unfolding_are_inverses():
    chance = random.Random(4)
    for template in ("h.{}.ln_2", "stages.1.layers.{}", "h#{}") * 50:
        names = [template.format(n) for n in sorted(chance.sample(range(14), chance.randint(1, 9)))]
        assert expand_ranges(fold_numbered(names)) == names


def test_a_name_is_parsed_and_never_evaluated():
    assert parse_name("batch['x'][-1].data").variable is not None
    assert parse_name("batch[print('x')]").variable is None
