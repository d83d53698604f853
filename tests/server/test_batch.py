"""`loraplex batch`."""

import fcntl
import json
import subprocess
from types import SimpleNamespace

import pytest

from loraplex.launch.batch import lines
from loraplex.launch.cli import main
from tests.support.server import LORAPLEX, wait_for
from tests.support.tiny import random_prompt

NAMES = ["full", "q-v", "wide"]
SCORED = {"temperature": 0, "max_tokens": 6, "logprobs": 0, "return_token_ids": True}


def line(custom_id, url="/v1/completions", **body):
    return json.dumps(
        {"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False
    )


def completions(count):
    return [
        line(str(i), model=NAMES[i % 3], prompt=random_prompt(9, i), **SCORED) for i in range(count)
    ]


def results(path):
    return [json.loads(text) for text in path.read_text().splitlines()]


def run(tmp_path, texts, *flags, encoding="utf-8", ending="\n"):
    (tmp_path / "in").write_bytes(ending.join(texts).encode(encoding, "surrogateescape"))
    return main(["batch", str(tmp_path / "in"), "-o", str(tmp_path / "out"), *map(str, flags)])


def remote(server):
    return ["--url", server.gateway, "--api-key=all-key"]


def test_an_engine_of_its_own_gives_pefts_answers_and_each_bad_line_its_error(
    operated, tmp_path, monkeypatch
):
    monkeypatch.setattr("loraplex.serving.process_setup.begin_serving", lambda: None)
    monkeypatch.setattr(lines, "MAX_LINE_CHARACTERS", 500)
    bad = {
        "{": "not valid JSON",
        "[]": "JSON object",
        '{"custom_id": "\udcff"}': "UTF-8",
        line("long", prompt="a" * 2000): "over 500",
        line("0", prompt="a"): "same custom_id",
        line("route", "/admin/usage"): "url must be",
        line("stream", prompt="a", stream=True): "cannot stream",
    }
    others = [
        line("class", "/classify", model="moods", input="a"),
        line("nobody", model="nobody", prompt="a"),
    ]
    others.append(
        line(
            "chat",
            "/v1/chat/completions",
            messages=[{"role": "user", "content": "a"}],
            max_tokens=2,
        )
    )
    tiny = operated.tiny
    flags = [
        tiny.model,
        "--adapters",
        tiny.adapters,
        "--threads=1",
        "--memory=4MiB",
        "--concurrency=2",
    ]
    assert run(tmp_path, [*completions(9), *bad, "", *others], *flags) == 0
    found = results(tmp_path / "out")
    for result, words in zip((x for x in found if x["error"]), bad.values(), strict=True):
        assert (words in result["error"]["message"], result["response"]) == (True, None)
    by_id = {x["custom_id"]: x["response"] for x in found if x["response"]}
    assert [by_id[name]["status_code"] for name in ("class", "chat", "nobody")] == [200, 200, 404]
    for i in range(9):
        (choice,) = by_id[str(i)]["body"]["choices"]
        answer = SimpleNamespace(token_ids=choice["token_ids"], **choice["logprobs"])
        tiny.judge.check(NAMES[i % 3], random_prompt(9, i), answer)


def test_a_killed_batch_resumes_with_no_line_lost_or_doubled(operated, tmp_path, capsys):
    (tmp_path / "in").write_text("\n".join(texts := completions(150)))
    command = [
        *LORAPLEX,
        "batch",
        tmp_path / "in",
        "-o",
        (out := tmp_path / "out"),
        *remote(operated),
    ]
    with subprocess.Popen([*command, "--concurrency=1"]) as process:
        wait_for(lambda: out.exists() and out.read_bytes().count(b"\n") > 5, 120, 0.002)
        process.kill()
    before = out.read_bytes()
    assert [x["custom_id"] for x in results(out)][:3] == ["0", "3", "6"]  # by adapter
    out.write_bytes(before + before[:70])  # as if the kill had come within a write
    for _ in range(2):
        assert run(tmp_path, texts, *remote(operated)) == 0
        assert sorted(int(x["custom_id"]) for x in results(out)) == [*range(150)]
    assert (out.read_bytes().startswith(before), before.count(b"\n") < 150) == (True, True)
    assert "150 lines are in" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("encoding", "ending"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n\r\n"), ("utf-8", "\r")]
)
def test_a_file_as_people_save_it_gives_the_same_result(operated, tmp_path, encoding, ending):
    texts = [line(f"é\u2028{i}", prompt="é\u2028", max_tokens=1, echo=True) for i in range(2)]
    assert run(tmp_path, texts, *remote(operated), encoding=encoding, ending=ending) == 0
    found = {
        x["custom_id"]: x["response"]["body"]["choices"][0]["text"][:2]
        for x in results(tmp_path / "out")
    }
    assert found == {"é\u20280": "é\u2028", "é\u20281": "é\u2028"}


def test_a_tenants_limit_is_waited_out(operated, tmp_path):
    texts = [line(str(i), prompt="a", max_tokens=20) for i in range(2)]
    assert run(tmp_path, texts, "--url", operated.gateway, "--api-key=single-key") == 0
    assert [x["response"]["status_code"] for x in results(tmp_path / "out")] == [200, 200]


def test_no_other_file_is_overwritten_and_a_bad_key_writes_nothing(operated, tmp_path, capsys):
    def refusal(texts, *flags):
        assert run(tmp_path, texts, *remote(operated), *flags) == 1
        return capsys.readouterr().err

    assert "valid key" in refusal(completions(1), "--api-key=wrong")
    assert run(tmp_path, completions(1), *remote(operated)) == 0
    for content in ((tmp_path / "out").read_text(), "my notes"):
        (tmp_path / "out").write_text(content)
        assert "answers no line of this input" in refusal(completions(2)[1:])
        assert (tmp_path / "out").read_text() == content
    assert "another file" in refusal(completions(1), "-o", tmp_path / "in")
    with (tmp_path / "out").open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert "another batch" in refusal(completions(1))
