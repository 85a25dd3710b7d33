"""What `watch` and the probes share in order to measure."""

import importlib.util

import pytest
import torch

from gradtrace_cli.numerics.transfers import Deliveries
from gradtrace_cli.numerics.units import highest_by_unit, unsaturated_by_unit
from gradtrace_cli.numerics.updates import StepSamples, effects_of
from gradtrace_cli.torch_compat import training


def test_each_result_is_delivered_once_to_its_own_taker():
    deliveries, first, second = Deliveries(), [], []
    deliveries.add(torch.tensor([1.0, 2.0]), first.append)
    deliveries.add(torch.tensor(3), second.append)
    assert first == second == []
    deliveries.deliver()
    deliveries.deliver()
    assert ([found.tolist() for found in first], [found.tolist() for found in second]) == ([[1, 2]], [3])


@pytest.mark.parametrize(
    ("shape", "has_channels_first", "units"), [((2, 3, 5), False, 5), ((2, 3, 5), True, 3), ((2, 3, 4, 5), False, 3)]
)
def test_units_are_features_or_channels(shape, has_channels_first, units):
    assert highest_by_unit(torch.ones(shape), has_channels_first).tolist() == [1] * units
    assert unsaturated_by_unit(torch.ones(shape), has_channels_first).tolist() == [0] * units


def test_a_steps_effect_is_of_the_elements_that_had_a_gradient():
    sparse = StepSamples(*torch.tensor([[3.0, 3.0, 100.0], [3.0, 5.0, 0.0], [2.0, -2.0, 0.0]]))
    single = StepSamples(*torch.tensor([[1.0], [0.5], [4.0]]))
    assert effects_of([sparse, single, sparse]) == [
        pytest.approx((2, 3, 2**0.5, 0.5)),
        (4, 1, 0.5, 1),
        pytest.approx((2, 3, 2**0.5, 0.5)),
    ]


def test_the_private_shortcuts_have_public_stand_ins(monkeypatch):
    spec = importlib.util.spec_from_file_location("training_afresh", training.__file__)
    afresh = importlib.util.module_from_spec(spec)
    with monkeypatch.context() as patched:
        patched.setattr("gradtrace_cli.torch_compat.features.FEATURES", [])
        patched.delattr(torch, "_foreach_norm")
        patched.delattr(torch, "_foreach_sub_")
        patched.delattr(torch._C, "_set_grad_enabled")
        spec.loader.exec_module(afresh)
    tensors, scaler = [torch.tensor([4.0, 5.0]), torch.tensor([3.0])], torch.amp.GradScaler("cpu", init_scale=8)
    afresh.subtract_each(tensors, [torch.ones(2), torch.ones(1)])
    assert [norm.item() for norm in afresh.norms_of(tensors, 2, dtype=torch.float64)] == [5, 2]
    with torch.enable_grad():
        afresh.set_grad_enabled(False)
        assert not torch.is_grad_enabled()
    del scaler._scale
    scaler.get_scale = lambda: 8.0
    assert afresh.scale_of(scaler).item() == 8
