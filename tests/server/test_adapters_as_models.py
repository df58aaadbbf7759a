import numpy as np
import pytest
from scipy.special import log_softmax

import llmc
from tests.support.adapters import NARROW, greedy_of, logits_of, peft_model, save_adapter
from tests.support.assistants import ask
from tests.support.models import TOKENIZER_SIZE, tiny_model
from tests.support.serving import serving


@pytest.mark.filterwarnings("ignore:deprecated")
def test_the_base_and_an_adapter_answer_and_score_in_turns_as_in_peft(tmp_path):
    source = tiny_model(tmp_path / "source")
    adapter = save_adapter(source, tmp_path / "poet", spread=0.2, **NARROW)
    options = {"precision": "FP32", "shapes": "8t32c,1t32c", "adapters": {"poet": adapter}, "verify": False}
    bundle = llmc.export(source, output=tmp_path / "bundle", targets="onnx", **options)
    session, replies = llmc.load(bundle), set()
    ids = session.encode(ask("Write a line."))
    with serving(bundle.path, tmp_path, "--model-name", "base", "--no-repeatable") as server:
        assert [(model.id, model.parent) for model in server.client.models.list()] == [("base", None), ("poet", "base")]
        for name, folder in [("poet", adapter), ("base", None), ("poet", adapter)]:
            reference = peft_model(source, folder)
            greedy = greedy_of(reference, ids, 6, TOKENIZER_SIZE)
            reply = server.client.chat.completions.create(model=name, messages=ask("Write a line."), max_tokens=6)
            assert (reply.model, reply.choices[0].message.content) == (name, session.tokenizer.decode(greedy))
            replies.add(tuple(greedy))

            scored = server.client.completions.create(model=name, prompt=ids, max_tokens=0, echo=True, logprobs=0)
            expected = log_softmax(logits_of(reference, ids), axis=1)[range(len(ids) - 1), ids[1:]]
            np.testing.assert_allclose(scored.choices[0].logprobs.token_logprobs[1:], expected, atol=3e-4)

            repeatable = session.generate(ids, 6, repeatable=True, adapter=folder and name)
            assert [piece.id for piece in repeatable] == greedy
    assert len(replies) == 2
