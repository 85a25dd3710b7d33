"""Scripts that each show the root cause of one public bug report. tests/cases/README.md says more."""

import json
from pathlib import Path

import pytest

pytestmark = pytest.mark.filterwarnings("ignore")

FOLDER = Path(__file__).parents[1] / "cases"
CASES = json.loads((FOLDER / "cases.json").read_text())
FAULTY = [case for case in CASES if case["kind"] != "healthy"]

# Each does to the source what the finding's fix says.
MENDS = {
    "pose_regression.py": [
        (
            "torch.tensor([\n        [c, -s],\n        [s, c],",
            "torch.stack([\n        torch.stack([c, -s]),\n        torch.stack([s, c]),",
        )
    ],
    "multiview_screening.py": [
        ("torch.tensor(np.mean(probs.detach().numpy(), axis=1), requires_grad=True)", "probs.mean(1)")
    ],
    "emoji_classifier.py": [("scores.data", "scores")],
    "cooling_curve.py": [("math.exp", "torch.exp")],
    "hair_matting.py": [("logits.argmax(dim=1).float()", "logits.softmax(dim=1)[:, 1]")],
    "visual_qa_finetune.py": [("    @torch.no_grad()\n", "")],
    "saliency_map.py": [("with torch.inference_mode():", "if True:")],
    "dynamic_graph_conv.py": [("nn.Parameter(self.evolve(weight, weight))", "self.evolve(weight, weight)")],
    "patch_encoder.py": [("use_reentrant=True", "use_reentrant=False")],
    "low_precision_linear.py": [("@ x, None", "@ x, grad.sum(0)")],
    "spectrum_gan.py": [("D(fake.detach()), ones", "D(fake), ones")],
    "wasserstein_critic.py": [("retain_graph=True", "create_graph=True")],
    "four_bit_regressor.py": [
        ("torch.round(self.weight / self.step)", "(z := self.weight / self.step) + (z.round() - z).detach()")
    ],
    "population_density.py": [("F.relu(out)", "F.softplus(out)")],
    "click_rate.py": [("standardise(price_tower(price))", "price_tower(price)")],
    "edge_sharpening.py": [("gy ** 2)", "gy ** 2 + 1e-8)")],
    "point_normals.py": [("keepdim=True)", "keepdim=True).clamp_min(1e-8)")],
    "loudness_curve.py": [("log10(level)", "log10(level.clamp_min(1e-8))")],
    "camera_adaptation.py": [("torch.log(p)", "torch.log(p.clamp_min(1e-8))")],
    "defect_detector.py": [("(1 - p_true) **", "(1 - p_true).clamp_min(1e-8) **")],
    "demand_forecast.py": [("var.sqrt() + 1e-5", "(var + 1e-8).sqrt()")],
    "memory_retrieval.py": [("q @ k.T", "q.float() @ k.float().T")],
    "box_head.py": [("F.relu(self.tower(feats))", "self.refine(F.relu(self.tower(feats)))")],
    "review_sentiment.py": [("padding_idx=0", "padding_idx=0, freeze=False")],
    "expert_router.py": [("torch.zeros(dim, n)).to(dtype)", "torch.zeros(dim, n).to(dtype))")],
    "digits_from_scratch.py": [
        ("torch.randn(64, 10, requires_grad=True) * 0.05", "(torch.randn(64, 10) * 0.05).requires_grad_()")
    ],
    "house_prices.py": [
        (
            "[nn.Linear(a, b) for a, b in zip(sizes, sizes[1:])]",
            "nn.ModuleList(nn.Linear(a, b) for a, b in zip(sizes, sizes[1:]))",
        )
    ],
    "store_finetune.py": [("base.parameters()", "model.parameters()")],
    "vessel_resnet.py": [("y += x", "y = y + x")],
    "char_language_model.py": [("embed(x), hidden)", "embed(x), hidden.detach())")],
    "ring_sampler.py": [("netD(samples).pow", "netD(samples.detach()).pow")],
    "pixel_offsets.py": [("self.bias.round()", "self.bias + (self.bias.round() - self.bias).detach()")],
    "sparse_codes.py": [("code.detach()", "code")],
    "assay_multitask.py": [("- assays)", "- assays.nan_to_num())")],
    "cold_start_recommender.py": [
        (
            "model.load_state_dict(fast)\n    return model(query_x)",
            "return torch.func.functional_call(model, fast, query_x)",
        )
    ],
    "wine_quality.py": [("loss * len(xb)", "loss.item() * len(xb)")],
}


def file_of(case):
    return case["file"]


def blamed(result):
    return [(finding["kind"], finding["line"]) for finding in result.json["findings"]]


@pytest.mark.parametrize("case", CASES, ids=file_of)
@pytest.mark.slow
def test_check_blames_a_right_line_and_nothing_else(gradtrace, case):
    result = gradtrace("check", FOLDER / case["file"], "--json")
    if case["kind"] == "healthy":
        assert (blamed(result), result.code) == ([], 0)
    else:
        assert set(blamed(result)) <= {(case["kind"], line) for line in case["lines"]}
        assert (len(blamed(result)), result.code) == (case.get("findings", 1), 1)


@pytest.mark.parametrize("case", [case for case in FAULTY if case["tensor"]], ids=file_of)
@pytest.mark.slow
def test_why_gives_the_same_line_for_the_tensor_that_a_user_would_ask_about(gradtrace, case):
    result = gradtrace("why", FOLDER / case["file"], "--of", case["tensor"], "--json")
    assert blamed(result) in [[(case["kind"], line)] for line in case["lines"]]
    assert result.code == 1


# The others have a corrected twin among the healthy cases.
@pytest.mark.parametrize("case", [case for case in FAULTY if case["file"] in MENDS], ids=file_of)
@pytest.mark.slow
def test_the_suggested_fix_makes_the_script_clean(gradtrace, write, case):
    source = (FOLDER / case["file"]).read_text()
    for faulty, mended in MENDS[case["file"]]:
        assert faulty in source
        source = source.replace(faulty, mended)
    write(source)
    result = gradtrace("check train.py --json")
    assert (blamed(result), result.code) == ([], 0)
