"""What is diverted, what is let through, and what happens when a write is refused."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from disk import snapshot
from plain_run import line_of
from training import training

from gradtrace_cli.run.guard import landlock, scratch

guarded = pytest.mark.skipif(not landlock.version(), reason="this system has no guard")

HARM = """
def harm(name="best.pt"):
    import shutil
    shutil.rmtree("out", ignore_errors=True)
    os.makedirs("out", exist_ok=True)
    torch.save(torch.ones(1), name)
    assert torch.load(name) == 1
"""
NATIVE_WRITE = """
import ctypes
library = ctypes.CDLL(None, use_errno=True)
def native_write(name):
    if library.creat(name.encode(), 0o644) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), name)
"""


@pytest.fixture(autouse=True)
def temp(tmp_path, monkeypatch):
    """The project lies under the temp folder, and its files are those of a finished run."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setattr(scratch, "_IN_MEMORY", ())
    Path("out").mkdir()
    for name in ("best.pt", "out/last.pt"):
        Path(name).write_text("trained")
    return tmp_path


@pytest.fixture
def no_guard(monkeypatch):
    monkeypatch.setattr(landlock, "version", lambda: 0)


def scratch_folders(temp):
    return list(temp.glob("gradtrace-scratch-*"))


LOADER = """
class Data(torch.utils.data.Dataset):
    __len__ = lambda self: 1
    __getitem__ = lambda self, index: harm("by_worker.pt") or torch.ones(1)
def load(method):
    list(torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context=method))
    assert torch.load("by_worker.pt") == 1 and os.listdir("out") == []
"""
MOMENTS = {
    "start": {"start": "harm()"},
    "step": {"each_step": "harm()"},
    "after the end": {"end": "try: pass\nfinally: harm()", "steps": 3},
    "atexit": {"start": "import atexit; atexit.register(harm)", "steps": 3},
    "thread": {"start": "import threading; thread = threading.Thread(target=harm); thread.start(); thread.join()"},
    "loader worker": {"start": f"{LOADER}load('fork')"},
    "link": {"start": "os.symlink('best.pt', 'latest.pt'); harm('latest.pt'); assert torch.load('best.pt') == 1"},
    "other folder": {"start": "os.makedirs('a/b'); os.chdir('a/b'); harm('../../best.pt')"},
}


@pytest.mark.parametrize("moment", MOMENTS)
def test_nothing_changes_whenever_the_script_writes(moment, write, gradtrace_forked, temp, no_guard):
    write(training(**MOMENTS[moment] | {"start": HARM + MOMENTS[moment].get("start", "")}))
    before = snapshot()
    result = gradtrace_forked("check train.py --json")
    assert (result.code, snapshot(), scratch_folders(temp)) == (0, before, []), result.err
    assert ("were diverted" in result.json["remarks"][-1]) if moment != "atexit" else not result.json["remarks"]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_worker_in_a_new_python_shares_the_diverting(method, write, gradtrace_process):
    main = f"if __name__ == '__main__':\n    load('{method}')\n    torch.ones(1, requires_grad=True).backward()"
    write(f"import os, torch\n{HARM}{LOADER}{main}")
    before = snapshot()
    result = gradtrace_process("leaves train.py")
    assert (result.code, snapshot(), result.err.count("\n")) == (0, before, 1), result.err


def test_one_line_says_what_was_diverted(write, gradtrace_forked):
    write(training(f"{HARM}harm()\nopen('train.py', 'r+').close()"))
    assert gradtrace_forked("leaves train.py").err == (
        "note: The script's changes to best.pt, out/last.pt were diverted to a scratch folder and dropped. "
        "`--write-to DIR` lets them through.\n"
    )


