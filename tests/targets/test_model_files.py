"""TorchScript and torch.export files, against the same model run as plain Python."""

import json
import re
import runpy
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from plain_run import assert_same_bits, line_of, plain_run, saved_gradients

DATA = Path(__file__).parents[1] / "data"
SOURCE = DATA / "saved_net.py"
DEFINED = runpy.run_path(str(SOURCE))
X = torch.linspace(-1, 2, 6).view(2, 3)
GIVEN = "--input x=x.pt --reduce square"
FILES = ["scripted.pt", "traced.pt", "exported.pt2"]
every_file = pytest.mark.parametrize("file", FILES)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "exported.pt2"
    torch.export.save(torch.export.export(DEFINED["build"](), (X,)), path)
    return path


@pytest.fixture(autouse=True)
def files(folder, exported):
    for path in (*DATA.glob("*.pt"), SOURCE, exported):
        shutil.copy(path, folder)
    torch.save(X, "x.pt")


@pytest.fixture
def plain():
    """The model after a plain backward pass, and each module's output with its gradient."""
    model, outputs = DEFINED["build"](), {}
    for path, module in model.named_modules():
        module.register_forward_hook(
            lambda _, __, output, path=path: outputs.update({path: output}) or output.retain_grad()
        )
    model(X).square().sum().backward()
    return model, outputs


@every_file
def test_gradients_have_the_bits_of_plain_python(file, plain, gradtrace):
    assert_same_bits(saved_gradients(gradtrace, f"leaves {file} {GIVEN}")[0], plain[0])


@every_file
@pytest.mark.parametrize("module", ["stem", "blocks.0.inner", "blocks.1", "head.0"])
def test_an_intermediate_inside_the_file(file, module, plain, gradtrace):
    (tensor,) = gradtrace(f"grads {file} {GIVEN} --of {module} --json").json["tensors"]
    assert tensor["grad"]["values"] == plain[1][module].grad.flatten().tolist()
    assert tensor["module"] == module


@every_file
def test_the_table_is_that_of_the_class(file, gradtrace):
    def table(target):
        rows = gradtrace(f"paths {target} {GIVEN} --from x --json").json["rows"]
        return [
            (row["grad"], [(step["op"], step["module"], step["line"]) for step in row["steps"][1:]]) for row in rows
        ]

    expected = table("saved_net.py:build")
    assert len(expected) == 9
    assert ("tanh", "blocks.0", line_of(SOURCE, "left.tanh()")) in [step for row in expected for step in row[1]]
    assert table(file) == expected


def test_a_scripted_file_keeps_its_variable_names(plain, gradtrace):
    found = gradtrace(f"grads scripted.pt {GIVEN} --of 'gated#2' --of 'hidden#1' --json").json["tensors"]
    expected = [plain[1][module].grad.flatten().tolist() for module in ("blocks.1", "stem")]
    assert [tensor["grad"]["values"] for tensor in found] == expected
    (right,) = gradtrace(f"grads scripted.pt {GIVEN} --of 'right#1' --json").json["tensors"]
    assert right["grad"]["values"] == plain[1]["blocks.0.inner"].grad[:, 2:].flatten().tolist()


@every_file
@pytest.mark.parametrize(
    "command",
    [
        "ancestry --from stem --to output",
        "fanin",
        "flow --from x",
        "paths --from x --by length",
        "paths --from x --via blocks.0.inner --edit 'stem via blocks.0.inner: scale 2'",
        "check",
        "why --of stem.weight",
        "render -o graph.svg",
        "record -o run.gtrace",
    ],
)
def test_every_command(file, command, gradtrace):
    result = gradtrace(f"{command} {file}")
    assert result.code == 0, result.err + result.out


@pytest.mark.parametrize(
    ("file", "said"),
    [
        ("scripted.pt", "inferred from stem"),
        ("traced.pt", "shapes stored in the file"),
        ("exported.pt2", "those stored"),
    ],
)
def test_inputs_need_not_be_given(file, said, gradtrace):
    Path(file).rename("no suffix")
    result = gradtrace("grads 'no suffix' --of x --json")
    assert result.json["tensors"][0]["grad"]["shape"] == [2, 3]
    assert said in result.err


def test_loops_branches_defaults_and_eval_mode(gradtrace):
    model = DEFINED["build"](DEFINED["Looping"]).eval()
    model(X)["state"].square().sum().backward()
    assert_same_bits(saved_gradients(gradtrace, f"leaves looping.pt {GIVEN} --eval")[0], model)
    assert len(gradtrace(f"grads looping.pt {GIVEN} --of 'cell#*' --json").json["tensors"]) == 2


def test_a_frozen_file_has_only_its_input(gradtrace):
    x = X.clone().requires_grad_()
    DEFINED["build"]()(x).square().sum().backward()
    found, result = saved_gradients(gradtrace, f"leaves frozen.pt {GIVEN}")
    torch.testing.assert_close(found, {"x": x.grad})
    assert "no trainable parameters" in result.err


@pytest.mark.parametrize("file", ["traced.pt", "exported.pt2"])
def test_a_mode_that_cannot_be_changed_is_said(file, gradtrace):
    assert "keeps the mode it was saved in" in gradtrace(f"leaves {file} --eval").err


