"""DDP with two real processes on the CPU."""

import logging
import signal
import socket

import psutil
import pytest
import torch
from helpers import SMALL, assert_same_run, cli, finish, rows, start, wait_for_rows

RUN = [
    "fit",
    *SMALL,
    "--trainer.accelerator=cpu",
    "--trainer.strategy=ddp",
    "--model.policy_loss=AdaptiveKLLoss",
]
RUN += ["--model.transforms=[ScaleRewards]", "--trainer.callbacks=[user_parts.SaveEachRank]"]
SLOW = "--trainer.callbacks+=user_parts.Slow"
TWO = [*RUN, "--trainer.devices=2"]


def shared_weights(run):
    first, second = (torch.load(f"{run}/rank{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    assert not torch.equal(first["actions"], second["actions"])
    return first["weights"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def stop_and_resume(compile):
    """Returns the folder of the unbroken run, which the resumed one equals."""
    command = [*TWO, "--data.total_steps=640", f"--model.compile={compile}", "--resume=auto"]
    command += ["--trainer.callbacks+=user_parts.TracedOnly", "--model.agent.hidden_sizes=[8]"]
    broken, whole = f"broken-{compile}", f"whole-{compile}"
    process = start(*command, SLOW, f"--run_dir={broken}")
    wait_for_rows(process, broken, 2)
    process.terminate()
    assert "Stopped at" in finish(process, 143)
    both = [start(*command, f"--run_dir={run}") for run in (broken, whole)]
    outputs = [finish(process) for process in both]
    assert "exactly." in outputs[0] and ("compiled step" in outputs[1]) == (compile == "true")
    assert_same_run(whole, broken)
    shared_weights(broken)
    assert [row["env_steps"] for row in rows(whole)[:2]] == ["64", "128"]
    return whole


def test_compiled_and_eager_runs_resume_exactly_and_equal_each_other(caplog):
    runs = [stop_and_resume(compile) for compile in ("true", "false")]
    torch.testing.assert_close(*map(shared_weights, runs), rtol=0, atol=1e-4)
    for compiled, eager in zip(*map(rows, runs), strict=True):
        for key in ("update/gradient_norm", "value_loss/loss"):
            assert float(compiled[key]) == pytest.approx(float(eager[key]), rel=1e-3)

    alone = [
        "--trainer.devices=1",
        "--trainer.strategy=auto",
        "--data.total_steps=672",
        "--model.compile=false",
    ]
    with caplog.at_level(logging.INFO):
        assert cli("fit", f"--ckpt_path={runs[0]}/checkpoints/last.ckpt", *alone) == 0
    assert [line for line in caplog.messages if "not exactly" in line and "count was 2" in line]


def test_under_torchrun_statistics_and_decisions_are_shared():
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc_per_node=2",
        "--master_addr=127.0.0.1",
        f"--master_port={free_port()}",
    ]
    flags = [
        "--data.env_id=toy_envs:ByRank-v0",
        "--data.total_steps=192",
        "--model.max_kl=1e-9",
        "--model.critic_warmup_steps=64",
    ]
    finish(
        start(
            *TWO,
            *flags,
            "--run_dir=run",
            "--eval_every=1000",
            "--data.env_kwargs={max_episode_steps: 99}",
            launcher=launcher,
        )
    )
    weights, last = shared_weights("run"), rows("run")[-1]
    assert (
        weights["agent.normalizers.0.moments.mean"]
        == weights["agent.normalizers.0.moments.variance"]
        == 1
    )
    assert (last["episode/return"], last["update/epochs"], last["eval/return"]) == (
        "3.0",
        "1.0",
        "51.0",
    )


def test_two_nodes_on_loopback():
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    flags = ["--trainer.num_nodes=2", "--data.total_steps=128", "--run_dir=run"]
    for process in [start(*RUN, *flags, NODE_RANK=str(node), **address) for node in (0, 1)]:
        finish(process)
    assert [row["env_steps"] for row in rows("run")] == ["64", "128"]
    shared_weights("run")


def test_when_one_process_dies_the_other_exits_and_the_checkpoint_loads():
    process = start(*TWO, SLOW, "--run_dir=run", fresh_children=True)
    wait_for_rows(process, "run", 2)
    (other,) = (
        child for child in psutil.Process(process.pid).children() if "fit" in child.cmdline()
    )
    other.send_signal(signal.SIGKILL)
    finish(process, status=None)
    assert process.returncode != 0
    assert cli("evaluate", "run", "--episodes=1") == 0
