"""Each way to write a file is diverted: the script reads back what it wrote, and the real files stay as they were."""

import os
import runpy
import sqlite3
import textwrap
from contextlib import closing
from pathlib import Path

import lmdb
import pytest
from disk import snapshot
from training import training

from gradtrace_cli.run.guard import landlock

# Each defines `save(folder, value)` and `load(folder)`.
WRITERS = {
    "torch.save": """
        save = lambda folder, value: torch.save(torch.tensor(value), f"{folder}/f.pt")
        def load(folder):
            assert torch.load(f"{folder}/f.pt", mmap=True) == torch.load(pathlib.Path(folder, "f.pt"))
            return torch.load(f"{folder}/f.pt").item()
    """,
    "torch.jit": """
        def save(folder, value):
            layer = torch.nn.Linear(1, 1)
            torch.nn.init.constant_(layer.bias, value)
            torch.jit.save(torch.jit.trace(layer, torch.ones(1)), f"{folder}/f.pt")
        load = lambda folder: torch.jit.load(f"{folder}/f.pt").bias.item()
    """,
    "a tensor in a file": """
        save = lambda folder, value: torch.from_file(f"{folder}/f", shared=True, size=1).fill_(value)
        load = lambda folder: torch.from_file(f"{folder}/f", size=1).item()
    """,
    "safetensors": """
        from safetensors.torch import load_file, save_file
        save = lambda folder, value: save_file({"w": torch.tensor(value)}, f"{folder}/f.safetensors")
        load = lambda folder: load_file(f"{folder}/f.safetensors")["w"].item()
    """,
    "a fast tokenizer": """
        from tokenizers import Tokenizer, models
        from transformers import PreTrainedTokenizerFast as Fast
        def save(folder, value):
            Fast(tokenizer_object=Tokenizer(models.WordLevel({"?": 0, "w": value}, "?"))).save_pretrained(folder)
        load = lambda folder: Fast.from_pretrained(folder).convert_tokens_to_ids("w")
    """,
    "numpy": """
        import numpy
        def save(folder, value):
            numpy.zeros(4).tofile(f"{folder}/f")
            numpy.memmap(f"{folder}/f", "float64", "r+")[1] = value
        load = lambda folder: numpy.fromfile(f"{folder}/f")[1]
    """,
    "numpy's text files": """
        import numpy
        save = lambda folder, value: numpy.savetxt(f"{folder}/f.txt", [value])
        load = lambda folder: numpy.loadtxt(f"{folder}/f.txt")
    """,
    "a subclass of FileIO": """
        import io
        class Raw(io.FileIO): pass
        save = lambda folder, value: Raw(f"{folder}/f", "w").write(bytes([value]))
        load = lambda folder: Raw(f"{folder}/f").read()[0]
    """,
    "sqlite": """
        import sqlite3
        def save(folder, value):
            connection = sqlite3.connect(f"{folder}/f.db")
            connection.execute("pragma journal_mode = wal")
            connection.execute("create table if not exists t(key primary key, value)")
            connection.execute("replace into t values (0, ?)", [value])
            connection.commit()
            connection.close()
        def load(folder):
            connection = sqlite3.connect(f"file:{folder}/f.db?mode=rw", uri=True)
            assert isinstance(connection, sqlite3.Connection)
            value = connection.execute("select value from t").fetchone()[0]
            connection.close()
            return value
    """,
    "TensorBoard": """
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
        from torch.utils.tensorboard import SummaryWriter
        def save(folder, value):
            with SummaryWriter(folder) as writer:
                writer.add_scalar("v", value)
        load = lambda folder: max(event.value for event in EventAccumulator(folder).Reload().Scalars("v"))
    """,
    "pyarrow": """
        import pyarrow, pyarrow.csv, pyarrow.feather, pyarrow.parquet as parquet
        def save(folder, value):
            table = pyarrow.table({"v": [value]})
            parquet.write_table(table, f"{folder}/f.parquet")
            parquet.write_to_dataset(table, f"{folder}/parts")
            pyarrow.feather.write_feather(table, f"{folder}/f.feather")
            pyarrow.csv.write_csv(table, f"{folder}/f.csv")
            with pyarrow.OSFile(f"{folder}/f.arrow", "wb") as sink, pyarrow.ipc.new_file(sink, table.schema) as writer:
                writer.write(table)
        def load(folder):
            table = parquet.read_table(f"{folder}/f.parquet")
            assert table == pyarrow.feather.read_table(f"{folder}/f.feather") == pyarrow.csv.read_csv(f"{folder}/f.csv")
            assert table == pyarrow.ipc.open_file(pyarrow.memory_map(f"{folder}/f.arrow")).read_all()
            parts = parquet.read_table(f"{folder}/parts")["v"].to_pylist()
            assert len(parts) == len(os.listdir(f"{folder}/parts")) and max(parts) == table["v"][0].as_py()
            return max(parts)
    """,
    "h5py": """
        import h5py
        def save(folder, value):
            with h5py.File(f"{folder}/f.h5", "a") as file:
                file.attrs["v"] = value
        def load(folder):
            with h5py.File(f"{folder}/f.h5") as file:
                return file.attrs["v"]
    """,
    "OpenCV": """
        import cv2, numpy
        save = lambda folder, value: cv2.imwrite(f"{folder}/f.png", numpy.full((2, 2), value, "uint8"))
        load = lambda folder: cv2.imread(f"{folder}/f.png")[0, 0, 0]
    """,
    "LMDB": """
        import lmdb
        def save(folder, value):
            with lmdb.open(f"{folder}/db") as environment, environment.begin(write=True) as transaction:
                transaction.put(b"v", bytes([value]))
        def load(folder):
            with lmdb.open(f"{folder}/db", readonly=True) as environment, environment.begin() as transaction:
                return transaction.get(b"v")[0]
    """,
    "archives and raw files": """
        import gzip, io, shelve, tarfile, zipfile
        def save(folder, value):
            with io.FileIO(f"{folder}/raw", "w") as raw, gzip.open(f"{folder}/f.gz", "wb") as packed:
                assert isinstance(raw, io.FileIO)
                raw.write(bytes([value])), packed.write(bytes([value]))
            with tarfile.open(f"{folder}/f.tar", "w") as tar, zipfile.ZipFile(f"{folder}/f.zip", "w") as archive:
                tar.add(f"{folder}/raw", "raw"), archive.write(f"{folder}/raw", "raw")
        def load(folder):
            with tarfile.open(f"{folder}/f.tar") as tar, gzip.open(f"{folder}/f.gz") as packed:
                [value] = {tar.extractfile("raw").read(), packed.read(), zipfile.ZipFile(f"{folder}/f.zip").read("raw")}
            return value[0]
    """,
}

