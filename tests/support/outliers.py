"""Tiny models with the outliers that ruin static integer activations."""

from safetensors.torch import load_file, save_file

from tests.support.models import BOS_ID, tiny_model


def _edited(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def huge_start_token(folder, times=1000):
    """A Llama in which one channel of the start token is that many times a usual value."""

    def edit(tensors):
        tensors["model.embed_tokens.weight"][BOS_ID, 5] = 0.125 * times

    return _edited(tiny_model(folder), edit)


def huge_first_positions(folder, times=1000, count=1):
    """A GPT-2, with layer norms and biases, in which one channel is that large whichever tokens come first."""

    def edit(tensors):
        tensors["transformer.wpe.weight"][:count, 5] = 0.125 * times

    return _edited(tiny_model(folder, "gpt2"), edit)


def huge_key_bias(folder):
    """A Qwen2 whose keys are near 300 in a slowly turning channel, and whose values are near 50 in another."""

    def edit(tensors):
        for layer in range(2):
            tensors[f"model.layers.{layer}.self_attn.k_proj.bias"][7] = 300
            tensors[f"model.layers.{layer}.self_attn.v_proj.bias"][3] = 50
            tensors[f"model.layers.{layer}.self_attn.o_proj.weight"][:, [3, 19]] *= 0.02

    return _edited(tiny_model(folder, "qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e6}), edit)
