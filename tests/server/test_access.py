"""Keys, tenants and uploads."""

import io
import json
import shutil
import tarfile

import httpx
import openai
import pytest

from loraplex.launch.cli import main
from loraplex.launch.server_options import ServerOptions
from loraplex.registry import files
from loraplex_client import InvalidArgumentError
from loraplex_client.gateway.access import Keys
from loraplex_client.gateway.options import GatewayOptions
from loraplex_client.uploads import is_uploadable
from tests.support.engines import GREEDY
from tests.support.server import Server, wait_for
from tests.support.tiny import random_prompt

KEYS = '"team-key" = ["team/*", "q-v"]\nother-key = "wide"\n'


@pytest.fixture(scope="module")
def own(tiny, tmp_path_factory):
    return tiny.copy(tmp_path_factory.mktemp("access"))


@pytest.fixture(scope="module")
def guarded(own):
    (keys := own.adapters.parent / "keys.toml").write_text(KEYS)
    flags = ["--api-key=api-key", "--admin-key=admin-key", "--keys", keys, "--max-upload=1MiB"]
    flags += ["--adapter=prod=full", "--adapter=plain=", "--memory=8MiB"]
    with Server.serve(own, *flags) as server:
        yield server


def call(server, key, method, route, **options):
    headers = {"authorization": f"Bearer {key}"} if key else {}
    url = server.gateway + route
    return httpx.request(method, url, headers=headers, trust_env=False, timeout=120, **options)


def tar_of(**members):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            if content is None:
                entry.type, entry.linkname = tarfile.SYMTYPE, "elsewhere"
            entry.size = len(content or b"")
            archive.addfile(entry, io.BytesIO(content or b""))
    return data.getvalue()


@pytest.mark.parametrize("key", [None, "wrong", "api-ke"])
def test_without_a_key_only_health_and_nameless_metrics_answer(guarded, key):
    for method, route in [
        *(("GET", route) for route in ("/v1/models", "/v1/models/full")),
        *(
            ("POST", route)
            for route in ("/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize")
        ),
        *((method, "/admin/adapters/full") for method in ("PUT", "DELETE")),
    ]:
        reply = call(guarded, key, method, route)
        assert (reply.status_code, reply.json()["error"]["code"]) == (401, "invalid_api_key")
    assert call(guarded, key, "GET", "/health").is_success


def test_only_a_full_key_sees_names_in_the_metrics(guarded, capsys):
    call(guarded, "api-key", "POST", "/v1/completions", json={"model": "wide", "prompt": "a"})
    wait_for(lambda: 'adapter="wide"' in call(guarded, "api-key", "GET", "/metrics").text)
    for key in (None, "team-key"):
        page = call(guarded, key, "GET", "/metrics").text
        assert "vllm:num_requests_waiting" in page
        assert 'loraplex_requests_total{model="loraplex",outcome="ok"' in page
        assert "wide" not in page
        assert "lora_adapters=" not in page
    for flags, name in (([], "(all)"), (["--api-key=api-key"], "wide")):
        assert main(["top", "--url", guarded.gateway, "--interval=0.1", *flags]) == 0
        assert name in capsys.readouterr().out


def test_to_a_tenant_the_other_adapters_do_not_exist(guarded):
    with guarded.openai("team-key") as ai:
        assert {card.id for card in ai.models.list()} == {"loraplex", "team/mlp", "q-v"}
        for name in ("loraplex", "team/mlp", "q-v:0.5+team/mlp:1"):
            assert ai.completions.create(model=name, prompt="a", max_tokens=1).model == name
        with pytest.raises(openai.BadRequestError):
            ai.completions.create(model="team/../full", prompt="a")
        with pytest.raises(openai.BadRequestError):
            ai.completions.create(model="q-v", prompt="a", extra_body={"adapter_patterns": ["*"]})

    def answers(name):
        body = {"model": name, "prompt": "a"}
        replies = [
            call(guarded, "team-key", "POST", route, json=body)
            for route in ("/v1/completions", "/tokenize")
        ]
        replies.append(call(guarded, "team-key", "GET", f"/v1/models/{name}"))
        return [(reply.status_code, reply.text) for reply in replies]

    for form in ("{}", "q-v:1+{}:0"):
        absent = answers(form.format("nobody"))
        assert {status for status, _ in absent} == {404}
        for hidden in ("full", "prod", "plain"):
            assert answers(form.format(hidden)) == [
                (s, t.replace("nobody", hidden)) for s, t in absent
            ]


