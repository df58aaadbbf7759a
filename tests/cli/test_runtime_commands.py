"""`llmc run`, `chat`, `inspect` and `bench` on a tiny real bundle."""

import json
import os
import pty
import select
import subprocess
import sys

import pytest
from click.testing import CliRunner
from transformers import AutoTokenizer

from llmc.cli.main import main
from tests.support.models import EOS_ID
from tests.support.runtime_bundles import export_tiny

CONTEXT = 8192  # with its stop token suppressed, a reply then lasts long enough to interrupt


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, shapes = tmp_path_factory.mktemp("commands"), f"8t{CONTEXT}c,1t{CONTEXT}c"
    exported = export_tiny(folder, shapes=shapes, targets=["onnx"], max_position_embeddings=CONTEXT)
    exported.replace_file("generation_config.json", json.dumps({"suppress_tokens": [EOS_ID]}))
    return exported


@pytest.fixture
def llmc(model):
    def invoke(command, *arguments, stdin=None, status=0):
        result = CliRunner().invoke(main, [command, str(model.path), *map(str, arguments)], input=stdin)
        assert result.exit_code == status, result.stderr
        return result

    return invoke


@pytest.fixture
def reply_to(model):
    """transformers' six greedy tokens after this exact text, decoded."""
    tokenizer = AutoTokenizer.from_pretrained(model.source)
    return lambda text: tokenizer.decode(model.greedy(tokenizer.encode(text), 6), skip_special_tokens=True)


def answer(llmc, *arguments, **options):
    return llmc("run", *arguments, "--max-new-tokens", 6, **options).stdout_bytes.decode().removesuffix("\n")


def test_run_applies_the_template_unless_raw(llmc, reply_to):
    assert answer(llmc, "hi") == reply_to("<s>u:hi</s>a:")
    assert answer(llmc, "hi", "--system", "x", "--static") == reply_to("<s>s:x</s>u:hi</s>a:")
    assert answer(llmc, "hi", "--raw") == reply_to("hi")


def test_run_reads_a_file_or_a_pipe(llmc, reply_to, tmp_path):
    (tmp_path / "prompt.txt").write_bytes("é\r\nso".encode("utf-16"))
    expected = reply_to("é\nso")
    assert answer(llmc, "--raw", "--prompt-file", tmp_path / "prompt.txt") == expected
    assert answer(llmc, "--raw", "--prompt-file", "-", stdin="é\nso") == expected
    assert answer(llmc, "--raw", stdin="é\nso") == expected


def test_run_samples_by_seed_and_stops_at_a_string(llmc):
    first, again, other = (answer(llmc, "hi", "--temperature", 1, "--top-p", 0.9, "--seed", seed) for seed in (1, 1, 2))
    assert first == again != other
    text = answer(llmc, "hi")
    result = json.loads(answer(llmc, "hi", "--stop", text[-2:], "--json"))
    assert (result["text"], result["stop_reason"]) == (text[: text.index(text[-2:])], "stop")


