"""Every probe. A command installs those that all traces need, and those whose evidence its rules need."""

from __future__ import annotations

from collections.abc import Collection

from gradtrace_cli.capture.probes.all_pairs import PairBroadcasts
from gradtrace_cli.capture.probes.build_sites import BuildSites
from gradtrace_cli.capture.probes.checkpoints import Checkpoints
from gradtrace_cli.capture.probes.cuda_guards import CudaGuards
from gradtrace_cli.capture.probes.custom_functions import BackwardReturns, BackwardTrials
from gradtrace_cli.capture.probes.cuts import Cuts
from gradtrace_cli.capture.probes.dispatch_modes import DispatchModes
from gradtrace_cli.capture.probes.eager import EagerCode
from gradtrace_cli.capture.probes.exported import ExportInsides
from gradtrace_cli.capture.probes.flags import TensorFlags
from gradtrace_cli.capture.probes.grad_account import GradAccount
from gradtrace_cli.capture.probes.idle_units import UnitActivity
from gradtrace_cli.capture.probes.leaks import Leaks
from gradtrace_cli.capture.probes.leaves import LeafStates
from gradtrace_cli.capture.probes.loss_forms import LossForms
from gradtrace_cli.capture.probes.loss_scaling import LossScaling
from gradtrace_cli.capture.probes.loss_values import LossValues
from gradtrace_cli.capture.probes.misuses import Misuses
from gradtrace_cli.capture.probes.modules import ModuleCalls
from gradtrace_cli.capture.probes.nonfinite import AllValues, RiskyValues
from gradtrace_cli.capture.probes.old_graphs import OldGraphs
from gradtrace_cli.capture.probes.optimizers import Optimizers
from gradtrace_cli.capture.probes.replicas import Replicas
from gradtrace_cli.capture.probes.saved_tensors import SavedTensors
from gradtrace_cli.capture.probes.storages import Storages
from gradtrace_cli.capture.probes.torchscript import TorchScriptInsides
from gradtrace_cli.capture.probes.updates import Updates
from gradtrace_cli.capture.probes.warning_lines import WarningLines
from gradtrace_cli.capture.probes.wrapped_calls import WrappedCalls
from gradtrace_cli.capture.probes.writes import Writes
from gradtrace_cli.capture.session import Probe

# Installed in this order. Checkpoints comes before WrappedCalls, since it keeps the unpatched Function.apply.
TRACE_PROBES: list[type[Probe]] = [
    Checkpoints,
    EagerCode,
    LossScaling,
    WrappedCalls,
    ModuleCalls,
    Replicas,
    CudaGuards,
    TorchScriptInsides,
    ExportInsides,
    Optimizers,
    TensorFlags,
    Cuts,
    SavedTensors,
    WarningLines,
    DispatchModes,
]
DETAIL_PROBES: list[type[Probe]] = [LossValues, Storages]
EVIDENCE_PROBES: list[type[Probe]] = [
    Writes,
    LeafStates,
    BuildSites,
    GradAccount,
    RiskyValues,
    AllValues,
    BackwardReturns,
    Misuses,
    OldGraphs,
    Updates,
    UnitActivity,
    PairBroadcasts,
    LossForms,
    BackwardTrials,
    Leaks,
]


def probes_for(needs: Collection[type], thorough: bool, detailed: bool = False) -> list[type[Probe]]:
    """Unless `thorough`, the costly ones are left out. A probe's subclass takes its place."""
    wanted = [probe for probe in EVIDENCE_PROBES if any(kind in needs for kind in probe.provides)]
    allowed = [probe for probe in wanted if thorough or not probe.costly]
    replaced = {base for probe in allowed for base in probe.__bases__}
    details = DETAIL_PROBES if detailed else []
    return [*TRACE_PROBES, *details, *(probe for probe in allowed if probe not in replaced)]