USE = """
assert load("old") == 1
save("old", 2)
os.makedirs("new/deep")
save("new/deep", 3)
os.rename("new/deep", "link/moved")
assert (load("old"), load("real/moved"), os.listdir("new")) == (2, 3, [])
"""


SLOW_TO_IMPORT = ("a fast tokenizer", "TensorBoard")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW_TO_IMPORT)) for name in WRITERS]
)
@pytest.mark.parametrize("how", ["without the guard", pytest.param("imported by the script", marks=pytest.mark.slow)])
def test_a_writer_is_diverted(name, how, write, gradtrace_forked, gradtrace_process, monkeypatch):
    """Without the guard, a write that slipped through would show on the disk."""
    definitions = textwrap.dedent(WRITERS[name])
    for folder in ("old", "real"):
        os.mkdir(folder)
    os.symlink("real", "link")
    runpy.run_path(str(write(f"import os, pathlib, torch\n{definitions}\nsave('old', 1)")))
    write(training(definitions + USE))
    before = snapshot()
    monkeypatch.setattr(landlock, "version", lambda: 0)
    result = (gradtrace_forked if how == "without the guard" else gradtrace_process)("leaves train.py")
    assert (result.code, snapshot()) == (0, before), result.err
    assert result.err.count("were diverted") == 1