@pytest.mark.parametrize("named", ["tempfile.gettempdir()", "'/tmp'"])
def test_a_socket_can_be_made_in_a_temp_folder_that_is_named(named, write, gradtrace_forked):
    """multiprocessing does this from Python 3.13 on, for every DataLoader with workers."""
    body = f"import socket, tempfile; socket.socket(socket.AF_UNIX).bind(tempfile.mkdtemp(dir={named}) + '/socket')"
    write(training(body, steps=1))
    result = gradtrace_forked("leaves train.py")
    assert (result.code, result.err) == (0, "")


def test_temporary_files_are_real_and_go_with_the_run(write, gradtrace_forked, temp):
    (temp / "data").write_text("prepared")
    body = """
        import tempfile
        assert pathlib.Path(tempfile.gettempdir(), "data").read_text() == "prepared"
        name = os.path.join(tempfile.mkdtemp(), "f")
        assert os.system(f"echo made > {name} && mktemp") == 0 and open(name).read() == "made\\n"
        os.replace(name, "best.pt")
    """
    write(training(body))
    before = set(os.listdir(temp))
    result = gradtrace_forked("leaves train.py")
    assert (result.code, Path("best.pt").read_text()) == (0, "trained"), result.err
    assert {name for name in os.listdir(temp) if "torchinductor" not in name} == before | {"cache"}


def test_write_turns_the_diverting_off(write, gradtrace_forked):
    write(training(f"{HARM}harm()\nos.system('touch by_program')"))
    assert gradtrace_forked("leaves train.py --write").code == 0
    assert (os.listdir("out"), Path("by_program").exists()) == ([], True)


@pytest.mark.parametrize("version", [None, 1])
def test_write_to_lets_one_folder_through(version, write, gradtrace_forked, monkeypatch):
    if version and landlock.version():  # the first version refuses every move to another folder
        monkeypatch.setattr(landlock, "version", lambda: version)
    body = """
        assert not os.path.exists("data")
        os.makedirs("data/raw")
        open("part", "w").write("downloaded")
        os.replace("part", "data/raw/set")
        os.rename("data/raw/set", "data/set")
        harm("out/new.pt")
        harm()
        open("out/log", "w").close()
        os.symlink("../best.pt", "out/link")
        open("out/link", "w").close()
    """
    write(training(HARM + body.replace("\n        ", "\n")))
    result = gradtrace_forked("leaves train.py --write-to data --write-to out/ --write-to unused")
    assert result.code == 0, result.err
    assert sorted(map(str, Path().rglob("*"))) == [
        "best.pt",
        "data",
        "data/raw",
        "data/set",
        "out",
        "out/link",
        "out/log",
        "train.py",
    ]
    assert (Path("data/set").read_text(), Path("best.pt").read_text()) == ("downloaded", "trained")


@pytest.mark.parametrize("move", ["'out/last.pt', 'backup.pt'", "'out', 'old'"])
@pytest.mark.slow
def test_a_real_file_is_not_moved_into_the_scratch_folder(move, write, gradtrace_forked):
    write(training(f"os.rename({move})"))
    result = gradtrace_forked("leaves train.py --write-to out")
    assert (result.code, Path("out/last.pt").read_text()) == (2, "trained")
    assert "train.py:4: The script moves" in result.err


def test_write_to_a_file_is_an_error(write, gradtrace_forked, temp):
    write(training())
    result = gradtrace_forked("leaves train.py --write-to best.pt")
    assert (result.code, result.err) == (2, "error: --write-to takes a folder, and best.pt is a file.\n")
    assert scratch_folders(temp) == []


def test_caches_are_written_through_unless_they_hold_the_project(write, gradtrace_forked, monkeypatch, temp):
    caches = {"HF_HOME": "hf/hub", "TORCH_HOME": "torch/hub", "TRITON_CACHE_DIR": "triton", "HF_DATASETS_CACHE": "sets"}
    for variable, folder in caches.items():
        monkeypatch.setenv(variable, str(temp / folder.partition("/")[0]))
    monkeypatch.setenv("HF_HUB_CACHE", str(temp))
    write(training(f"{HARM}harm()\nfor cache in {list(caches.values())}: open(f'../{{cache}}/kept', 'w').close()"))
    before = snapshot()
    assert (gradtrace_forked("leaves train.py").code, snapshot()) == (0, before)
    assert all((temp / folder / "kept").exists() for folder in caches.values())