def test_tenants_share_no_cached_prefix(guarded):
    def cached(key, **fields):
        body = {"prompt": random_prompt(50), "max_tokens": 1} | fields
        usage = call(guarded, key, "POST", "/v1/completions", json=body).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    keys = ["team-key", "other-key", "api-key", "team-key"]
    assert [cached(key) for key in keys] == [0, 0, 0, 48]
    assert [cached(key, cache_salt="s") for key in keys] == [0, 0, 0, 48]


def test_the_keys_file_is_followed_unless_it_is_broken(guarded, own):
    def status(key):
        return call(guarded, key, "GET", "/v1/models").status_code

    path = own.adapters.parent / "keys.toml"
    path.write_text(json.dumps({"new-key": []}))
    assert (status("new-key"), status("team-key")) == (200, 401)
    for broken in ("{", ""):
        path.write_text(broken)
        assert status("new-key") == 200
    path.write_text('new-key = {loraplex = "wide", other = "*"}')
    with guarded.openai("new-key") as ai:
        assert [card.id for card in ai.models.list()] == ["loraplex", "wide"]
    path.write_text(KEYS)
    assert (status("new-key"), status("team-key")) == (401, 200)


def test_push_replace_and_remove(guarded, own, capsys):
    flags = ["--url", guarded.gateway, "--admin-key", "admin-key"]
    with guarded.client() as client, guarded.openai("team-key") as ai:
        for source in ("q-v", "wide"):
            assert main(["adapters", "push", str(own.adapters / source), "team/new", *flags]) == 0
            answer = client.generate([5], "team/new", max_tokens=4, **GREEDY)
            own.judge.check(source, [5], answer)
            assert answer.adapter_digest[:12] in capsys.readouterr().out
            assert "team/new" in [card.id for card in ai.models.list()]
        assert main(["adapters", "remove", "team/new", *flags]) == 0
        with pytest.raises(openai.NotFoundError):
            ai.completions.create(model="team/new", prompt="a")
    assert main(["adapters", "remove", "team/new", *flags]) == 1
    assert "no adapter 'team/new'" in capsys.readouterr().err
    assert [path.name for path in own.adapters.glob(".*")] == [".loraplex"]
    assert not list(own.adapters.glob(".loraplex/**/adapter_*"))


def test_a_refused_upload_changes_nothing(guarded, own):
    folder = own.adapters / "q-v"
    good = {
        name: (folder / name).read_bytes() for name in (files.CONFIG_FILE, files.WEIGHTS_FILES[0])
    }
    before = {path: path.read_bytes() for path in own.adapters.rglob("*") if path.is_file()}
    for key, name, body, status, words in [
        ("api-key", "full", tar_of(**good), 403, "admin key"),
        ("team-key", "q-v", tar_of(**good), 403, "admin key"),
        ("admin-key", "full", tar_of(**good | {files.WEIGHTS_FILES[0]: b"cut"}), 400, "cut off"),
        ("admin-key", "full", tar_of(**good, **{"adapter_model.bin": b""}), 400, "safetensors"),
        ("admin-key", "full", tar_of(**good, **{"../tokenizer.json": b""}), 400, "may hold only"),
        ("admin-key", "full", tar_of(**good, **{"tokenizer.json": None}), 400, "may hold only"),
        ("admin-key", "full", tar_of(**good)[:2000], 400, "no whole"),
        ("admin-key", "full", tar_of(), 400, "has no adapter_config.json"),
        ("admin-key", "full", iter([b"0" * 2**19] * 3), 413, "limit"),
        ("admin-key", "..%2Fout", tar_of(**good), 400, "name is"),
        ("admin-key", "team", tar_of(**good), 400, "holds other things"),
        ("admin-key", "full/inner", tar_of(**good), 400, "inside another"),
        ("admin-key", "prod", tar_of(**good), 400, "alias"),
        ("admin-key", "loraplex", tar_of(**good), 400, "no name for an adapter"),
    ]:
        reply = call(guarded, key, "PUT", f"/admin/adapters/{name}", content=body)
        assert (reply.status_code, words in reply.text) == (status, True), reply.text
    assert call(guarded, "admin-key", "DELETE", "/admin/adapters/team").status_code == 400
    assert {p: p.read_bytes() for p in own.adapters.rglob("*") if p.is_file()} == before


