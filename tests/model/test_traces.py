import json
import random
import re
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import pytest

from gradtrace_cli.findings.rules import KINDS_OF_LOSS
from gradtrace_cli.model.formats.trace_file import load_trace, save_trace
from gradtrace_cli.model.sharing import shareable_trace

FORMAT_1 = Path(__file__).parents[1] / "data" / "format1.gtrace"
HEADER = struct.Struct("<8sIQ")
QUESTIONS = [
    "leaves",
    "ancestry --from embedded",
    "fanin",
    "grads",
    "grads --of model.blocks[1].mlp --of Block.forward:h#-1",
    "paths --from embed.weight --by edge",
]


def packed(document, version=1):
    text = json.dumps(document).encode()
    return HEADER.pack(b"\x89GTRACE\n", version, len(text)) + zlib.compress(text)


def unpacked(path):
    return json.loads(zlib.decompress(path.read_bytes()[HEADER.size :]))


def with_stored_paths(text):
    """A file has them from the working folder, or from the folder of installed packages."""
    return re.sub(r'"/[^"]*/(?=site-packages)', '"', text.replace(f"{Path.cwd()}/", ""))


@pytest.fixture
def recorded(gradtrace, sample):
    sample("transformer.py")
    assert gradtrace("record transformer.py -o run.gtrace").code == 0


@pytest.mark.parametrize("question", QUESTIONS)
def test_a_saved_trace_gives_the_answer_of_the_live_run(gradtrace, recorded, question):
    live, saved = (gradtrace(f"{question} {target} --json").out for target in ("transformer.py", "run.gtrace"))
    assert json.loads(saved) == json.loads(with_stored_paths(live))


