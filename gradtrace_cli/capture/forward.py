"""All that probes have written down about the forward pass, from which a trace is built."""

from __future__ import annotations

import weakref

from torch import Tensor, nn
from torch.optim import Optimizer

from gradtrace_cli.capture.lineage import Lineage
from gradtrace_cli.capture.names import Bindings, Listeners
from gradtrace_cli.capture.records import Identity, ModuleCall, TensorRecord, TensorRecords, next_order
from gradtrace_cli.capture.storages import StorageRecords
from gradtrace_cli.model.evidence import Group, OptimizerFacts
from gradtrace_cli.model.reporting import Remarks
from gradtrace_cli.names.spelling import Variable
from gradtrace_cli.source.positions import CodePosition, Positions
from gradtrace_cli.torch_compat.shards import groups_of


class Forward:
    """The record that all probes of a session write in, and that each trace is built from."""

    def __init__(self, listeners: Listeners) -> None:
        self.positions = Positions()
        self.records = TensorRecords()
        self.bindings = Bindings(self.positions, self.records, listeners)
        self.lineage = Lineage(self.records)
        self.storages = StorageRecords()
        self.remarks = Remarks()
        self.backward_calls = 0
        self.calls: list[ModuleCall] = []  # since the last backward call
        self.models: list[nn.Module] = []  # named by the user, whether or not they run
        self.optimizers: weakref.WeakKeyDictionary[Optimizer, tuple[int, CodePosition]] = weakref.WeakKeyDictionary()
        self._optimizer_keys: tuple[int, dict[int, int]] | None = None  # with the number of optimizers that were alive
        self.retained: list[TensorRecord] = []  # the tensors with retain_grad()
        self.hooks_at_start = 0
        # About the names in the user's question
        self.requested: list[Variable] = []
        self.promoted: dict[TensorRecord, str] = {}  # made to require grad, each with the name that asked for it
        self.made_from_integers: dict[TensorRecord, list[Identity]] = {}

    def forget_names(self) -> None:
        self.calls.clear()
        self.bindings.recent.clear()

    def add_optimizer(self, optimizer: Optimizer, where: CodePosition) -> None:
        """Also before it gets another group, and before each of its steps."""
        self.optimizers.setdefault(optimizer, (next_order(), where))
        self._optimizer_keys = None

    def optimizer_keys(self) -> dict[int, int]:
        """By id of each parameter, the key of the first optimizer that has it."""
        if self._optimizer_keys is None or self._optimizer_keys[0] != len(self.optimizers):
            latest_first = reversed(list(self.optimizers.items()))
            keys = {id(parameter): key for found, (key, _) in latest_first for parameter in parameters_of(found)}
            self._optimizer_keys = len(self.optimizers), keys
        return self._optimizer_keys[1]

    def describe_optimizer(self, optimizer: Optimizer) -> OptimizerFacts:
        key, where = self.optimizers[optimizer]
        rates = [float(group.get("initial_lr", group.get("lr")) or 0) for group in optimizer.param_groups]
        groups = [
            Group([self.records.of(parameter).key for parameter in group], rates.count(rate) == 1)
            for group, rate in zip(groups_of(optimizer), rates, strict=True)
        ]
        return OptimizerFacts(key, where.site, groups)

    @property
    def optimized(self) -> list[Tensor]:
        return [parameter for optimizer in self.optimizers for parameter in parameters_of(optimizer)]


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in groups_of(optimizer) for parameter in group]
