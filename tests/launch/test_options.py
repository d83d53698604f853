"""Flags and TOML keys are obeyed, or named. No server runs."""

import json
from pathlib import Path

import pytest

from loraplex import Settings
from loraplex.launch import cli, ignored, manage
from loraplex.launch.cli import main
from loraplex.launch.repository import TritonModel
from loraplex.launch.server_options import ServerOptions

MODEL = '[models.a]\nmodel = "m"\n'


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("one", "two", "vllm"):
        Path(folder).mkdir()
    Path("two/adapter_config.json").touch()
    Path("vllm/model.json").write_text('{"model": "m"}')
    Path("server.toml").write_text(f"server.http_port = 1\n{MODEL}load = false")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{MODEL}strict = true", "[models.a]: 'strict' belongs under [server]"),
        (f"defaults.http-port = 1\n{MODEL}", "[defaults]: 'http_port' belongs under [server]"),
        (f"server.memory = 1\n{MODEL}", "[server]: 'memory' belongs under [defaults] or"),
        (f"host = 'x'\n{MODEL}", "'host' belongs under [server]\n"),
        ('[model.a]\nmodel = "m"', "Did you mean 'models'?"),
        (f"defaults.memroy = 1\n{MODEL}", "[defaults]: unknown setting 'memroy'. Did you mean"),
        (f"defaults.memory = 'x'\n{MODEL}memory = '1GiB'", "[defaults]: memory must be a size"),
        (f"{MODEL}adapter = {{ x = 'y' }}", "a table of names and targets is `aliases`"),
        (f"{MODEL}aliases = {{ v1.0 = 'y' }}", 'needs quotes: "v1.0"'),
        (f"{MODEL}aliases = {{ 'a=b' = 'y' }}", "the alias 'a=b' needs a name without '='"),
        (f"{MODEL}aliases = 'x'", 'as in { NAME = "TARGET" }'),
        (f"{MODEL}memory = {{ gib = 1 }}", "memory must be a size"),
        (f"{MODEL}adapters = 'server.toml'", "server.toml is a file"),
        (f"{MODEL}adapters = '~no-such-user/a'", "~no-such-user/a does not exist"),
        (f"{MODEL}memory =\u00a01", "(at line 3, column 9): replace the no-break space"),
        (f"{MODEL}device = \u201ccpu\u201d", "replace the left double quotation mark"),
        (f"server.http_port = 0\n{MODEL}", "must be from 1 to 65535"),
        (f"server.host = ''\n{MODEL}", "host is empty"),
        (f"server.drain_seconds = 1.5\n{MODEL}", "must be a whole number"),
    ],
)
def test_a_bad_key_is_named_with_its_table_and_its_remedy(capsys, text, message):
    Path("server.toml").write_text(text)
    assert main(["serve", "--config", "server.toml"]) == 1
    assert message in capsys.readouterr().err


def test_tomls_own_lists_and_numbers_are_taken():
    server = ServerOptions.from_options({"allowed_origins": ["a", "b"], "max_upload": 1024})
    assert (server.allowed_origins, server.max_upload) == ("a,b", "1024")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve server.toml", "Give --config server.toml"),
        ('generate hi --sampling {"adapter":"a"}', "adapter is no sampling key"),
        ("adapters --url grpc://127.0.0.1:1 remove a", "uploads go to the gateway"),
    ],
)
def test_a_slip_on_the_command_line_is_named(capsys, line, message):
    assert main(line.split()) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m --adapters two --adapters one", "two is not served"),
        ("m --adapters two", "two is itself an adapter"),
        ("m --adapters=", "--adapters is empty"),
        ("m --step-timeout 5", "step_timeout does nothing"),
        ("--from-vllm vllm --queue-delay-ms 5", "--queue-delay-ms does nothing"),
        ("--config server.toml", "only `serve` obeys http_port"),
        ("--config server.toml", "cannot hold load = false"),
        ("m --adapters one --queue-delay-ms 5", ""),
    ],
)
def test_init_warns_of_what_does_nothing(capsys, line, message):
    assert main(["init", *line.split(), "-o", "repository"]) == 0
    said = capsys.readouterr().err
    assert message in said
    assert said.startswith("warning: ") == bool(message)


@pytest.mark.parametrize(
    ("options", "flag"),
    [
        ({"allowed_origins": "*", "openai_port": 0}, "--allowed-origins"),
        ({"max_upload": "1MiB"}, "--max-upload"),
        ({"admin_key": "k", "max_upload": "1MiB"}, "--admin-key"),
    ],
)
def test_so_does_serve(options, flag):
    (warning,) = ignored.by_serve([TritonModel(Settings("m"))], ServerOptions(**options))
    assert warning.startswith(flag)


def test_so_does_bench(capsys):
    args = cli._parser().parse_args(
        ["bench", "--zipf-exponent", "2", "--json", "a", "--perf-analyzer-input", "b"]
    )
    cli.bench._warn_of_idle_flags(args)
    assert [line.split()[1] for line in capsys.readouterr().err.splitlines()] == [
        "--zipf-exponent",
        "--json",
    ]


@pytest.mark.parametrize("line", ["--url http://there push two", "push two --url http://there"])
def test_a_push_obeys_flags_on_either_side_of_its_name(monkeypatch, capsys, line):
    monkeypatch.setattr(manage, "push_adapter", lambda url, *_: {"digest": url, "warnings": []})
    assert main(["adapters", "--json", *line.split(), "--admin-key", "k"]) == 0
    assert json.loads(capsys.readouterr().out)["digest"] == "http://there"
