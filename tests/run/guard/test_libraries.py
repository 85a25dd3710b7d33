"""Real training libraries under the guard: a finished run survives, and no tracker or hub hears of the diagnosis."""

import http.server
import os
import subprocess
import sys
import threading

import pytest
from disk import snapshot
from training import training

pytestmark = pytest.mark.slow

TRAINER = """
import torch
from transformers import Trainer, TrainingArguments
class Model(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(x).squeeze(-1) - labels).square().mean()}
data = [{"x": x, "labels": x.sum()} for x in torch.randn(64, 8)]
settings = dict(per_device_train_batch_size=16, save_strategy="epoch", save_total_limit=2, use_cpu=True)
trainer = Trainer(Model(8, 1), TrainingArguments("out", learning_rate=0.05, **settings, MORE), train_dataset=data)
trainer.train()
"""
LIGHTNING = """
import lightning, torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)
    def training_step(self, batch, index):
        self.log("loss", loss := (self.layer(batch) - batch.sum(1, True)).square().mean())
        return loss
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)
loggers = [kind("logs", kind.__name__, version="run") for kind in (CSVLogger, TensorBoardLogger)]
trainer = lightning.Trainer(max_epochs=6, log_every_n_steps=1, logger=loggers, accelerator="cpu")
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(64, 8), 16))
"""


@pytest.mark.parametrize(
    "source", [TRAINER.replace("MORE", "num_train_epochs=6"), LIGHTNING], ids=["Trainer", "Lightning"]
)
def test_a_finished_run_survives(source, write, gradtrace_process):
    subprocess.run([sys.executable, write(source)], check=True, capture_output=True)
    before = snapshot()
    result = gradtrace_process("check train.py")
    assert (result.code, "were diverted" in result.err, snapshot()) == (0, True, before), result.err


def test_datasets_saves_loads_and_caches(write, gradtrace_process, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    body = """
        import datasets
        open("rows.csv", "w").write("v\\n1\\n2\\n")
        rows = datasets.Dataset.from_csv("rows.csv").map(lambda row: {"w": 2 * row["v"]})
        rows.save_to_disk("prepared")
        assert list(datasets.load_from_disk("prepared").map(lambda row: {"w": 2 * row["w"]})["w"]) == [4, 8]
    """
    write(training(body))
    result = gradtrace_process("leaves train.py")
    assert (result.code, os.listdir()) == (0, ["train.py"]), result.err
    assert list((tmp_path / "hub" / "datasets").rglob("*.arrow"))


@pytest.fixture
def server(monkeypatch):
    """Stands for every tracker and for the hub, on this machine. Gives its address and the requests that it got."""
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            requests.append(f"{self.command} {self.path}")
            self.send_error(404)

        do_GET = do_HEAD = do_POST = do_PUT = answer

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        threading.Thread(target=served.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{served.server_port}"
        for name in ("HF_ENDPOINT", "WANDB_BASE_URL", "MLFLOW_TRACKING_URI"):
            monkeypatch.setenv(name, address)
        monkeypatch.setenv("COMET_URL_OVERRIDE", f"{address}/clientlib/")
        for name in ("HF_TOKEN", "WANDB_API_KEY", "COMET_API_KEY"):
            monkeypatch.setenv(name, "x" * 40)
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        monkeypatch.setenv("COMET_ERROR_TRACKING_ENABLE", "false")
        yield address, requests
        served.shutdown()


TRACKERS = {
    "wandb": "import wandb\nwandb.login()\nrun = wandb.init(project='p', mode='online')\nrun.log({'a': 1})",
    "MLflow": (
        "import mlflow\nmlflow.set_tracking_uri(ADDRESS)\nmlflow.set_experiment('e')\nmlflow.log_metric('a', 1)\n"
        "mlflow.MlflowClient(ADDRESS).create_experiment('f')"
    ),
    "Comet": "from comet_ml import Experiment, start\nstart(online=True).log_metric('a', 1)\nExperiment().end()",
    "pushes to the hub": (
        "import huggingface_hub, transformers\nrepository = huggingface_hub.create_repo('me/model').repo_id\n"
        "huggingface_hub.HfApi().upload_folder(repo_id=repository, folder_path='.')\n"
        "transformers.GPT2Config().push_to_hub(repository)\n"
        + TRAINER.replace("MORE", "num_train_epochs=1, push_to_hub=True")
        + "trainer.push_to_hub()"
    ),
}


@pytest.mark.parametrize("name", TRACKERS)
@pytest.mark.parametrize("options", ["", "--write"])
def test_a_tracker_is_off(name, options, server, write, gradtrace_process):
    address, requests = server
    write(training(TRACKERS[name].replace("ADDRESS", repr(address))))
    result = gradtrace_process(f"leaves train.py --step 6 {options}")
    assert (result.code, requests) == (0, []), result.err
    assert f"not logged as an experiment: {name}." in result.err
    assert options or os.listdir() == ["train.py"]
