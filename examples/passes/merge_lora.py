"""Merges a PEFT LoRA adapter as the weights stream past, so that no merged checkpoint is ever held or saved."""

import json
from dataclasses import dataclass
from pathlib import Path

import llmc


@dataclass(frozen=True)
class MergeLora(llmc.Pass):
    """Adds a LoRA adapter's update to each matrix that it adapts: W + scale * B @ A.

    A tied embedding and head come apart if either is adapted, as they do while peft runs the adapter.
    """

    adapter: Path  # the folder that `save_pretrained` wrote
    changes_model = True

    def run(self, program: llmc.Program, context: llmc.Context) -> llmc.Program:
        config = read_config(self.adapter / "adapter_config.json")
        stored = context.open_safetensors(self.adapter / "adapter_model.safetensors")
        unused = {name.removeprefix("base_model.model."): weight for name, weight in stored.items()}

        def merge(node: llmc.Node) -> llmc.Node | None:
            if node.op == "linear" and f"{node.module}.lora_A.weight" in unused:
                up, down = (unused.pop(f"{node.module}.lora_{part}.weight") for part in "BA")
            elif node.op == "embedding" and f"{node.module}.lora_embedding_A" in unused:
                up, down = (llmc.TransposedWeight(unused.pop(f"{node.module}.lora_embedding_{part}")) for part in "AB")
            else:
                return None
            base = unused.pop(f"{node.module}.base_layer.weight", node.weight)  # peft saves an adapted table too
            if not node.weight.shape == base.shape == (up.rows, down.shape[1]):
                raise llmc.InputError("The adapter is for a model of another size.")
            scale = config["lora_alpha"] / (down.rows**0.5 if config.get("use_rslora") else down.rows)
            merged = llmc.MappedWeight(lambda rows, b, a: rows + scale * b @ a, base, up, whole=[down])
            return node.with_weights(weight=merged)

        program = program.rewrite(merge)
        if unused:
            raise llmc.UnsupportedError(f"The adapter's {min(unused)} is no LoRA factor of a matrix in this model.")
        return program


def read_config(path: Path) -> dict:
    if not path.is_file():
        raise llmc.InputError(f"There is no {path}. Name the folder that peft saved.")
    config = json.loads(path.read_text())
    variants = [key for key in ("use_dora", "alpha_pattern", "alora_invocation_tokens") if config.get(key)]
    if config.get("init_lora_weights", True) not in (True, False, "gaussian"):  # some others alter the base model
        variants.append("init_lora_weights")
    if config.get("peft_type") != "LORA" or variants:
        raise llmc.UnsupportedError(f"Only plain LoRA is merged, not {', '.join(variants) or config.get('peft_type')}.")
    return config
