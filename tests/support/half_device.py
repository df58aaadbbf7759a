"""Models that break in float16, and a device that shows it: it runs OpenVINO graphs op by op, rounding each result."""

import numpy as np
from safetensors.torch import load_file, save_file

import llmc
from llmc.runtime.engines.base import Port
from llmc.runtime.engines.openvino import openvino
from llmc.targets.base import Job
from llmc.targets.openvino.npu import blobs
from llmc.targets.openvino.npu.compiler import Compiler
from llmc.targets.openvino_genai import npu_blob
from tests.support.models import tiny_model

HUGE_TOKEN = 17
LAYER = "model.layers.0."


def altered(folder, change, model_type="llama", **config):
    file = tiny_model(folder / "model", model_type, **config) / "model.safetensors"
    weights = load_file(file)
    change(weights)
    save_file(weights, file, {"format": "pt"})
    return file.parent


def huge_residual(weights):
    weights[LAYER + "mlp.down_proj.weight"] *= 4e4


def huge_embedding(weights):
    weights["model.embed_tokens.weight"] *= 1e5


def squares_overflow(weights):
    weights["transformer.wte.weight"] *= 8
    weights["transformer.h.0.mlp.c_proj.weight"] *= 1000


def one_huge_token(weights):
    weights["model.embed_tokens.weight"][HUGE_TOKEN] *= 1e5


def slow_channel_biases(weights):
    for name in ("q_proj", "k_proj"):
        weights[f"{LAYER}self_attn.{name}.bias"].view(-1, 16)[:, [7, 15]] = 400
    weights[LAYER + "self_attn.k_proj.weight"].view(-1, 16, 64)[:, [7, 15]] *= 0.01


def skip_the_compiler(monkeypatch):
    """Lets an export name a chip with no compiler installed. Each blob is then a few bytes that no test imports."""

    def write_blobs(compiler, chip, sources, properties, folder):
        for source in sources:
            (folder / source.blob).write_bytes(f"{chip} {source.graph}".encode())

    def in_process(*arguments, **settings):
        return Job(*arguments, **settings | {"isolated": False})

    monkeypatch.setattr(Compiler, "find", lambda chip: Compiler(None, "none"))
    monkeypatch.setattr(Compiler, "compile", write_blobs)
    monkeypatch.setattr(blobs, "Job", in_process)
    monkeypatch.setattr(npu_blob, "Job", in_process)


def half_logits(bundle, ids) -> np.ndarray:
    """Only sums inside one op are wider. The embedding stays on the CPU, as it does beside an NPU."""
    session = llmc.load(bundle, threads=1, static=True)
    engine = session.decoder.engine
    on_cpu, lookups = engine.load, engine.target.stages[0].graphs
    engine.load = lambda graph, device: (
        on_cpu(graph, device) if graph in lookups else _HalfGraph(engine._read(graph.file))
    )
    with np.errstate(all="ignore"):
        return session.logits(ids)


def half_pipeline_logits(bundle, ids) -> np.ndarray:
    """Runs one step of an `openvino-genai` model in the same way."""
    model = openvino.Core().read_model(bundle / "openvino-genai" / "openvino_model.xml")
    rows = {"input_ids": ids, "attention_mask": [1] * len(ids), "position_ids": range(len(ids))}
    feed = {name: np.array([row], np.int64) for name, row in rows.items()} | {"beam_idx": np.zeros(1, np.int32)}
    for sink in model.get_sinks():
        model.remove_sink(sink)
    for op in model.get_ops():
        if op.get_type_name() == "ReadValue":  # the KV cache is empty, so appending gives the step's own tokens
            [gathered] = op.output(0).get_target_inputs()
            [joined] = gathered.get_node().output(0).get_target_inputs()
            joined.get_node().output(0).replace(joined.get_node().input_value(1))
    model = openvino.Model(model.get_results(), model.get_parameters())
    model.reshape({name: list(array.shape) for name, array in feed.items()})
    manager = openvino.passes.Manager()
    manager.register_pass(openvino.passes.ConstantFolding())
    manager.run_passes(model)
    with np.errstate(all="ignore"):
        return _HalfGraph(model).run(feed)["logits"][0]


class _HalfGraph:
    def __init__(self, model):
        self._model = model
        self.inputs = {port.any_name: Port(tuple(port.shape), port.element_type.to_dtype()) for port in model.inputs}

    def run(self, feed):
        values = {}
        for op in self._model.get_ordered_ops():
            inputs = [values[port.get_node().get_instance_id(), port.get_index()] for port in op.input_values()]
            for index, tensor in enumerate(_evaluate(op, inputs, feed)):
                if tensor.element_type == openvino.Type.f32:
                    tensor = openvino.Tensor(np.array(tensor.data.astype(np.float16), np.float32))
                values[op.get_instance_id(), index] = tensor
        return {
            name: values[port.get_node().get_instance_id(), 0].data.copy()
            for port in self._model.outputs
            for name in port.names
        }


def _evaluate(op, inputs, feed):
    kind = op.get_type_name()
    if kind == "Parameter":
        return [openvino.Tensor(feed[op.output(0).any_name].copy())]
    if kind == "Constant":
        return [op.get_tensor_view()]
    if kind == "MatMul":  # OpenVINO's reference takes minutes on a real model
        return [openvino.Tensor(inputs[0].data @ (inputs[1].data.mT if op.get_transpose_b() else inputs[1].data))]
    if kind == "ScaledDotProductAttention":
        query, key, value, mask, scale = (tensor.data for tensor in inputs)
        scores = ((query * scale) @ key.mT + mask).astype(np.float16).astype(np.float32)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        return [openvino.Tensor(shares / shares.sum(-1, keepdims=True) @ value)]
    if kind == "CumSum":
        return [openvino.Tensor(inputs[0].data.cumsum(int(inputs[1].data)))]
    if kind == "MVN":
        centred = (inputs[0].data - inputs[0].data.mean(-1, keepdims=True)).astype(np.float16)
        variance = np.square(centred).mean(-1, keepdims=True) + np.float16(op.get_attributes()["eps"])
        return [openvino.Tensor((centred / np.sqrt(variance)).astype(np.float32))]
    outputs = [openvino.Tensor(port.get_element_type(), port.get_shape()) for port in op.outputs()]
    assert op.evaluate(outputs, inputs), f"OpenVINO has no reference for {kind}"
    return outputs