@pytest.mark.parametrize("chosen_by", ["the script", "a variable"])
@pytest.mark.slow
def test_a_cache_that_also_holds_runs_keeps_only_its_new_downloads(
    chosen_by, write, gradtrace_forked, monkeypatch, temp
):
    store = temp / "store"
    for name in ("runs/best.pt", "models--a--b/blobs/old"):
        (store / name).parent.mkdir(parents=True)
        (store / name).write_text("old")
    if chosen_by == "a variable":
        monkeypatch.setenv("HF_HUB_CACHE", str(store))
    body = f"""
        import contextlib, huggingface_hub
        store = pathlib.Path({str(store)!r})
        with contextlib.suppress(OSError):
            huggingface_hub.hf_hub_download("a/b", "f", cache_dir=store, local_files_only=True)
        for name in ("runs/best.pt", "runs/new.pt", "models--a--b/blobs/old", "models--a--b/blobs/new"):
            (store / name).write_text("new")
        torch.hub.set_dir(store)
        torch.hub.download_url_to_file((store / "runs/best.pt").as_uri(), store / "runs/fetched", progress=False)
    """
    write(training(body))
    result = gradtrace_forked("leaves train.py")
    kept = {path.name: path.read_text() for path in store.rglob("*") if path.is_file()}
    assert (result.code, kept) == (0, {"best.pt": "old", "old": "old", "new": "new", "fetched": "new"}), result.err
    assert "new.pt" in result.err and "models--" not in result.err


@pytest.mark.parametrize(
    "download",
    [
        "os.mkdir('part'); open('part/set', 'w').close(); os.rename('part', 'data')",
        "import shutil, tempfile; open((part := tempfile.mkdtemp()) + '/set', 'w').close(); shutil.move(part, 'data')",
        "os.system('mkdir -p data'); open('data/set', 'w').close()",
    ],
)
@pytest.mark.slow
def test_a_folder_of_write_to_can_be_made_in_any_way(download, write, gradtrace_forked):
    write(training(f"{download}\nassert os.listdir('data') == ['set']"))
    result = gradtrace_forked("leaves train.py --write-to data --write-to never/used")
    assert (result.code, result.err, os.listdir("data"), os.path.exists("never")) == (0, "", ["set"], False)


def test_without_a_guard_a_write_that_gets_round_the_stand_ins_is_refused(write, gradtrace_forked, no_guard):
    write(training("open.__wrapped__('best.pt', 'w')"))
    result = gradtrace_forked("leaves train.py")
    assert (result.code, Path("best.pt").read_text(), "train.py:4:" in result.err) == (2, "trained", True)


def test_a_folder_that_the_script_writes_into_is_the_newest(write, gradtrace_forked):
    Path("other").mkdir()
    os.utime("out", (0, 0))
    write(training("open('out/log', 'w').close()\nassert os.path.getmtime('out') >= os.path.getmtime('other')"))
    assert (gradtrace_forked("leaves train.py").code, os.path.getmtime("out")) == (0, 0)


@guarded
@pytest.mark.parametrize(
    "attempt",
    [
        "native_write('best.pt')",
        "os.mkdir('new'); native_write('new/best.pt')",
        "import subprocess; subprocess.run('rm best.pt', shell=True, check=True)",
        "import subprocess; subprocess.run(['rm', 'best.pt'], check=True, capture_output=True)",
        "os.system('mkdir new')\nopen('new/log', 'w')",
        "os.system('mkdir new')\ntorch.save(1, 'new/best.pt')",
        "import subprocess; subprocess.run(['mkdir', 'new'], capture_output=True)\nopen('new/log', 'w')",
    ],
)
def test_a_refused_write_is_our_stop_and_names_its_line(attempt, write, gradtrace_forked):
    path = write(training(NATIVE_WRITE + attempt))
    before = snapshot()
    result = gradtrace_forked("check train.py --json")
    error = result.json["error"]
    line = line_of(path, "raise OSError" if "native" in attempt else attempt.partition("\n")[0])
    assert (result.code, error["kind"], error["line"], snapshot()) == (2, "refused_write", line, before)
    assert "--write-to" in error["message"] and "Traceback" not in result.err