def test_run_says_when_the_cache_is_full(llmc):
    result = llmc("run", "z" * (CONTEXT - 2), "--raw", "--json", "--stats")
    assert (json.loads(result.stdout)["stop_reason"], len(json.loads(result.stdout)["ids"])) == ("context", 2)
    assert f"cache of {CONTEXT} tokens is full" in result.stderr
    assert "tokens/s" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["z" * (CONTEXT + 1), "--raw"], f"{CONTEXT + 1} tokens"),
        ([], "empty"),
        (["hi", "--prompt-file", "x"], "twice"),
        (["--prompt-file", "absent.txt"], "absent.txt"),
        (["hi", "--raw", "--system", "x"], "--raw"),
        (["hi", "--temperature", "-1"], "temperature"),
        (["hi", "-t", "qnn"], "Choose from onnx"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_run_refuses_bad_input(llmc, arguments, cause):
    result = llmc("run", *arguments, status=2)
    assert (result.stdout, cause in result.stderr) == ("", True)


def test_run_ends_quietly_when_its_reader_leaves(model):
    command = [sys.executable, "-m", "llmc", "run", model.path, "hi", "--temperature", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(1)
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_chat_from_a_pipe(llmc, reply_to):
    lines = "lost\n/clear\n/system y\n\nhi\\\nthere\n/stats\n/usr\n/exit\nunread\n"
    result = llmc("chat", "--system", "x", "--max-new-tokens", 6, "--json", stdin=lines)
    first = reply_to("<s>s:y</s>u:hi\nthere</s>a:")
    second = reply_to(f"<s>s:y</s>u:hi\nthere</s>a:{first}</s>u:/usr</s>a:")
    contents = [message["content"] for message in json.loads(result.stdout)["messages"]]
    assert contents == ["y", "hi\nthere", first, "/usr", second]
    assert "tokens/s" in result.stderr


def test_chat_in_a_terminal_survives_ctrl_c_and_a_refusal(model):
    terminal, device = pty.openpty()
    # The child adopts the terminal, so that a typed Ctrl-C reaches it as a signal.
    start = (
        "import fcntl, signal, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0);"
        "signal.signal(signal.SIGINT, signal.default_int_handler); from llmc.cli.main import main; main()"
    )
    command = [sys.executable, "-c", start, "chat", model.path, "--temperature", "1", "--seed", "0"]
    process = subprocess.Popen(command, stdin=device, stdout=device, stderr=device, start_new_session=True)

    def send(keys, until):
        os.write(terminal, keys)
        seen = b""
        while not until(seen):
            assert select.select([terminal], [], [], 60)[0], seen
            seen += os.read(terminal, 4096)
        return seen

    def at_prompt(seen):
        return seen.endswith(b">>> ")

    try:
        send(b"", at_prompt)
        reply = send(b"hi\n", lambda seen: len(seen) > 400)
        assert b"\x1b" not in reply[20:] and b"\x07" not in reply
        assert b"Stopped." in send(b"\x03", at_prompt)
        assert b"tokens/s" in send(b"/stats\n", at_prompt)
        for _ in range(CONTEXT // 1000 + 1):
            send(b"z" * 1000 + b"\\\n", lambda seen: seen.endswith(b"... "))
        assert b"Shorten it" in send(b"\n", at_prompt)
        send(b"again\n", lambda seen: len(seen) > 100)
        assert b"Stopped." in send(b"\x03", at_prompt)
        os.write(terminal, b"/exit\n")
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(terminal)
        os.close(device)


def test_inspect_shows_what_the_bundle_holds(llmc, model):
    result = json.loads(llmc("inspect", "--json").stdout)
    assert result["targets"]["onnx"]["size"] == sum(file.stat().st_size for file in model.path.glob("onnx/*"))
    text = llmc("inspect", "--check", "--files").stdout
    for fact in ("llama", "FP32", f"8t{CONTEXT}c", result["targets"]["onnx"]["computes"], "tokenizer.json", "match"):
        assert fact in text


def test_inspect_names_a_missing_file(model, tmp_path):
    copy = model.copy(tmp_path)
    (copy.path / "tokenizer.json").unlink()
    result = CliRunner().invoke(main, ["inspect", str(copy.path)])
    assert (result.exit_code, "tokenizer.json is missing" in result.stderr) == (2, True)


def test_bench_reports_the_median_of_its_runs(llmc):
    result = json.loads(llmc("bench", "--runs", 3, "--threads", 1, "--json").stdout)
    assert (result["prompt_tokens"], result["new_tokens"], len(result["runs"])) == (256, 64, 3)
    assert result["decode_tokens_per_second"] == sorted(run["decode_tokens_per_second"] for run in result["runs"])[1]
    assert result["prefill_tokens_per_second"] == pytest.approx(256 / result["first_token_seconds"])
    assert "static graphs" in llmc("bench", "--runs", 1, "--prompt-tokens", 9, "--new-tokens", 2, "--static").stdout
    assert "do not fit" in llmc("bench", "--prompt-tokens", CONTEXT, status=2).stderr
