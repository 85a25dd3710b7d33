import pytest
import torch

import gradtrace_cli as gt

transformers = pytest.importorskip("transformers")


@pytest.mark.pretrained
@pytest.mark.slow
def test_gpt2_adds_up():
    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    ids = torch.tensor([[464, 31312, 286, 262, 2994, 15623]])
    embedded = model.transformer.wte(ids).detach().requires_grad_()
    (expected,) = torch.autograd.grad(model(inputs_embeds=embedded, labels=ids).loss, embedded)
    with gt.trace(model) as traced:
        loss = model(inputs_embeds=embedded, labels=ids).loss

    top = traced.paths("embedded", top=4)
    assert top.path_count == 2**48 and top.total.norm == pytest.approx(expected.norm().item())
    assert sum(part.share for part in (*top.rows, top.remainder)) == pytest.approx(1, abs=1e-3)
    assert len({row.label for row in top.rows}) == 4 and all(
        ".mlp" in row.label or ".attn" in row.label for row in top.rows
    )

    shares = {row.module: row.share for row in traced.flow("embedded").modules}
    via = traced.paths("embedded", via=["transformer.h.5.mlp"], top=0)
    assert shares["transformer.h.5.mlp"] == pytest.approx(via.selected.share, abs=1e-3)
    assert shares["lm_head"] == pytest.approx(1, abs=1e-3)
    assert loss.requires_grad and not [note for note in via.remarks if note.startswith("Warning")]
