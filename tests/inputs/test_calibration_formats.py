import bz2
import gzip
import json
import lzma
import shutil
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from llmc.errors import InputError
from llmc.inputs import calibration_files
from llmc.inputs.calibration_text import check_calibration
from tests.support.calibration import assert_spread, chat, json_lines, load, numbers

ROWS = [{"question": "Où, ça?", "answer": 'Say "hi"\ntwice'}, {"question": "6 x 7?", "answer": "42"}]
EXPECTED = ['^[user]Où, ça?[assistant]Say "hi"\ntwice', "^[user]6 x 7?[assistant]42"]
CSV = 'question,answer\n"Où, ça?","Say ""hi""\ntwice"\n6 x 7?,42\n'
SEMICOLONS = 'question;answer\nOù, ça?;"Say ""hi""\ntwice"\n6 x 7?;42\n'
COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
}


def parquet(rows, **settings):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), sink, **settings)
    return sink.getvalue().to_pybytes()


TABLES = {
    "plain.csv": CSV,
    "excel utf-8.CSV": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "excel unicode.tsv": SEMICOLONS.replace(";", "\t").replace("\n", "\r\n").encode("utf-16"),
    "old mac.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": SEMICOLONS,
    "sep line.csv": "sep=;\n" + SEMICOLONS,
    "tabs.csv": SEMICOLONS.replace(";", "\t"),
    "typed.csv": 'Question , Answer\n"Où, ça?", "Say ""hi""\ntwice"\n\n6 x 7?, 42',
    "empty cells.csv": ',,,\n,question,answer,\n0,"Où, ça?","Say ""hi""\ntwice",\n,,,\n1,6 x 7?,42,\n',
    "joined.csv": CSV.replace("6 x", "\ufeffquestion,answer\n6 x"),
    "rows.parquet": parquet(ROWS, row_group_size=1),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_as_it_is_really_saved_gives_its_rows(write, caplog, name):
    assert load(write(name, TABLES[name])) == EXPECTED
    assert not caplog.text


@pytest.mark.parametrize(
    ("name", "content", "warning"),
    [
        ("c.csv", SEMICOLONS.encode("cp1252"), "read as Windows-1252"),
        ("c.jsonl", json_lines(ROWS).encode("cp1252"), "read as Windows-1252"),
        ("c.csv", "Our questions, 2026\n\n" + CSV, "header is on line 3"),
        ("c.csv", CSV.replace("answer", "answer,remarks").replace("42", "42,easy"), "under 'remarks'"),
        ("c.csv", CSV.replace("answer", "answer,answer").replace("42", "42,easy"), "under 'answer_(3)'"),
    ],
    ids=["windows csv", "windows jsonl", "title", "extra column", "repeated column"],
)
def test_what_is_assumed_or_left_out_is_said_once(write, caplog, name, content, warning):
    check_calibration(str(write(name, content)), None)
    assert load(write(name, content)) == EXPECTED
    assert [warning in message for message in caplog.messages] == [True]


def test_a_lone_column_needs_no_quotes(write):
    assert load(write("c.csv", 'prompt\na, b; c\n"d, e"\n')) == ["^[user]a, b; c[assistant]", "^[user]d, e[assistant]"]


def test_chats_in_a_cell_and_in_a_nested_column(write):
    record = chat(("user", "Q"), ("assistant", "A"))
    cell = json.dumps(record["messages"]).replace('"', '""')
    assert load(write("c.csv", f'id,messages\n1,"{cell}"\n')) == ["^[user]Q[assistant]A"]
    assert load(write("c.parquet", parquet([record | {"image": b"\0"}]))) == ["^[user]Q[assistant]A"]


def test_markdown_is_running_text(write):
    assert load(write("notes.md", "# Title\r\n\r\n- one\r\n")) == ["^# Title\n\n- one"]


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize(
    ("name", "text"), [("c.jsonl", json_lines(ROWS)), ("c.json", json.dumps(ROWS)), ("c.csv", CSV)]
)
def test_a_compressed_file_is_read_and_a_cut_one_is_refused(write, suffix, name, text):
    data = COMPRESSORS[suffix](text.encode())
    assert load(write(f"{name}.{suffix}", data)) == EXPECTED
    with pytest.raises(InputError, match=f"{suffix} is cut short"):
        load(write(f"{name}.{suffix}", data[:-12]))


@pytest.mark.parametrize("zipped", [False, True])
def test_a_folder_gives_all_its_files_and_names_the_kinds_left_out(write, tmp_path, caplog, zipped):
    write("set/a.parquet", parquet(ROWS[:1]))
    write("set/deep/b.jsonl.gz", gzip.compress(json_lines(ROWS[1:]).encode()))
    for name in ("empty.txt", "photo.png", ".git/x.json", "__MACOSX/._b.txt", "~$lock.csv"):
        write(f"set/{name}", "" if name == "empty.txt" else b"\0\1")
    source = shutil.make_archive(str(tmp_path / "set"), "zip", tmp_path / "set") if zipped else tmp_path / "set"
    assert load(source) == EXPECTED
    assert ["left out (1 .png)" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.csv", "Why is it so?\nHow?\n", "no header.*'Why is it so"),
        ("c.csv", "Frage;Antwort\na;b\n", "no header.*call the column"),
        ("c.csv", "question,answer\n", "no text"),
        ("c.csv", "", "no text"),
        ("c.csv", f"```csv\n{CSV}```\n", "line 1.*Markdown fence"),
        ("c.csv", CSV + "a, b,c\n", "line 5: the row has 3 cells.*double quotes"),
        ("c.csv", CSV + '"never closed,c\nd,e\n', "line 5.*quotes do not pair up"),
        ("c.tsv", 'question\tanswer\n"Hi" he said\tyes\n', "line 2.*quotes do not pair up"),
        ("c.csv", "messages\n[{'role': 'user'}]\n", 'line 2, in "messages".*double quotes'),
        ("c.csv", b"PK\3\4\x14\0\0\0" * 9, "line 1: this is not.*text"),
        ("c.xlsx", b"PK", "Save the sheet as CSV"),
        ("c.tar.gz", b"x", "Unpack it"),
        ("c.zip", b"PK", "cut short, damaged"),
        ("c.jsonl.gz", '{"text": "a"}', "not what its suffix says"),
        ("c.parquet", parquet(ROWS)[:-20], "cut short"),
        ("c.parquet", parquet([{"blurb": "a"}]), "row 1: found the keys 'blurb'"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(write, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        check_calibration(str(write(name, content)), None)


def test_a_folder_without_text_is_refused(write):
    with pytest.raises(InputError, match=r"holds only other files \(1 \.pdf\)"):
        check_calibration(str(write("set/a.pdf", "x").parent), None)


LARGE = [{"prompt": f"#{number} {'word ' * 60}"} for number in range(12_000)]


@pytest.mark.parametrize("form", ["c.csv", "c.json.gz", "c.md.gz", "c.parquet", "folder"])
def test_a_large_source_is_sampled_evenly_in_little_memory(write, monkeypatch, form):
    monkeypatch.setattr(calibration_files, "WHOLE_FILE_CHARS", 100_000)
    monkeypatch.setattr(calibration_files, "LONGEST_SAMPLED_LINE", 5_000)
    lines = "".join(f"{row['prompt']}\n" for row in LARGE)
    if form == "folder":
        for part in range(4):
            path = write(f"set/{part}.jsonl", json_lines(LARGE[part * 3000 : (part + 1) * 3000])).parent
    elif form == "c.parquet":
        path = write(form, parquet(LARGE, row_group_size=1000))
    elif form == "c.csv":
        path = write(form, "prompt\n" + lines)
    else:
        path = write(form, gzip.compress((json_lines(LARGE) if "json" in form else lines).encode(), 1))
    load(write("first.txt", "Libraries are loaded before the measurement."))
    tracemalloc.start()
    try:
        sequences = load(path, tokens=8000, window=400)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < len(lines) / 2
    assert_spread(numbers(sequences), len(LARGE), 4)


def test_the_limits_of_sampling_are_reported(write, monkeypatch, caplog):
    for name, limit in {"WHOLE_FILE_CHARS": 1000, "LONGEST_SAMPLED_LINE": 500, "MAX_STREAMED_CHARS": 20_000}.items():
        monkeypatch.setattr(calibration_files, name, limit)
    lines = json_lines([{"text": "x" * 600}, *LARGE[:200]])
    assert max(numbers(load(write("c.jsonl.gz", gzip.compress(lines.encode())), window=400))) < 70
    assert "first 20,000 characters" in caplog.text and "lines longer than 500" in caplog.text