def test_torchscript_saved_on_a_gpu(gradtrace):
    torch.save(torch.tensor([4.0, 5.0]), "x.pt")
    found, _ = saved_gradients(gradtrace, "leaves traced_on_gpu.pt --input x.pt --reduce sum")
    assert found["scale"].tolist() == [5, 6]
    assert gradtrace("leaves traced_on_gpu.pt").code == 0


def test_an_export_saved_on_a_gpu(gradtrace):
    torch.export.save(torch.export.export(DEFINED["Offset"](), (torch.tensor([4.0, 5.0]),)), "cpu.pt2")
    with zipfile.ZipFile("cpu.pt2") as archive, zipfile.ZipFile("gpu.pt2", "w") as copy:
        relabelled = 0
        for entry in archive.namelist():
            cuda = json.dumps({"type": "cuda", "index": 0}).encode()
            content, count = re.subn(rb'\{"type": "cpu"(, "index": null)?\}', cuda, archive.read(entry))
            copy.writestr(entry, content)
            relabelled += count
    assert relabelled
    assert saved_gradients(gradtrace, "leaves gpu.pt2 --reduce sum")[0]["scale"].tolist() == [5, 6]


def test_an_export_keeps_its_tied_weights(gradtrace):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh(), torch.nn.Linear(3, 3))
    model[2].weight = model[0].weight
    torch.export.save(torch.export.export(model, (X,)), "tied.pt2")
    model(X).sum().backward()
    found, _ = saved_gradients(gradtrace, "grads tied.pt2 --reduce sum --of 0.weight --of 0.bias --of 2.bias")
    assert_same_bits(found, model)
    assert gradtrace("leaves tied.pt2 --json").json["unreached"] == []


def test_an_export_with_with_blocks_a_constant_and_another_batch_size(write, gradtrace):
    source = write("""
        import torch

        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.student, self.teacher = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)

            def forward(self, x, gain):
                with torch.no_grad():
                    target = self.teacher(x)
                with torch.autocast("cpu", enabled=False):
                    guess = self.student(x).tanh()
                return gain * guess * target
    """)
    model, batch = plain_run(source)["Net"](), {0: torch.export.Dim("batch")}
    torch.export.save(torch.export.export(model, (torch.ones(5, 3), 3), dynamic_shapes=(batch, None)), "net.pt2")
    model(X, 3).square().sum().backward()
    assert_same_bits(saved_gradients(gradtrace, f"leaves net.pt2 {GIVEN}")[0], model)
    assert f"train.py:{line_of(source, 'self.teacher(x)')}" in gradtrace("leaves net.pt2").out
    (tensor,) = gradtrace(f"grads net.pt2 {GIVEN} --of student --json").json["tensors"]
    assert (tensor["module"], tensor["line"]) == ("student", line_of(source, "self.student(x)"))
    assert torch.tensor(tensor["grad"]["values"]).view(2, 3).sum(0).allclose(model.student.bias.grad)


def test_an_export_with_keyword_and_nested_inputs(gradtrace):
    class Pairs(torch.nn.Linear):
        def forward(self, pair, *, gain):
            return {"first": super().forward(pair[0] * pair[1]) * gain}

    model, pair, gain = Pairs(3, 2), (X, X + 1), torch.tensor(3.0)
    torch.export.save(torch.export.export(model, (pair,), {"gain": gain}), "pairs.pt2")
    model(pair, gain=gain)["first"].sum().backward()
    assert_same_bits(saved_gradients(gradtrace, "leaves pairs.pt2 --reduce sum")[0], model)


@every_file
def test_a_shape_that_does_not_fit(file, gradtrace):
    result = gradtrace(f"leaves {file} --input 2x7")
    assert result.code == 3
    assert "rejected the input x=2x7" in result.err
    assert "Traceback" not in result.err


def test_a_file_loaded_by_a_script(plain, write, gradtrace):
    write("""
        import torch
        from torch.jit._recursive import wrap_cpp_module

        model = wrap_cpp_module(torch._C.import_ir_module(torch._C.CompilationUnit(), "scripted.pt", None, {}, False))
        x = torch.load("x.pt")
        for _ in range(4):
            model(x).square().sum().backward()
    """)
    (tensor,) = gradtrace("grads train.py --step 4 --of blocks.0 --json").json["tensors"]
    assert tensor["grad"]["values"] == plain[1]["blocks.0"].grad.flatten().tolist()


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch cannot compile TorchScript")
@pytest.mark.parametrize("compile_", ["torch.jit.script(build())", "torch.jit.trace(build(), x)"])
def test_a_script_that_compiles_its_model(compile_, plain, write, gradtrace):
    write(f"""
        import torch
        from saved_net import build

        x = torch.load("x.pt")
        model = {compile_}
        model(x).square().sum().backward()
    """)
    (tensor,) = gradtrace("grads train.py --of blocks.0 --json").json["tensors"]
    assert tensor["grad"]["values"] == plain[1]["blocks.0"].grad.flatten().tolist()