@guarded
@pytest.mark.parametrize(("options", "code"), [("", 0), ("--steps 8", 2)])
def test_after_a_refused_write_check_answers_if_it_saw_enough(options, code, write, gradtrace_forked):
    write(training(NATIVE_WRITE, "if step == 4: native_write('best.pt')"))
    result = gradtrace_forked(f"check train.py {options}")
    assert (result.code, "No findings in 4 backward calls" in result.out) == (code, code == 0)
    assert result.err.count("--write-to") == 1


@guarded
@pytest.mark.parametrize(
    "fault",
    [
        "raise PermissionError('not for you')",
        "os.mkdir('new'); open('new/missing')",
        "import subprocess; subprocess.run(['false'], check=True)",
        "os.system('rm best.pt'); 1 / 0",
        "raise RuntimeError('403 Permission denied on bucket ckpts')",
        "import sqlite3; sqlite3.connect('no/folder.db')",
        "import subprocess; subprocess.run(['./best.pt'])",
        "os.system('touch note')\nimport subprocess; subprocess.run(['false'], check=True)",
    ],
)
def test_the_scripts_own_errors_stay_its_own(fault, write, gradtrace_forked):
    write(training(end=fault, steps=3))
    result = gradtrace_forked("check train.py --json")
    assert (result.code, result.json["error"]["kind"]) == (3, "crash")


@guarded
def test_a_script_goes_on_after_a_program_was_refused(write, gradtrace_forked):
    write(training("assert os.waitstatus_to_exitcode(os.system('rm -r out best.pt; exit 7')) == 7"))
    before = snapshot()
    result = gradtrace_forked("check train.py")
    assert (result.code, snapshot()) == (0, before)
    assert "Permission denied" in result.err and "note: train.py:4: The program started here" in result.err


@pytest.mark.parametrize("start", ["os.system('rm best.pt')", "import subprocess; subprocess.run(['rm', 'best.pt'])"])
@pytest.mark.slow
def test_without_a_guard_a_program_needs_to_be_allowed(start, write, gradtrace_forked, no_guard):
    write(training(f"open('log', 'w').close(); {start}"))
    result = gradtrace_forked("leaves train.py")
    assert (result.code, Path("best.pt").exists()) == (2, True)
    assert "train.py:4:" in result.err and "--allow-programs" in result.err
    assert gradtrace_forked("leaves train.py --allow-programs").code == 0
    assert sorted(os.listdir()) == ["out", "train.py"]


def test_without_a_guard_a_library_may_start_a_program(write, gradtrace_forked, no_guard):
    write("import subprocess\nrevision = subprocess.check_output(['echo', 'abc'])", "site-packages/versions.py")
    write(training("sys.path.append('site-packages')\nimport versions\nassert versions.revision == b'abc\\n'"))
    assert gradtrace_forked("leaves train.py").code == 0


def test_a_python_that_the_script_starts_is_diverted_and_keeps_its_own_start_up(write, gradtrace_forked, no_guard):
    write("import builtins\nbuiltins.MARK = 'mine'", "custom/sitecustomize.py")
    write("import os\nopen('best.pt', 'w').write(MARK + os.environ['PYTHONPATH'])", "other.py")
    body = """
        import subprocess
        subprocess.run([sys.executable, "other.py"], env={"PYTHONPATH": "custom"}, check=True)
        assert open("best.pt").read() == "minecustom"
    """
    write(training(body))
    before = snapshot()
    result = gradtrace_forked("leaves train.py --allow-programs")
    assert (result.code, snapshot()) == (0, before), result.err


