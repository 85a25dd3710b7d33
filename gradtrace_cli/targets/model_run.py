"""Gives a bare model its inputs and runs its forward pass, as a script would have."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from gradtrace_cli.capture.probes.tracing.requested_names import RequestedNames
from gradtrace_cli.capture.records import tensors_in
from gradtrace_cli.capture.session import Session
from gradtrace_cli.model.errors import GradtraceError, TargetError
from gradtrace_cli.model.reporting import Remarks
from gradtrace_cli.source.positions import run_user_code
from gradtrace_cli.source.scope import Scope
from gradtrace_cli.targets.input_specs import parse_input
from gradtrace_cli.targets.inputs import InputMaker, Inputs
from gradtrace_cli.targets.model_files import Model
from gradtrace_cli.targets.options import RunOptions
from gradtrace_cli.targets.reduction import loss_of
from gradtrace_cli.targets.tracebacks import crash_of, users_frames
from gradtrace_cli.targets.weights import load_weights

_BAD_INPUT_WORDS = ("shape", "size", "dim", "channel", "dtype", "index", "expected", "allocate", "guard failed")


def run_model(model: Model, options: RunOptions, device: torch.device, session: Session) -> tuple[Tensor, Scope, str]:
    """Gives the loss, the variables that can be named, and a remark on how the loss was made."""
    module, remarks = model.module, session.forward.remarks
    with session.own_work():
        _prepare(model, options, device, remarks)
        inputs = _inputs(model, options, device, session)
        variables: dict[str, Any] = {**inputs.named, "model": module}
        _ensure_some_leaf(module, inputs, remarks)
        if (names := session.probe(RequestedNames)) is not None:
            names.see_scope(Scope(variables))
        torch.manual_seed(options.seed)  # the same dropout, however the model was built or loaded
    recurrent = device.type == "cuda" and any("weight_hh" in name for name, _ in module.named_parameters())
    if recurrent:
        remarks.add("cuDNN was switched off, because its recurrent layers have no backward in eval mode.")
    try:
        with torch.backends.cudnn.flags(enabled=False) if recurrent else nullcontext():
            output = run_user_code(module, *inputs.args.values(), **inputs.kwargs)
    except Exception as error:
        raise _failure(error, inputs, session) from None
    loss, remark = run_user_code(loss_of, output, options.reduce, options.seed)
    return loss, Scope({"loss": loss, **variables, "output": output}), remark


def _prepare(model: Model, options: RunOptions, device: torch.device, remarks: Remarks) -> None:
    """Gives the model the weights, the device and the mode that the options ask for."""
    if options.invocation.weights:
        load_weights(model.module, options.invocation.weights, remarks.add)
    model.module.to(device)
    if options.train is not None and model.fixed_mode:
        remarks.add("--train and --eval have no effect on this file, which keeps the mode it was saved in.")
    elif options.train is not None:
        model.module.train(options.train)


def _ensure_some_leaf(module: nn.Module, inputs: Inputs, remarks: Remarks) -> None:
    """If nothing required grad, there would be no graph."""
    floats = [value for value in inputs.named.values() if isinstance(value, Tensor) and value.is_floating_point()]
    if floats and not any(parameter.requires_grad for parameter in module.parameters()):
        remarks.add("The model has no trainable parameters, so its inputs were set to require grad.")
        for value in floats:
            value.requires_grad_(True)


def _inputs(model: Model, options: RunOptions, device: torch.device, session: Session) -> Inputs:
    maker = InputMaker(model.module, device, options.seed, session.forward.remarks.add)
    maker.keywords = list(model.stored_kwargs)
    # An export has its plain numbers and flags built in, and yet wants them passed.
    stored = {**dict(zip(maker.signature.names, model.stored_args or (), strict=False)), **model.stored_kwargs}
    maker.constants = {name: value for name, value in stored.items() if next(tensors_in(value), None) is None}
    if options.invocation.inputs:
        return maker.given([parse_input(text) for text in options.invocation.inputs])
    if model.stored_args is not None:
        inputs = maker.arranged([*((None, value) for value in model.stored_args), *model.stored_kwargs.items()])
        session.forward.remarks.add(f"The inputs are those stored in the file: {inputs}.")
    elif model.stored_shapes:
        inputs = maker.given(model.stored_shapes)
        session.forward.remarks.add(f"The inputs are random, in the shapes stored in the file: {inputs}.")
    else:
        inputs = maker.inferred()
    return inputs


def _failure(error: Exception, inputs: Inputs, session: Session) -> GradtraceError:
    reason = next((line.strip() for line in reversed(str(error).splitlines()) if line.strip()), type(error).__name__)
    about_tensors = isinstance(error, (RuntimeError, IndexError, AssertionError, ValueError))
    if not about_tensors or not any(word in reason.lower() for word in _BAD_INPUT_WORDS):
        return crash_of(error, session.forward.positions)
    frames = users_frames(error, session.forward.positions)
    place = f" at {session.forward.positions.code_of(frames[0]).location(frames[0].f_lineno)}" if frames else ""
    return TargetError(f"The model rejected the input {inputs}{place}: {reason}\nGive one that fits with --input.")
