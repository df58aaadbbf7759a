import pytest
from hypothesis import given, strategies as st

from llmc.errors import InputError
from llmc.inputs.textfile import open_text, read_text

ENCODINGS = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("mark", ["", "\ufeff", "\ufeff\ufeff"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("text", ["a: 1\n", "café 🙂\n\nпривет мир\n" * 4000, "你好，世界。今天天气很好\n"], ids=len)
def test_every_encoding_gives_the_same_text(tmp_path, encoding, mark, ending, text):
    path = tmp_path / "file"
    path.write_bytes((mark + text.replace("\n", ending)).encode(encoding))
    assert read_text(path, 10**6) == text
    with open_text(path) as stream:
        assert list(stream) == text.splitlines(keepends=True)


@pytest.mark.parametrize("content", [b"", b"\xef\xbb\xbf", b"\xff\xfe"])
def test_an_empty_file(tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    assert read_text(tmp_path / "file", 10) == ""


@pytest.mark.parametrize("bad", [b"a\0b", b"cut \xf0\x9f"])
@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b"\r"])
def test_bytes_that_are_not_text_are_reported_with_their_line(tmp_path, bad, ending):
    path = tmp_path / "file"
    path.write_bytes(b"\xef\xbb\xbf" + (b"fine" + ending) * 30_000 + bad)
    with pytest.raises(InputError, match="file, line 30001: this is not UTF-8"):
        read_text(path, 10**6)
    with open_text(path) as stream:
        assert stream.readline() == "fine\n"
        with pytest.raises(InputError, match="line 30001"):
            stream.read()


@pytest.mark.parametrize("text", ["é", "café", "naïve", "Où?\n", "£5", "½ cup", "Ærø å", "It’s “fine” – ok…", "20 °C"])
def test_short_western_text_is_read_in_utf_8_and_with_a_warning_in_windows_1252(tmp_path, caplog, text):
    for encoding in ("utf-8", "cp1252"):
        (tmp_path / "file").write_bytes(text.encode(encoding))
        assert read_text(tmp_path / "file", 100) == text
        assert ("read as Windows-1252" in caplog.text) == (encoding == "cp1252")


@pytest.mark.parametrize("text", ["\x1b[31mred\x1b[0m", "%PDF-1.4 means?", "a +AGE- b", "# coding: latin-1\ncafé"])
def test_utf_8_that_looks_like_something_else_is_read_as_written(tmp_path, text):
    (tmp_path / "file").write_bytes(text.encode())
    assert read_text(tmp_path / "file", 100) == text


def test_a_stream_that_starts_with_megabytes_of_ascii_is_utf_8(tmp_path):
    (tmp_path / "file").write_bytes(b"plain\n" * 700_000 + "café".encode())
    with open_text(tmp_path / "file") as stream:
        assert stream.read().endswith("café")


def test_the_limit_and_paths_that_are_no_file(tmp_path):
    (tmp_path / "file").write_text("x" * 2000)
    assert len(read_text(tmp_path / "file", 2000)) == 2000
    for name, message in {"file": r"over the limit of 2\.0 kB", "gone": "does not exist", "": "is a folder"}.items():
        with pytest.raises(InputError, match=message):
            read_text(tmp_path / name, 1999)


def test_any_bytes_give_clean_text_or_an_input_error(tmp_path):
    @given(st.sampled_from([b"", b"\xff\xfe", b"\xfe\xff", b"\xff\xfe\0\0"]), st.binary(max_size=40))
    def check(mark, content):
        (tmp_path / "file").write_bytes(mark + content)
        try:
            assert not {"\0", "\r"} & set(read_text(tmp_path / "file", 100))
        except InputError as error:
            assert "line" in str(error)

    check()