def test_a_module_that_the_script_writes_can_be_imported_and_no_bytecode_is_left(write, gradtrace_forked):
    write("VALUE = 1", "sibling.py")
    write(training("import sibling\nopen('made.py', 'w').write('VALUE = 2')\nimport made\nassert made.VALUE == 2"))
    before = snapshot()
    result = gradtrace_forked("leaves train.py")
    assert (result.code, snapshot()) == (0, before), result.err


SCRATCH_SIZE = """
def scratch_size():
    import tempfile
    scratch = pathlib.Path(os.path.realpath(tempfile.mkdtemp())).parents[1]
    return int(os.popen(f"du -sb {scratch}").read().split()[0])
"""


def test_reading_or_renaming_large_data_copies_nothing(write, gradtrace_forked):
    os.mkdir("data")
    with open("data/huge", "wb") as file:
        file.truncate(100 * 10**9)
    with closing(sqlite3.connect("data/rows.db")) as connection, connection:
        connection.execute("pragma journal_mode = wal")
        connection.execute("create table t as select zeroblob(3000000) as value")
    with lmdb.open("data/db") as environment, environment.begin(write=True) as transaction:
        transaction.put(b"v", bytes(3_000_000))
    body = """
        import lmdb, numpy, sqlite3
        os.rename("data", "moved")
        assert numpy.memmap("moved/huge", mode="r")[-1] == 0
        rows, other = sqlite3.connect("moved/rows.db"), sqlite3.connect("moved/rows.db")
        rows.row_factory = sqlite3.Row
        rows.create_function("twice", 1, lambda value: 2 * value)
        assert rows.execute("select length(value) as size from t").fetchone()["size"] == 3000000
        environment = lmdb.open("moved/db")
        assert len(environment.begin().get(b"v")) == 3000000
        assert scratch_size() < 1000000

        with rows:
            rows.executemany("insert into t values (twice(?))", ([value] for value in (4, 5)))
        assert rows.execute("select value from t where rowid = 3").fetchone()["value"] == 10
        assert other.execute("select count(*) from t").fetchone() == (3,)
        with environment.begin(write=True) as transaction:
            transaction.put(b"w", b"new")
        assert environment.begin().get(b"w") == b"new" and len(environment.begin().get(b"v")) == 3000000
        assert scratch_size() > 6000000

        with open("moved/huge", "r+b") as file:  # its holes take no room
            file.write(b"new")
        assert open("moved/huge", "rb").read(4) == b"new\\0" and os.path.getsize("moved/huge") == 100 * 10**9
    """
    write(training(SCRATCH_SIZE + textwrap.dedent(body)))

    def stamps():
        return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in Path().rglob("*")}

    before = stamps()
    result = gradtrace_forked("leaves train.py")
    assert (result.code, stamps()) == (0, before), result.err


@pytest.mark.slow
def test_a_database_that_another_job_is_writing_is_seen_whole_and_left_alone(write, gradtrace_process):
    with closing(sqlite3.connect("runs.db", isolation_level=None)) as job:
        job.executescript("pragma journal_mode = wal; create table t(value); insert into t values (1)")
        body = """
            import sqlite3
            for _ in range(2):
                with sqlite3.connect("runs.db") as connection:
                    connection.execute("insert into t values (2)")
                connection.close()
            assert sqlite3.connect("runs.db").execute("select sum(value) from t").fetchone() == (5,)
        """
        write(training(body))
        result = gradtrace_process("leaves train.py")
        assert result.code == 0, result.err
        assert job.execute("select * from t").fetchall() == [(1,)]