@pytest.mark.slow
def test_saved_traces_are_read_without_torch(recorded):
    commands = [*QUESTIONS, "check", "why --of embedded", "render -o graph.svg", "diff run.gtrace"]
    program = f"""
import shlex, sys
from gradtrace_cli.cli.main import run
for command in {commands!r}:
    assert run([*shlex.split(command), "run.gtrace"]) == 0, command
assert "torch" not in sys.modules and "numpy" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_what_needs_the_graph_prints_a_command_that_works(gradtrace, sample):
    sample("rnn.py")
    gradtrace("record rnn.py -o run.gtrace -- --length 3")
    refused = gradtrace("paths run.gtrace --from read.bias --json")
    assert (refused.code, refused.json["error"]["kind"]) == (2, "usage")
    assert "needs a run of the script" in refused.err
    assert gradtrace(refused.err.splitlines()[-1].strip().removeprefix("gradtrace ")).json["path_count"] == "3"
    for question in ("flow", "leaves --save g.safetensors", "leaves --to h#2", "leaves --edit 'h#2 via recur: zero'"):
        assert "needs a run of the script" in gradtrace(f"{question} run.gtrace").err


def test_findings_are_kept(gradtrace, sample):
    sample("lost_gradient.py")
    gradtrace("record lost_gradient.py -o run.gtrace")
    live = json.loads(with_stored_paths(gradtrace("check lost_gradient.py --json").out))["findings"]
    Path("lost_gradient.py").unlink()
    assert gradtrace("check run.gtrace --json").json["findings"] == live != []
    for name in ("model.encoder.weight", "features"):
        assert [finding["line"] for finding in gradtrace(f"why run.gtrace --of {name} --json").json["findings"]] == [15]
    assert gradtrace("why run.gtrace --of head.bias").code == 0


def test_format_4_opens_whole_for_good(gradtrace):
    path = FORMAT_1.with_name("format4.gtrace")
    assert HEADER.unpack(path.read_bytes()[: HEADER.size])[1] == 4
    [finding] = gradtrace("check", path, "--json").json["findings"]
    assert (finding["kind"], finding["line"], finding["tensors"]) == ("cut", 15, ["encoder.weight", "encoder.bias"])
    assert "a gradient of norm 0.0762" in finding["confirmed"]


def test_format_1_opens_whole_for_good(gradtrace, monkeypatch):
    assert HEADER.unpack(FORMAT_1.read_bytes()[: HEADER.size])[1] == 1
    rows = gradtrace("paths", FORMAT_1, "--from", "x", "--by", "edge", "--json").json["rows"]
    assert [row["grad"]["values"] for row in rows] == [[10.0], [3.0], [1.0]]
    findings = gradtrace("check", FORMAT_1, "--json").json["findings"]
    assert [(finding["kind"], finding["line"], finding["tensors"]) for finding in findings] == [
        ("cut", 8, ["0.weight", "0.bias"])
    ]
    trace = load_trace(FORMAT_1)
    assert trace.edits and trace.cuts and trace.calls and any(tensor.adjustment for tensor in trace.tensors)
    save_trace(trace, Path("again.gtrace"))
    assert load_trace(Path("again.gtrace")) == shareable_trace(trace)
    monkeypatch.setattr("gradtrace_cli.model.formats.trace_file.shareable_trace", lambda trace: trace)
    save_trace(trace, Path("again.gtrace"))
    again = unpacked(Path("again.gtrace"))
    assert again["about"].pop("checked").split() == KINDS_OF_LOSS  # the file is older than that key
    assert [[row.pop(), row.pop()] for row in again["findings"]] == [[None, []]]  # and than these two columns
    assert again == unpacked(FORMAT_1)


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda good: good[: len(good) // 2], "truncated"),
        (lambda good: good[:10], "not a gradtrace file"),
        (lambda good: b"hello", "not a gradtrace file"),
        (lambda good: good[:60] + b"\xff" * 8 + good[68:], "damaged"),
        (lambda good: good[:8] + struct.pack("<I", 99) + good[12:], "format 99.*Upgrade"),
        (lambda good: good[:12] + struct.pack("<Q", 1 << 40) + good[20:], "too large"),
        (lambda good: HEADER.pack(good[:8], 1, 100) + zlib.compress(b"0" * 10**7), "not of the size"),
        (lambda good: packed([1, 2]), "not a trace"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(gradtrace, damage, said):
    Path("bad.gtrace").write_bytes(damage(FORMAT_1.read_bytes()))
    result = gradtrace("leaves bad.gtrace")
    assert (result.code, result.out) == (2, "")
    assert re.search(said, result.err) and "Traceback" not in result.err


@pytest.mark.parametrize("seed", range(4))
def test_a_mangled_document_gives_an_answer_or_a_clear_error(gradtrace, seed):
    chance, codes = random.Random(seed), set()
    questions = [
        "leaves",
        "fanin",
        "grads",
        "check",
        "why --of x",
        "ancestry --from x",
        "paths --from x --by edge",
        "render",
    ]
    for _ in range(60):
        holder = document = unpacked(FORMAT_1)
        while True:
            key = chance.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
            if not isinstance(holder[key], (list, dict)) or not holder[key] or chance.random() < 0.1:
                break
            holder = holder[key]
        holder[key] = chance.choice([None, -1, 0, 1, 2, 10**30, 0.5, float("nan"), "", "x\x1b[", [], [0], {}, True])
        Path("mangled.gtrace").write_bytes(packed(document))
        for question in (chance.choice(questions) + " mangled.gtrace", f"diff mangled.gtrace {FORMAT_1}"):
            result = gradtrace(question + ("" if "render" in question else chance.choice(["", " --json", " --csv"])))
            assert result.code in (0, 1, 2), result.err
            assert "\x1b" not in result.out
            codes.add(result.code)
    assert {0, 2} <= codes


def test_a_failed_record_keeps_the_old_file(gradtrace, write, recorded, folder):
    before = Path("run.gtrace").read_bytes()
    write("raise ValueError")
    assert gradtrace("record train.py -o run.gtrace").code == 3
    assert Path("run.gtrace").read_bytes() == before
    assert not list(folder.glob(".*"))