def with_room(monkeypatch, temp, room):
    """As if the disk had only this many bytes for the scratch folder."""

    def usage(_):
        used = sum(path.stat().st_size for folder in scratch_folders(temp) for path in folder.rglob("*.bin"))
        return SimpleNamespace(free=room - used)

    monkeypatch.setattr(shutil, "disk_usage", usage)


def test_the_scratch_folder_never_fills_the_disk(write, gradtrace_forked, monkeypatch, temp):
    with_room(monkeypatch, temp, 20_000_000)
    write(training("import time\nfor _ in range(400): open('log.bin', 'ab').write(b'x' * 10**6); time.sleep(0.01)"))
    result = gradtrace_forked("check train.py")
    assert (result.code, "would soon fill the disk" in result.err, scratch_folders(temp)) == (2, True, [])


def test_a_file_too_large_to_copy_is_refused(write, gradtrace_forked, monkeypatch, temp):
    with_room(monkeypatch, temp, 1_000_000)
    Path("set.bin").write_bytes(b"x" * 600_000)
    write(training("open('set.bin', 'r+b')"))
    result = gradtrace_forked("check train.py")
    assert (result.code, "train.py:4:" in result.err, "no room" in result.err) == (2, True, True)


def test_a_temp_folder_in_memory_is_not_used(monkeypatch, temp):
    monkeypatch.setattr(scratch, "_IN_MEMORY", ("tmpfs",))
    mounts = [SimpleNamespace(mountpoint=str(temp), fstype="tmpfs"), SimpleNamespace(mountpoint="/", fstype="ext4")]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    assert scratch.folder_on_disk(str(temp)) == os.path.realpath("/var/tmp")


def test_a_missing_temp_folder_is_named(write, gradtrace_forked, monkeypatch):
    write(training())
    monkeypatch.setenv("TMPDIR", "/no/such/folder")
    result = gradtrace_forked("leaves train.py")
    assert (result.code, result.err.startswith("error: The temp folder /no/such/folder does not exist.")) == (2, True)


@pytest.mark.slow
def test_after_a_kill_nothing_has_changed_and_the_next_run_cleans_up(write, gradtrace_forked, temp):
    write(training(f"{HARM}harm()\nprint(os.getpid(), flush=True)\nimport time; time.sleep(600)"), "stuck.py")
    write(training())
    before = snapshot()
    command = [sys.executable, "-m", "gradtrace_cli", "check", "stuck.py"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        child = psutil.Process(int(process.stderr.readline()))
        assert gradtrace_forked("leaves train.py").code == 0
        [in_use] = scratch_folders(temp)
        everyone = psutil.Process(process.pid).children()
        process.kill()
    while any(one.is_running() and one.status() != psutil.STATUS_ZOMBIE for one in (child, *everyone)):
        time.sleep(0.01)
    assert (snapshot(), in_use.exists()) == (before, True)
    assert (gradtrace_forked("leaves train.py").code, scratch_folders(temp)) == (0, [])


def test_a_running_job_keeps_its_folder(write, gradtrace_forked):
    job = "import pathlib, sys\nsys.stdin.read(1)\npathlib.Path('best.pt').write_text('later')"
    with subprocess.Popen([sys.executable, "-c", job], stdin=subprocess.PIPE) as process:
        body = f"""
            import time
            os.remove("out/last.pt")
            os.write({process.stdin.fileno()}, b".")
            while open("best.pt").read() != "later":
                time.sleep(0.01)
            open("best.pt", "w").write("barely trained")
        """
        write(training(body))
        assert gradtrace_forked("check train.py").code == 0
    assert (Path("best.pt").read_text(), Path("out/last.pt").read_text()) == ("later", "trained")
