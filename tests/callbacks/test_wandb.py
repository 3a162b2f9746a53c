"""W&B offline, and against a server on loopback."""

import json
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
import wandb
from helpers import SMALL, finish, rows, small_data, small_ppo, start, wait_for_rows
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import WandbLogger
from wandb_files import logged_records, logged_rows

from ppo_lightning import run_folder
from ppo_lightning.callbacks.wandb_logger import RunWandbLogger


class Accepting(BaseHTTPRequestHandler):
    """Answers every request with just enough for a run to start."""

    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        bucket = {
            "id": "x",
            "name": "x",
            "displayName": "x",
            "project": {"name": "p", "entity": {"name": "e"}},
        }
        body = json.dumps(
            {"data": {"viewer": {"entity": "e"}, "upsertBucket": {"bucket": bucket}}}
        ).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Accepting) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        server.variables = {
            "WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}",
            "WANDB_MODE": "online",
            "WANDB_API_KEY": "",
            "WANDB_FINISH_TIMEOUT": "2",
            "HOME": str(tmp_path),
        }
        yield server
        server.shutdown()  # or its thread would spin on the closed socket, beside every later test


def test_with_no_key_a_resumed_run_logs_offline_under_one_id(server):
    flags = [
        "--data.env_id=toy_envs:Counter-v0",
        "--data.info_keys=[success]",
        "--data.num_envs=4",
        "--run_dir=run",
    ]
    for steps in (128, 192):
        output = finish(
            start(
                "fit",
                *SMALL,
                *flags,
                "--resume=auto",
                f"--data.total_steps={steps}",
                **server.variables,
            )
        )
        assert "wandb sync" in output and "warn" not in output.lower()
    logged = logged_records("run")
    points = logged_rows("run")
    assert [point["env_steps"] for point in points] == [64, 128, 192]
    assert {key: points[-1][key] for key in rows("run")[-1]} == {
        k: float(v) for k, v in rows("run")[-1].items()
    }
    assert "info/success" in points[-1]
    runs = [record.run for record in logged if record.HasField("run")]
    assert len({run.run_id for run in runs}) == 1
    assert runs[-1].resume  # so that wandb sync appends it
    assert {"model", "data"} <= {item.key for item in runs[0].config.update}
    assert ("*", "env_steps") in {(r.metric.glob_name, r.metric.step_metric) for r in logged}


@pytest.mark.parametrize("when", ["at the start", "mid-run"])
def test_a_server_that_goes_down_does_not_stop_training(server, when):
    def stop():
        server.shutdown()
        server.server_close()

    variables = server.variables | {"WANDB_API_KEY": "k" * 40}
    flags = ["--data.total_steps=320", "--run_dir=run"]
    if when == "at the start":
        stop()
        variables["WANDB_INIT_TIMEOUT"] = "2"
    else:
        flags.append("--trainer.callbacks=user_parts.Slow")
    process = start("fit", *SMALL, *flags, **variables)
    if when == "mid-run":
        wait_for_rows(process, "run", 2)
        stop()
    assert ("logs offline" in finish(process)) == (when == "at the start")
    assert len(rows("run")) == 10


def test_each_row_arrives_once_though_signals_reach_the_run_and_the_service():
    command = ["fit", *SMALL, "--data.total_steps=384", "--run_dir=run", "--resume=auto"]
    command += ["--trainer.callbacks=user_parts.Slow"]
    variables = {"WANDB_MODE": "offline", "HOME": str(Path.cwd())}
    for count, number, to_service in ((3, signal.SIGTERM, True), (8, signal.SIGKILL, False)):
        process = start(*command, **variables)
        wait_for_rows(process, "run", count)
        services = psutil.Process(process.pid).children()
        for each in [*(services if to_service else ()), process]:
            each.send_signal(number)
        assert "Traceback" not in finish(process, 143 if to_service else -9)
        psutil.wait_procs(services, 3)
        if to_service:
            assert len(logged_rows("run")) == len(rows("run"))
    finish(start(*command, **variables))
    assert [row["env_steps"] for row in logged_rows("run")] == [*range(32, 385, 32)]


@pytest.fixture
def offline(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    wandb.teardown()
    yield
    wandb.teardown()


def logged_keys(records):
    items = (item for record in records for item in record.history.item)
    return {item.key or item.nested_key[0] for item in items}


def test_lightnings_logger_watches_the_networks_and_uploads_checkpoints(offline):
    Path("run").mkdir()
    logger, model = WandbLogger(save_dir="run", log_model=True), small_ppo()
    logger.watch(model, log="all", log_freq=1)
    trainer = Trainer(accelerator="cpu", **run_folder("run", logger=logger, report=False))
    trainer.fit(model, small_data())
    wandb.finish()
    records = logged_records("run")
    for kind in ("gradients", "parameters"):
        assert any(kind in key and "actor_output.weight" in key for key in logged_keys(records))
    artifacts = [record.artifact for record in records if record.HasField("artifact")]
    assert any(each.type == "model" and "best" in each.aliases for each in artifacts)


def test_the_scripts_own_run_gets_the_config_and_the_metrics_and_stays_open(offline):
    Path("mine").mkdir()
    own = wandb.init(dir="mine", config={"mine": 1})
    Trainer(**run_folder("run", report=False)).fit(small_ppo(), small_data())
    assert wandb.run is own and {"mine", "variant", "learning_rate"} <= set(own.config.keys())
    own.log({"afterwards": 1})
    own.finish()
    assert {"afterwards", "policy/kl"} <= logged_keys(logged_records("mine"))


def test_rows_that_wait_are_sent_in_order_before_anything_else(tmp_path, monkeypatch):
    run = Mock()
    monkeypatch.setattr(RunWandbLogger, "_start", lambda _: run)
    monkeypatch.setattr("ppo_lightning.callbacks.wandb_logger.SECONDS_BETWEEN_SENDING", 1e6)
    logger = RunWandbLogger(tmp_path)
    occasions = [
        lambda: logger.experiment.id,
        lambda: logger.after_save_checkpoint(Mock()),
        lambda: logger.finalize("failed"),
    ]
    logger.log_metrics({"time/elapsed": 0}, 0)
    for step, occasion in enumerate(occasions, 1):
        logger.log_metrics({"time/elapsed": step}, step)
        assert run.log.call_count == step
        occasion()
        assert [call.args[0]["env_steps"] for call in run.log.mock_calls] == [*range(step + 1)]
