"""The `loraplex` command."""

import os
import shlex
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from loraplex import Settings
from loraplex.launch.cli import main
from loraplex.launch.repository import TritonModel, render_config
from loraplex.launch.triton_binary import triton_command
from tests.support.engines import GREEDY
from tests.support.server import LORAPLEX, Footprint, Server, free_port_flags, wait_for
from tests.support.tiny import Tiny


def test_the_checked_in_repository_is_what_init_writes():
    settings = Settings("HuggingFaceTB/SmolLM2-135M-Instruct", "../../examples/adapters")
    config = Path("model_repository/loraplex/config.pbtxt").read_text()
    assert config == render_config(TritonModel(settings))


def test_serve_prints_progress_and_one_line_that_works(server):
    lines = server.log.splitlines()  # other tests' warnings may follow
    *progress, last = lines[: 1 + [line.startswith("Ready") for line in lines].index(True)]
    assert "loading weights" in progress
    assert len(progress) < 8
    words = shlex.split(last.partition(". Try: loraplex ")[2])
    assert subprocess.run([*LORAPLEX, *words], capture_output=True, check=True).stdout


def test_every_port_is_on_loopback(server):
    sockets = [c for p in server.descendants() for c in p.net_connections() if c.status == "LISTEN"]
    assert {c.laddr.port for c in sockets} == {
        server.http_port,
        server.grpc_port,
        server.metrics_port,
        server.openai_port,
    }
    assert {c.laddr.ip.removeprefix("::ffff:") for c in sockets} == {"127.0.0.1"}


def test_generate_and_adapters_commands(server, capsys):
    flags = ["--url", server.url(), "-a", "full", "--temperature", "0", "--max-tokens", "9"]
    with server.client() as client:
        for extra, prompt in [([], [{"role": "user", "content": "fox"}]), (["--raw"], "fox")]:
            assert main(["generate", "fox", *flags, *extra]) == 0
            expected = client.generate(prompt, "full", temperature=0, max_tokens=9).text
            assert capsys.readouterr().out == expected + "\n"
    assert main(["generate", "fox", *flags, "-a", "x"]) == 1
    assert capsys.readouterr().err == "loraplex: no adapter 'x'\n"
    assert main(["adapters", "--url", server.url("http")]) == 0
    assert "team/mlp" in capsys.readouterr().out


@pytest.mark.slow
def test_two_instances_share_out_and_ctrl_c_leaves_nothing(tiny, tmp_path):
    home = shutil.copytree(tiny.model.parent, tmp_path / 'my "données" \\ dir')
    odd = Tiny(home / "model", home / "adapters")
    (odd.adapters / "full").rename(odd.adapters / "日本")
    flags = ["--instances", "2", "--memory", "12MiB", "--threads", "4"]
    with Server.serve(odd, *flags, start_new_session=True) as server, server.client() as client:
        infos = {}

        def both_have_worked():
            with ThreadPoolExecutor(8) as pool:
                jobs = [
                    pool.submit(client.generate, [5], "日本", max_tokens=5, **GREEDY)
                    for _ in range(8)
                ]
                for job in jobs:
                    tiny.judge.check("full", [5], job.result())
            infos.update((info["instance"], info) for info in [client.info(), client.info()])
            return sum(info["steps"] > 0 for info in infos.values()) == 2

        wait_for(both_have_worked)
        assert "日本" in [adapter["name"] for adapter in client.adapters()]
        for info in infos.values():
            assert (info["threads"], info["pages"] * info["page_bytes"]) == (2, 6 * 2**20)

        footprint, stream = Footprint(server), client.stream([5], n=128, ignore_eos=True)
        next(stream)
        os.killpg(server.process.pid, signal.SIGINT)  # as a terminal does
        assert server.process.wait(20) == 0
        footprint.assert_gone()
        assert server.log.endswith("Stopped\n")
        assert "failed" not in server.log


@pytest.mark.slow
def test_ctrl_c_while_loading_leaves_nothing(tiny):
    server = Server.serve(tiny)
    try:
        wait_for(lambda: "importing torch" in server.log)
        footprint = Footprint(server)
    finally:
        server.process.send_signal(signal.SIGINT)
    assert server.process.wait(20) == 0
    footprint.assert_gone()


@pytest.mark.slow
def test_a_model_that_cannot_load_gives_one_line(tiny):
    server = Server.serve(tiny, "--memory", "1KiB")
    assert server.process.wait(120) == 1
    assert server.log.splitlines()[-1].startswith("loraplex: memory gives an instance 1 KiB")
    assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--memory", "lots"], "memory must be a size"),
        (["--adapters", "/no/such/folder"], "adapter folder /no/such/folder does not exist"),
        (["--instances", "0"], "--instances must be"),
        (["--device", "tpu"], "--device must be"),
        (["--name", "../up"], "--name may hold"),
        (["--http-port", "8001", "--grpc-port", "8001"], "must all differ"),
    ],
)
def test_a_bad_flag_is_named_before_anything_starts(tiny, capsys, flags, message):
    assert main(["serve", str(tiny.model), *free_port_flags(), *flags]) == 1
    assert message in capsys.readouterr().err


def test_a_port_in_use_is_named(tiny, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", str(tiny.model), "--http-port", str(taken.getsockname()[1])]) == 1
    assert "Choose another --http-port" in capsys.readouterr().err


def test_init_does_not_overwrite_another_model(tiny, tmp_path, capsys):
    command = ["init", str(tiny.model), "-o", str(tmp_path)]
    assert (main(command), main(command)) == (0, 0)
    (tmp_path / "loraplex" / "config.pbtxt").write_text('backend: "onnxruntime"')
    assert main(command) == 1
    assert "holds another model" in capsys.readouterr().err


def test_a_tritonserver_on_path_comes_first(tmp_path, monkeypatch):
    (tmp_path / "tritonserver").symlink_to(triton_command([]).argv[0])
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert triton_command(["--help"]).argv == [str(tmp_path / "tritonserver"), "--help"]
