import pytest
import tokenizers
from hypothesis import given, settings, strategies as st
from tokenizers import decoders, models, pre_tokenizers

from llmc.runtime.text import Tokenizer
from llmc.runtime.text.pieces import PieceWriter
from tests.support.models import tiny_tokenizer


def sentencepiece_style(decoder):
    """Spaces are spelled inside words, the first is dropped, and unknown characters fall back to bytes."""
    words = ["▁", "a", "b", "▁a", "▁b", "▁▁", "<s>", "."]
    vocabulary = words + [f"<0x{byte:02X}>" for byte in range(256)]
    merges = [("▁", "a"), ("▁", "b"), ("▁", "▁")]
    backend = tokenizers.Tokenizer(models.BPE({t: i for i, t in enumerate(vocabulary)}, merges, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence(decoder)
    backend.add_special_tokens(["<s>"])
    return backend


BACKENDS = {
    "byte-level": lambda: tiny_tokenizer().backend_tokenizer,
    "byte-fallback": lambda: sentencepiece_style(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    ),
    "metaspace": lambda: sentencepiece_style([decoders.Metaspace(), decoders.ByteFallback()]),
}


@pytest.fixture(scope="module", params=BACKENDS)
def tokenizer(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    BACKENDS[request.param]().save(str(folder / "tokenizer.json"))
    return Tokenizer(folder)


def write(tokenizer, ids, stop=(), after=()):
    writer, pieces = PieceWriter(tokenizer, stop, after), []
    for token in ids:
        pieces += writer.push(token)
        if writer.stopped:
            break
    return pieces + writer.finish(), writer.stopped


def test_characters_split_over_tokens_arrive_whole(tokenizer):
    text = "a 🙂🙂 日本語  b é."
    ids = tokenizer.encode(text)
    pieces, _ = write(tokenizer, ids)
    assert len(ids) > len(text)
    assert "".join(piece.text for piece in pieces) == text


def test_plain_words_are_not_held_back(tokenizer):
    writer = PieceWriter(tokenizer, ["STOP"])
    assert [len(writer.push(token)) for token in tokenizer.encode("a b a")] == [1, 1, 1]


@settings(max_examples=150)
@given(st.data())
def test_any_tokens_join_to_their_whole_decoding(tokenizer, data):
    runs = [tokenizer.encode(text) for text in ("🙂", "é", " a", "  ", "<s>", "b\n")]
    run = st.sampled_from(runs + [run[:-1] for run in runs]) | st.lists(st.integers(0, 319), max_size=3)
    ids = [token for tokens in data.draw(st.lists(run, max_size=8)) for token in tokens]
    pieces, _ = write(tokenizer, ids)
    assert [piece.id for piece in pieces] == ids
    assert "".join(piece.text for piece in pieces) == tokenizer.decode(ids)


@given(st.text("ab 🙂\n", max_size=20), st.text("ab 🙂\n", min_size=1, max_size=3))
def test_text_ends_just_before_a_stop_string_wherever_the_token_edges_fall(tokenizer, text, stop):
    ids = tokenizer.encode(text)
    before, found, _ = tokenizer.decode(ids).partition(stop)
    pieces, stopped = write(tokenizer, ids, [stop, "never"])
    assert ("".join(piece.text for piece in pieces), stopped) == (before, bool(found))
    assert [piece.id for piece in pieces] == ids[: len(pieces)]


@given(st.text("ab 🙂\n", max_size=10), st.text("ab 🙂\n", max_size=10), st.booleans())
def test_a_prompt_and_its_continuation_join_to_the_text_of_both(tokenizer, first, second, starts):
    prompt, reply = tokenizer.encode("<s>" * starts + first), tokenizer.encode(second)
    pieces, _ = write(tokenizer, reply, after=prompt)
    assert tokenizer.decode(prompt) + "".join(piece.text for piece in pieces) == tokenizer.decode(prompt + reply)


@given(st.lists(st.sampled_from(["a", "\n", "🙂", "<s>"]), max_size=8), st.sampled_from(["<s>", "\n<s>", "<s>a", "<s"]))
def test_a_stop_string_may_spell_a_special_token(tokenizer, words, stop):
    ids = tokenizer.encode("b" + "".join(words))
    before, found, _ = tokenizer.decode(ids, special_tokens=True).partition(stop)
    pieces, stopped = write(tokenizer, ids, [stop])
    assert ("".join(piece.text for piece in pieces), stopped) == (before.replace("<s>", ""), bool(found))
