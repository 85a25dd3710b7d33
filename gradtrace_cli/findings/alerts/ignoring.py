"""`--ignore KIND[:NAME]`: alerts that the user has accepted."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from gradtrace_cli.findings.alerts.detector import MOST_FIRST, listed
from gradtrace_cli.findings.kinds import Ignore, parse_ignore
from gradtrace_cli.model.history import ALERT_KINDS, Alert
from gradtrace_cli.names.matching import Matcher

Ignores = Sequence[Ignore]


def parse_ignores(texts: Iterable[str]) -> Ignores:
    return [parse_ignore(text, ALERT_KINDS) for text in texts]


def with_ignores(alerts: Sequence[Alert], ignores: Ignores, parameters: Sequence[str]) -> list[Alert]:
    """What is ignored is marked, so that it is still said. A name is of a parameter, a module or a term of the loss."""
    kept = []
    for alert in alerts:
        patterns = [name for kind, name in ignores if kind == alert.kind and not alert.ignored]
        if patterns and (None in patterns or alert.term in patterns):
            kept.append(replace(alert, ignored=True))
        else:
            accepted = {
                name for one in filter(None, patterns) for name in Matcher().select_for_certain(one, parameters)
            }
            kept.append(_without(alert, accepted))
    return kept


def _without(alert: Alert, accepted: set[str]) -> Alert:
    """It stays an alert for any parameter that is not accepted."""
    names = alert.affected or alert.first[:1]
    rest = [name for name in names if name not in accepted]
    if len(rest) == len(names):
        return alert
    if not rest:
        return replace(alert, ignored=True)
    message = f"{alert.message} You have ignored some of these parameters, but not {listed(rest, 1)}."
    return replace(alert, first=rest[:MOST_FIRST], affected=rest, message=message)
