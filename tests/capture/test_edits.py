import pytest

SCRIPT = """
    import torch
    w = torch.tensor([1.0, 1.0], requires_grad=True)
    x = w * 10
    a = x * torch.tensor([3.0, -4.0])
    b = 2 * x + 1
    loss = (a + b).sum()
    loss.backward()
"""


def gradient_of(result, name):
    assert result.code == 0, result.err
    return next(row["grad"]["values"] for row in result.json["tensors"] if row["name"] == name)


@pytest.mark.parametrize(
    ("action", "after"),
    [
        ("zero", [0, 0]),
        ("scale -0.5", [-1.5, 2]),
        ("reverse", [-3, 4]),
        ("clip 3.5", [3, -3.5]),
        ("clipnorm 1", [0.6, -0.8]),
        ("clipnorm 9", [3, -4]),
        ("nan_to_num", [3, -4]),
    ],
)
def test_an_action_changes_one_branch_and_all_that_is_upstream(action, after, write, gradtrace):
    write(SCRIPT)
    result = gradtrace(f"grads train.py --edit 'x via a: {action}' --json")
    (edit,) = result.json["edits"]
    assert (edit["before"]["values"], edit["after"]["values"]) == ([3, -4], pytest.approx(after))
    assert gradient_of(result, "w") == pytest.approx([10 * (value + 2) for value in after])
    assert gradient_of(result, "a") == [1, 1]


def test_the_other_edge_of_an_add_is_left_alone(write, gradtrace):
    write(SCRIPT)
    result = gradtrace("grads train.py --edit 'a via loss: scale 5' --json")
    assert (gradient_of(result, "a"), gradient_of(result, "b")) == ([5, 5], [1, 1])


def test_edits_of_one_edge_apply_in_order(write, gradtrace):
    write(SCRIPT)
    result = gradtrace("grads train.py --edit 'x via b: scale 10' --edit 'x via train.py:5: clip 6' --json")
    assert gradient_of(result, "x") == [9, 2]


@pytest.mark.parametrize(
    "command",
    ["leaves", "ancestry --from w", "fanin", "grads", "paths --from w", "paths --from x --by edge", "flow --from w"],
)
def test_every_command_shows_before_and_after_once(command, write, gradtrace):
    write(SCRIPT)
    table = gradtrace(f"{command} train.py --edit 'x via a: reverse'").out
    (line,) = [line for line in table.splitlines() if line.startswith("x via a: reverse")]
    assert line.split()[-4:] == ["[3,", "-4]", "[-3,", "4]"]


def test_a_module_is_edited_at_each_of_its_calls(write, gradtrace):
    write("""
        import torch
        model = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Tanh())
        x = torch.zeros((), requires_grad=True)
        loss = model(x) + 2 * model(x) + 7 * x
        loss.backward()
    """)
    assert gradient_of(gradtrace("grads train.py --edit 'x via model[1]: reverse' --json"), "x") == [4]


def test_a_loss_term_stands_for_the_use_that_leads_to_it(sample, gradtrace):
    sample("multi_task.py")
    edited = gradtrace("grads multi_task.py --of features --edit 'features via risk_loss: zero' --json")
    alone = gradtrace("grads multi_task.py --of features --to price_loss --json")
    assert edited.json["tensors"][0]["grad"]["norm"] == pytest.approx(alone.json["tensors"][0]["grad"]["norm"])


def test_nan_to_num_rescues_the_other_branch(write, gradtrace):
    write("""
        import torch
        x = torch.tensor([0.0, 4.0], requires_grad=True)
        a = x.sqrt() * torch.tensor([0.0, 1.0])
        b = 2 * x
        loss = (a + b).sum()
        loss.backward()
    """)
    assert gradtrace("paths train.py --from x --json").json["total"]["values"] == ["nan", 2.25]
    answer = gradtrace("paths train.py --from x --edit 'x via a: nan_to_num' --json").json
    assert [row["grad"]["values"] for row in answer["rows"]] == [[2, 2], [0, 0.25]]
    assert answer["total"]["values"] == [2, 2.25]


def test_clipping_an_edge_that_several_paths_share_is_the_adjustment(write, gradtrace):
    write(SCRIPT)
    answer = gradtrace("paths train.py --from w --edit 'w via x: clip 10' --json").json
    assert [row["grad"]["values"] for row in answer["rows"]] == [[30, -40], [20, 20]]
    assert (answer["adjustment"]["values"], answer["total"]["values"]) == ([-40, 10], [10, -10])


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        ("a via b: zero", "has nothing to change"),
        ("x via nope: zero", "Nothing is called 'nope'"),
        ("x via a", "not of the form"),
        ("x via a: double", "no action 'double'"),
        ("x via a: scale", "takes one number"),
        ("x via a: zero 1", "takes no number"),
        ("x via a: clip -1", "not negative"),
        ("x via a: scale nan", "finite"),
    ],
)
def test_a_bad_edit_is_an_error_that_names_the_cause(edit, said, write, gradtrace):
    write(SCRIPT)
    result = gradtrace("grads", "train.py", "--edit", edit)
    assert (result.code, result.out) == (2, "") and said in " ".join(result.err.split())