def test_removing_a_link_spares_its_target(guarded, own, tmp_path):
    (own.adapters / "links").mkdir()
    (own.adapters / "links/a").symlink_to(shutil.copytree(own.adapters / "q-v", tmp_path / "real"))
    assert call(guarded, "admin-key", "DELETE", "/admin/adapters/links/a").is_success
    assert (tmp_path / "real" / files.CONFIG_FILE).exists()
    assert not (own.adapters / "links").exists()


def test_an_adapter_named_as_the_model_never_gets_the_base_models_answer(guarded, own):
    def ask(key):
        return call(
            guarded, key, "POST", "/v1/completions", json={"model": "loraplex", "prompt": "a"}
        )

    (link := own.adapters / "loraplex").symlink_to("q-v")
    try:
        assert "rename one" in ask("api-key").json()["error"]["message"]
        assert ask("team-key").is_success
    finally:
        link.unlink()
    assert ask("api-key").is_success


def test_an_upload_may_hold_every_file_that_is_served_but_a_pickle():
    served = (files.CONFIG_FILE, *files.WEIGHTS_FILES, *files.TEXT_FILES, *files.HEAD_FILES)
    assert [name for name in served if not is_uploadable(name)] == ["adapter_model.bin"]


def test_no_key_shows_in_a_childs_arguments(guarded):
    assert not [p for p in guarded.descendants() if "-key" in " ".join(p.cmdline())]


@pytest.mark.parametrize(
    ("options", "address", "warnings"),
    [
        ({}, "0.0.0.0", ["no authentication", "no key"]),
        ({"api_key": "k"}, "127.0.0.1", []),
        ({"admin_key": "k"}, "127.0.0.1", ["no key"]),
        ({"keys": "f", "triton_host": "::"}, "::", ["no authentication"]),
        ({"host": "::1"}, "::1", []),
    ],
)
def test_with_a_key_tritons_ports_stay_on_loopback(options, address, warnings):
    server = ServerOptions.from_options({"host": "0.0.0.0"} | options)
    assert server.address == address
    assert all(words in line for words, line in zip(warnings, server.warnings(), strict=True))


@pytest.mark.parametrize(
    "text",
    [
        *("secret = 5", '"sec ret" = []', "secret [", '{"secret": [1]}', "k = []", ""),
        *('{"secret": [], "secret": ["*"]}', 'secret = "a, b"', f'secret = "{"a" * 600}"'),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_keys_file_is_named_and_never_quoted(tmp_path, text):
    (tmp_path / "keys").write_text(text)
    with pytest.raises(InvalidArgumentError, match=str(tmp_path)) as caught:
        Keys(GatewayOptions(api_key="k", keys=str(tmp_path / "keys")))
    assert "sec" not in str(caught.value).replace(str(tmp_path), "")


def test_an_empty_key_does_not_leave_the_gateway_open():
    with pytest.raises(InvalidArgumentError, match="--api-key must be"):
        Keys(GatewayOptions(api_key=""))
