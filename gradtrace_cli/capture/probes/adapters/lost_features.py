"""Reports what gradtrace needed during a run and this version of torch does not have."""

from __future__ import annotations

from collections.abc import Iterator

from gradtrace_cli.capture.events import CheckedCall
from gradtrace_cli.capture.session import Probe
from gradtrace_cli.model.experiments import Unchecked
from gradtrace_cli.torch_compat.features import lost_features, remarks_on_lost_features


class LostFeatures(Probe):
    """A probe that marks as unchecked each kind of finding that depends on a lost feature."""

    def after_backward(self, checked: CheckedCall) -> Iterator[Unchecked]:
        remarks = checked.seen.trace.remarks
        remarks += [remark for remark in remarks_on_lost_features() if remark not in remarks]
        for feature in lost_features():
            for kind in feature.kinds:
                yield Unchecked(kind, feature.loss)
