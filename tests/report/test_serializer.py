"""JSON, CSV and a plain table come from an answer's type alone."""

import json
import math
from array import array
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Annotated

import pytest

from gradtrace_cli.model.trace import Grad, Location, Trace
from gradtrace_cli.queries.common.describe import TensorInfo
from gradtrace_cli.queries.printing import CsvOnly, Flat, Hidden, Joined, PathCount, Printed, Renamed, Rows, UnlessNone
from gradtrace_cli.queries.question import Answer
from gradtrace_cli.report.base import Report

LINE = Location("train.py", 7, "forward", "h = 2 * x")
STEP = TensorInfo("mul", "h", None, LINE, "n3", "h", (2, 3), None)
MINUS_TWO = Grad(2.0, (), packed=array("d", [-2.0]).tobytes())


def report(kind, *values):
    return Report(kind(Trace(), [], *values))


def own_keys(shown):
    schema, *own, edits, remarks = json.loads(shown.to_json()).items()
    assert (schema, edits, remarks) == (("schema", 1), ("edits", []), ("remarks", []))
    return dict(own)


@dataclass
class Use:
    step: Flat[TensorInfo]
    grad: Grad | None
    paths: PathCount


@dataclass
class Uses(Answer):
    rows: list[Use]


def test_a_step_a_gradient_and_a_path_count_describe_themselves():
    shown = report(Uses, [Use(STEP, MINUS_TWO, 2**70), Use(STEP, None, 0)])
    step = {"op": "mul", "name": "h", "module": None, "file": "train.py", "line": 7, "id": "n3", "label": "h"}
    grad = {"norm": 2.0, "shape": [], "values": [-2.0]}
    expected = {**step, "shape": [2, 3], "library": None, "grad": grad, "paths": "1180591620717411303424"}
    assert list(own_keys(shown)["rows"][0].items()) == list(expected.items())
    assert shown.to_csv().splitlines() == [
        "op,name,module,file,line,id,label,shape,library,norm,value,paths",
        "mul,h,,train.py,7,n3,h,2x3,,2.0,-2.0,1180591620717411303424",
        "mul,h,,train.py,7,n3,h,2x3,,,,0",
    ]


def test_a_csv_with_no_rows_has_its_header():
    assert report(Uses, []).to_csv() == "op,name,module,file,line,id,label,shape,library,norm,value,paths\n"


@dataclass
class Base:
    last: int
    moved: int


@dataclass
class Marked(Base):
    moved: int
    kind: Annotated[str, Renamed("class")]
    secret: Hidden[object]
    at: Flat[Location | None]
    maybe: UnlessNone[int | None]
    words: CsvOnly[Annotated[list[str], Joined("; ")]]

    @property
    def twice(self) -> Printed[int]:
        return 2 * self.last

    @property
    def unmarked(self) -> int:
        return 0


@dataclass
class TwoLists(Answer):
    first: Rows[list[Marked]]
    second: Rows[list[Marked]]


def test_marks_rename_hide_flatten_and_order_the_keys():
    bare, full = Marked(1, 2, "A", object(), None, None, []), Marked(3, 4, "=B", object(), LINE, 5, ["x", "y"])
    shown = report(TwoLists, [full], [bare])
    keys = own_keys(shown)
    assert (
        json.dumps(keys["second"]) == '[{"moved": 2, "class": "A", "file": null, "line": null, "twice": 2, "last": 1}]'
    )
    assert (keys["first"][0]["maybe"], keys["first"][0]["line"]) == (5, 7)
    assert shown.to_csv() == "moved,class,file,line,maybe,words,twice,last\n4,'=B,train.py,7,5,x; y,6,3\n2,A,,,,,2,1\n"


class Colour(Enum):
    RED = "red"


@dataclass
class Values(Answer):
    colour: Colour
    file: Path
    norm: float
    by_name: dict[str, tuple[float, ...]]

    columns = ("norm", "colour")


def test_an_answer_without_rows_is_one_line_and_its_json_is_strict():
    shown = report(Values, Colour.RED, Path("a.gtrace"), -math.inf, {"w": (math.nan, 0.5)})
    assert own_keys(shown) == {"colour": "red", "file": "a.gtrace", "norm": "-inf", "by_name": {"w": ["nan", 0.5]}}
    assert shown.to_csv() == "norm,colour\n-inf,red\n"


def test_what_cannot_be_printed_says_how_to_mend_it():
    with pytest.raises(TypeError, match=r"A complex cannot be printed.*Hidden"):
        report(Values, Colour.RED, Path(), 1j, {}).to_json()


@dataclass
class Size:
    name: str
    norm: float | None


@dataclass
class Sizes(Answer):
    rows: list[Size]


def test_the_plain_table_rounds_aligns_and_counts_what_it_leaves_out():
    shown = report(Sizes, [Size("weight", 1234.5678), Size("bias", None), Size("gain", 1.0)])
    shown.limit = 2
    header, _, *rows = str(shown).splitlines()
    assert [header, *rows] == [
        "name    norm",
        "weight  1235",
        "bias       -",
        "1 more rows not shown; --all shows them.",
    ]
