"""Code put into a Llama is either recorded exactly or refused."""

import pytest
import torch
from torch.nn import functional
from transformers.models.llama import modeling_llama

from llmc.errors import UnsupportedError
from tests.support.tracing import assert_interpreted_as_transformers, assert_runs_as_transformers, export_fp32, traced


def positions(x):
    return torch.arange(x.shape[1])[:, None]


def assign_to_a_slice(mlp, x):
    y = x.clone()
    y[..., 8:40][..., :8] = x[..., :8].tanh()
    y[..., 50:] *= 2
    return y


def fill_an_empty_tensor(mlp, x):
    y = torch.empty_like(x)
    y[..., 24:], y[..., :24] = x[..., :40], x[..., 40:]
    return y


def change_a_table_after_use(mlp, x):
    table = torch.ones(64)
    y = x * table
    table += 1
    return y + table


def write_through_a_transpose(mlp, x):
    y = x.clone()
    y.transpose(1, 2).mul_(2)
    return y


def write_under_a_view(mlp, x):
    y = x.clone()
    view = y[..., :32]
    y += 1
    return torch.cat([view, view], -1)


def write_into_a_possible_copy(mlp, x):
    y = x.view(1, -1, 8, 8).transpose(2, 3)
    y.contiguous().mul_(2)
    return y.flatten(2)


def swap_a_weight_s_data(mlp, x):
    mlp.down_proj.weight.data = mlp.down_proj.weight.data * 2
    return mlp.down_proj(mlp.up_proj(x))


def fill_half_of_an_empty_tensor(mlp, x):
    y = torch.empty_like(x)
    y[..., :32] = x[..., :32]
    return y


def route(mlp, x):
    shares, chosen = mlp.up_proj(x).view(-1, mlp.intermediate_size)[:, :64].softmax(-1).topk(8)
    picked = x[0].gather(1, chosen) * shares / shares.sum(-1, keepdim=True)
    return picked.repeat(1, 8)[None]


def rank_groups(mlp, x):
    groups = x.view(1, -1, 16, 4)
    smallest, where = groups.topk(2, dim=2, largest=False)
    best = groups.max(2, keepdim=True)
    return torch.cat(
        [smallest, where.float(), best.values, best.indices.float(), groups.softmax(2)[:, :, 6:]], 2
    ).flatten(2)


