import numpy as np
import pytest
import torch

from llmc.compiler.checkpoint import StoredTensor, open_checkpoint
from llmc.compiler.trace import SourceNetwork
from llmc.verification import reference
from llmc.verification.reference import Reference
from tests.support.models import reference_logits, tiny_model

IDS = torch.randint(320, (3, 12), generator=torch.Generator().manual_seed(0))


def streamed(folder):
    return Reference(SourceNetwork(open_checkpoint(folder), str))


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("gpt2", {}),  # transposed matrices and learned positions
        ("gemma2", {"final_logit_softcapping": 1.0, "sliding_window": 4}),  # the head is not the last step
        ("phi", {}),  # a head with a bias
        ("cohere", {"logit_scale": 0.5}),
        ("opt", {"ffn_dim": 128, "word_embed_proj_dim": 32}),  # a projection between the last norm and the head
        ("falcon", {}),  # multiplies by `weight.T` itself
    ],
)
def test_streaming_gives_the_logits_of_the_loaded_model(tmp_path, monkeypatch, family, config):
    monkeypatch.setattr(reference, "TILE_ELEMENTS", 1500)
    folder = tiny_model(tmp_path, family, **config)
    model = streamed(folder)
    final = model.run(IDS).final
    logits = torch.cat([model.logits(final, 0, 101), model.logits(final, 101, 320)], 1)
    expected = np.concatenate([reference_logits(folder, ids) for ids in IDS])
    np.testing.assert_allclose(logits, expected, atol=5e-5)


def test_each_matrix_is_read_once_and_in_tiles(tmp_path, monkeypatch):
    monkeypatch.setattr(reference, "TILE_ELEMENTS", 1024)
    model = streamed(tiny_model(tmp_path, tie_word_embeddings=False))
    sizes, read = {}, StoredTensor.read

    def counting(tensor, *rows):
        result = read(tensor, *rows)
        sizes.setdefault(tensor.name, []).append(result.numel())
        return result

    monkeypatch.setattr(StoredTensor, "read", counting)
    model.run(IDS)
    assert max(map(max, sizes.values())) <= 1024
    assert sum(sizes["model.layers.1.mlp.up_proj.weight"]) == 128 * 64
    assert sum(sizes["model.embed_tokens.weight"]) == len(IDS.unique()) * 64
    assert "lm_head.weight" not in sizes