EXACT = {
    "arithmetic on indices": lambda mlp, x: x + (x.argmax(-1, True) * 2 - 5) // 7 * 0.1,
    "weights picked by indices": lambda mlp, x: mlp.up_proj.weight[x.argmax(-1)],
    "a constant joined to activations": lambda mlp, x: torch.cat([x[..., 4:], torch.ones_like(x[..., :4])], -1),
    "maxima": lambda mlp, x: (
        x.max(x.tanh()) - x.view(1, -1, 8, 8).amax((2, 3))[..., None] + x.argmax(-1, True).float() / 64
    ),
    "strides and stacks": lambda mlp, x: torch.stack([x[..., 1::2], -x[..., ::2]], -1).flatten(-2),
    "transposes and repeats": lambda mlp, x: (
        x.view(1, -1, 4, 16).transpose(2, 3)[..., :2].repeat(1, 1, 1, 2).flatten(2)
    ),
    "statistics": lambda mlp, x: x / x.std(-1, keepdim=True) + x.var(-1, unbiased=False)[..., None],
    "branches by value": lambda mlp, x: torch.where(x >= 0.5, x.exp(), 3.0) + x.masked_fill(x < 0, 1.0),
    "small matrices": lambda mlp, x: (x.view(1, -1, 8, 8) @ x.view(1, -1, 8, 8).tanh()).flatten(2),
    "a table by position": lambda mlp, x: x * (positions(x) / 9).cos(),
    "a table that starts flat": lambda mlp, x: x * (1 + positions(x) // 10),
    "a learned table": lambda mlp, x: x + mlp.up_proj.weight[2 : 2 + x.shape[1]],
    "a learned table, indexed": lambda mlp, x: x + mlp.up_proj.weight[positions(x).T],
    "computed weights": lambda mlp, x: x @ (mlp.up_proj.weight.T @ mlp.down_proj.weight.T.abs() / 9),
    "an expanded weight": lambda mlp, x: x[..., :1] + mlp.up_proj.weight[:1, :1].expand_as(x),
    **{case.__name__: case for case in (assign_to_a_slice, fill_an_empty_tensor, change_a_table_after_use)},
    **{case.__name__: case for case in (route, rank_groups)},
}

REFUSED = {
    "a mean over tokens": (lambda mlp, x: x - x.mean(1, keepdim=True), "mixes tokens"),
    "a shift": (lambda mlp, x: torch.cat([x[:, :1], x[:, :-1]], 1), "mixes tokens"),
    "a softmax over tokens": (lambda mlp, x: x.softmax(1), "mixes tokens"),
    "a maximum over tokens": (lambda mlp, x: x - x.amax(1, keepdim=True), "mixes tokens"),
    "the best tokens": (lambda mlp, x: x + x.topk(1, dim=1).values, "mixes tokens"),
    "a remainder of indices": (lambda mlp, x: x + x.argmax(-1, True) % 2, "routing each token"),
    "a running sum": (lambda mlp, x: x.cumsum(1), "mixes tokens"),
    "a reshape across tokens": (lambda mlp, x: x.reshape(1, 64, -1).transpose(1, 2), "mixes tokens"),
    "an unknown op": (lambda mlp, x: x.sin(), "module model.layers.0.mlp uses the operation sin"),
    "a branch on activations": (lambda mlp, x: x if x[..., 0].tolist() else -x, "values of its activations"),
    "a branch on weights": (lambda mlp, x: x * mlp.up_proj.weight.sum().item(), "values of its weights"),
    "a cast to integers": (lambda mlp, x: x.int().float(), "casts"),
    "a cast to 8 bits": (lambda mlp, x: x.to(torch.float8_e4m3fn).float(), "casts"),
    "a write into a weight": (lambda mlp, x: x @ mlp.down_proj.weight.mul_(2)[:, :64], "overwrites a weight"),
    "a branch on the length": (lambda mlp, x: x.tanh() if x.shape[1] > 12 else x.sigmoid(), "at most 12c"),
    "other wiring when long": (lambda mlp, x: x.tanh() - x if x.shape[1] > 12 else -(x - x.tanh()), "at most 12c"),
    "another weight when long": (
        lambda mlp, x: (mlp.up_proj if x.shape[1] > 12 else mlp.gate_proj)(x)[..., :64],
        "at most 12c",
    ),
    "late rows that need the length": (lambda mlp, x: x + (positions(x) > 9) / x.shape[1], "at most 11c"),
    "a scale by the length": (lambda mlp, x: x / x.shape[1], "each length"),
    "a table counted from its end": (lambda mlp, x: x + mlp.up_proj.weight[-x.shape[1] :], "each length"),
    **{
        case.__name__: (case, "writes into a view")
        for case in (write_through_a_transpose, write_under_a_view, write_into_a_possible_copy)
    },
    "a swap of a weight's data": (swap_a_weight_s_data, "through .data"),
    "a half-filled tensor": (fill_half_of_an_empty_tensor, "fills an empty tensor"),
}


@pytest.mark.parametrize("case", EXACT)
def test_code_is_recorded_exactly(llama, monkeypatch, case):
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", EXACT[case])
    assert_interpreted_as_transformers(llama)


@pytest.mark.parametrize(
    "target",
    [
        "onnx",
        *(
            pytest.param(name, marks=pytest.mark.full)
            for name in ("openvino", "onnx-genai", "openvino-genai", "executorch")
        ),
    ],
)
def test_a_traced_router_exports_and_matches_transformers(llama, monkeypatch, tmp_path, target):
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", route)
    assert_runs_as_transformers(export_fp32(llama, output=tmp_path / "bundle", targets=[target]), llama, target)


@pytest.mark.parametrize("case", REFUSED)
def test_code_that_the_ir_cannot_hold_is_refused(llama, monkeypatch, case):
    forward, reason = REFUSED[case]
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", forward)
    with pytest.raises(UnsupportedError, match=reason):
        traced(llama)


def distance(q):
    return torch.arange(q.shape[-2])[:, None] - torch.arange(q.shape[-2])


def scores(q, k):
    return q @ modeling_llama.repeat_kv(k, 2).mT


def attend(logits, v):
    return logits.softmax(-1) @ modeling_llama.repeat_kv(v, 2)


def grouped(q, k, v, mask):
    weights = (q.unflatten(1, (2, 2)) @ k[:, :, None].mT + mask).softmax(-1)
    return (weights @ v[:, :, None]).flatten(1, 2)


def in_place(q, k, v, mask):
    logits = scores(q, k)
    logits /= 3
    return attend(logits.masked_fill_(distance(q) < 0, -1e9), v)


sdpa = functional.scaled_dot_product_attention

# name -> the function, and the attention node's window, cap and count of key heads
ATTENTION = {
    "grouped by broadcasting": (grouped, (0, 0, 2)),
    "in place": (in_place, (0, 0, 2)),
    "a cap": (lambda q, k, v, mask: attend((scores(q, k) / 8).tanh() * 2 + mask, v), (0, 2, 2)),
    "two masks": (lambda q, k, v, mask: attend(scores(q, k).where(distance(q).abs() < 5, -1e30) + mask, v), (5, 0, 2)),
    "a sliced mask": (lambda q, k, v, mask: attend(mask[..., : k.shape[-2]] + scores(q, k), v), (0, 0, 2)),
    "the mask as booleans": (lambda q, k, v, mask: attend(scores(q, k).masked_fill(mask.bool(), -1e9), v), (0, 0, 2)),
    "heads in turn": (lambda q, k, v, mask: attend(q @ k.repeat(1, 2, 1, 1).mT + mask, v), (0, 0, 4)),
    "sdpa, causal": (lambda q, k, v, mask: sdpa(q, k, v, is_causal=True, enable_gqa=True), (0, 0, 2)),
    "sdpa, masked": (lambda q, k, v, mask: sdpa(q, k, v, mask, scale=0.1, enable_gqa=True), (0, 0, 2)),
    "sdpa, booleans": (
        lambda q, k, v, mask: sdpa(q, k, v, (distance(q) >= 0) & (distance(q) < 7), enable_gqa=True),
        (7, 0, 2),
    ),
}


def chunks(q):
    chunk = torch.arange(q.shape[-2]) // 6
    return chunk[:, None] != chunk


NO_ATTENTION = {
    "no mask": (lambda q, k, v, mask: attend(scores(q, k), v), "attend to later ones"),
    "a weak mask": (lambda q, k, v, mask: attend(scores(q, k) - 20.0 * (distance(q) < 0), v), "attend to later ones"),
    "a weakened mask": (lambda q, k, v, mask: attend((scores(q, k) + mask) * 1e-38, v), "scales its attention"),
    "a mask that only zeroes": (lambda q, k, v, mask: attend(scores(q, k) * (distance(q) < 2) + mask, v), "softmax"),
    "a cap after the mask": (lambda q, k, v, mask: attend((scores(q, k) + mask).tanh(), v), "after masking"),
    "an inverted mask": (lambda q, k, v, mask: attend(scores(q, k).where(mask.bool(), -1e9), v), "attention mask"),
    "a clamp": (lambda q, k, v, mask: attend(scores(q, k).clamp(-5, 5) + mask, v), "clamps"),
    "no softmax": (lambda q, k, v, mask: (scores(q, k) + mask) @ q, "without a softmax"),
    "a softmax over queries": (lambda q, k, v, mask: (scores(q, k) + mask).softmax(-2) @ q, "softmax over"),
    "a change after softmax": (lambda q, k, v, mask: (scores(q, k) + mask).softmax(-1).tanh() @ q, "after the softmax"),
    "transposed scores": (lambda q, k, v, mask: attend(scores(q, k).mT + mask, v), "attention"),
    "a window for each head": (
        lambda q, k, v, mask: attend(scores(q, k).where(distance(q) <= torch.arange(4)[:, None, None], -1e9) + mask, v),
        "each attention head",
    ),
    "every other key": (
        lambda q, k, v, mask: attend(scores(q, k).where(distance(q) % 2 == 0, -1e9) + mask, v),
        "neither causal nor a sliding window",
    ),
    "chunks": (lambda q, k, v, mask: attend(scores(q, k).masked_fill(chunks(q), -1e9) + mask, v), "at most 6c"),
    "a window from the length": (
        lambda q, k, v, mask: attend(scores(q, k).where(distance(q) < 2 + q.shape[-2] // 2, -1e9) + mask, v),
        "mask changes form",
    ),
}


def use_attention(monkeypatch, function):
    def eager(module, query, key, value, attention_mask, **_):
        return function(query, key, value, attention_mask).transpose(1, 2), None

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", eager)


@pytest.mark.parametrize("case", ATTENTION)
def test_attention_is_one_node_however_it_is_spelled(llama, monkeypatch, case):
    function, expected = ATTENTION[case]
    use_attention(monkeypatch, function)
    program = traced(llama).program
    found = [
        (node.attrs["window"], node.attrs["softcap"], node.inputs[1].shape[0]) for node in program.find("attention")
    ]
    assert found == [expected] * 2
    assert_interpreted_as_transformers(llama, program)


@pytest.mark.parametrize("case", NO_ATTENTION)
def test_what_only_looks_like_attention_is_refused(llama, monkeypatch, case):
    function, reason = NO_ATTENTION[case]
    use_attention(monkeypatch, function)
    with pytest.raises(UnsupportedError, match=reason):
        traced(llama)


SLOPES = torch.tensor([0.7, 0.3, 0.11, 0.02])[:, None, None]
SINKS = torch.tensor([2.0, -1.0, 0.5, 3.0])[:, None, None]


def keys(q):
    return torch.arange(q.shape[-2])


def attend_with_sinks(logits, v, sinks=SINKS):
    joined = torch.cat([logits, sinks.expand(*logits.shape[:-1], 1)], -1)
    return (joined - joined.amax(-1, keepdim=True)).softmax(-1)[..., :-1] @ modeling_llama.repeat_kv(v, 2)


def sinks_first(logits, v):
    weights = torch.cat([SINKS.expand(*logits.shape[:-1], 1), logits], -1).softmax(-1)
    return weights[..., 1:] @ modeling_llama.repeat_kv(v, 2)


def gate(logits):
    return (logits.logsumexp(-1, keepdim=True) - SINKS).sigmoid()


def gate_after_transposing(logits, v):
    return (attend(logits, v).transpose(1, 2) * gate(logits).transpose(1, 2)).transpose(1, 2)


def grouped_with_alibi(q, k, v, mask):
    return grouped(q, k, v, mask + SLOPES.view(2, 2, 1, 1) * keys(q))


# name -> a function of the scores, the values, the mask and the queries
ALIBI = {
    "by key": lambda s, v, mask, q: attend(s + SLOPES * keys(q) + mask, v),
    "from the last key": lambda s, v, mask, q: attend(s + mask + SLOPES * (keys(q) - q.shape[-2]), v),
    "by absolute distance": lambda s, v, mask, q: attend(s - SLOPES * distance(q).abs() + mask, v),
    "with an offset": lambda s, v, mask, q: attend(s + (SLOPES * keys(q) + 9.3) + mask, v),
    "in two terms": lambda s, v, mask, q: attend(s + SLOPES * keys(q) - SLOPES * keys(q)[:, None] + mask, v),
    "before the scale": lambda s, v, mask, q: attend((s + 4 * SLOPES * keys(q)) / 4 + mask, v),
    "after a cap": lambda s, v, mask, q: attend(s.tanh() * 3 + SLOPES * keys(q) + mask, v),
    "added to the mask": lambda s, v, mask, q: attend(s + (mask + SLOPES * keys(q)), v),
    "in a real mask": lambda s, v, mask, q: attend(s + (-SLOPES * distance(q)).where(distance(q) >= 0, -torch.inf), v),
    "only in a window": lambda s, v, mask, q: attend(
        (s - SLOPES * distance(q).clamp(max=4)).where(distance(q) < 5, -1e9) + mask, v
    ),
}
WITH_SINKS = {
    "joined last": lambda s, v, mask, q: attend_with_sinks(s + mask, v),
    "joined first": lambda s, v, mask, q: sinks_first(s + mask, v),
    "a gate on the result": lambda s, v, mask, q: attend(x := s + mask, v) * gate(x),
    "a gate after transposing": lambda s, v, mask, q: gate_after_transposing(s + mask, v),
    "a gate on the weights": lambda s, v, mask, q: (gate(x := s + mask) * x.softmax(-1)) @ v.repeat_interleave(2, 1),
    "softmax plus one": lambda s, v, mask, q: (
        functional.pad(s + mask, (0, 1)).softmax(-1)[..., :-1] @ v.repeat_interleave(2, 1)
    ),
}
BOTH = {"with ALiBi": lambda s, v, mask, q: attend_with_sinks(s - SLOPES * distance(q) + mask, v)}

OTHER_BIASES = {
    "a curve": (lambda s, v, mask, q: attend(s - SLOPES * distance(q).abs().sqrt() + mask, v), "other than ALiBi"),
    "a clamp": (lambda s, v, mask, q: attend(s - SLOPES * distance(q).clamp(max=9) + mask, v), "at most 10c"),
    "a slight curve": (lambda s, v, mask, q: attend(s + SLOPES * keys(q) ** 1.001 + mask, v), "other than ALiBi"),
    "slopes by query": (lambda s, v, mask, q: attend(s + keys(q)[:, None] * keys(q) + mask, v), "other than ALiBi"),
    "slopes by length": (lambda s, v, mask, q: attend(s + keys(q) / q.shape[-2] + mask, v), "for each length"),
    "ALiBi under a cap": (lambda s, v, mask, q: attend((s + SLOPES * keys(q)).tanh() + mask, v), "caps"),
    "a biased mask as booleans": (
        lambda s, v, mask, q: attend(s.masked_fill((mask + keys(q)).bool(), -1e9), v),
        "attention mask",
    ),
    "a row constant beside sinks": (
        lambda s, v, mask, q: attend_with_sinks(s + SLOPES * keys(q) + mask, v),
        "not zero at the query's own key",
    ),
    "sinks after a shift": (
        lambda s, v, mask, q: attend_with_sinks(s + mask - (s + mask).amax(-1, keepdim=True), v),
        "one sink for each head",
    ),
    "sinks by position": (lambda s, v, mask, q: attend_with_sinks(s + mask, v, keys(q)[:, None]), "one position to"),
    "sinks by token": (lambda s, v, mask, q: attend_with_sinks(s + mask, v, q[..., :1]), "sinks from its activations"),
    "a gate from other scores": (lambda s, v, mask, q: attend(s + mask, v) * gate(s * 2 + mask), "one sink for each"),
    "a gate applied twice": (lambda s, v, mask, q: attend(x := s + mask, v) * gate(x) * gate(x), "one sink for each"),
    "the wrong column dropped": (
        lambda s, v, mask, q: functional.pad(s + mask, (0, 1)).softmax(-1)[..., 1:] @ q,
        "rearranges",
    ),
}


def use_scores(monkeypatch, function):
    use_attention(monkeypatch, lambda q, k, v, mask: function(scores(q, k) / 4, v, mask, q))


@pytest.mark.parametrize("case", ALIBI | WITH_SINKS | BOTH)
def test_alibi_and_sinks_are_found_however_they_are_spelled(llama, monkeypatch, case):
    use_scores(monkeypatch, (ALIBI | WITH_SINKS | BOTH)[case])
    program = traced(llama).program
    roles = {"slopes"} if case in ALIBI else {"sinks"} if case in WITH_SINKS else {"sinks", "slopes"}
    assert [set(node.weights) for node in program.find("attention")] == [roles] * 2
    assert_interpreted_as_transformers(llama, program)


def test_alibi_follows_heads_that_are_grouped_by_broadcasting(llama, monkeypatch):
    use_attention(monkeypatch, grouped_with_alibi)
    assert_interpreted_as_transformers(llama)


@pytest.mark.parametrize("case", OTHER_BIASES)
def test_what_only_looks_like_alibi_or_sinks_is_refused(llama, monkeypatch, case):
    function, reason = OTHER_BIASES[case]
    use_scores(monkeypatch, function)
    with pytest.raises(UnsupportedError, match=reason):
        traced(llama)
