"""What OpenVINO's CPU plugin made of a graph, and that plugin as a stand-in for an NPU."""

from collections import Counter

import torch

from llmc.runtime.engines.openvino import openvino


def kernels(request) -> Counter:
    """The kernels that a request runs. A matrix product's name ends in the type that its weights have in memory."""
    found = Counter()
    for node in request.get_compiled_model().get_runtime_model().get_ops():
        kind = node.get_rt_info()["layerType"].astype(str)
        found[f"{kind} {node.get_input_element_type(1).get_type_name()}" if kind == "FullyConnected" else kind] += 1
    return found


def has_vnni() -> bool:
    features = torch.cpu.get_capabilities()
    return bool(features.get("avx512_vnni") or features.get("avx_vnni"))


class CpuAsNpu(openvino.Core):
    """The CPU plugin under the NPU's name: its blobs and its memory stand in for those that only a chip has."""

    def __init__(self):
        super().__init__()
        self.compiled = self.imported = 0
        self.allocated = []

    def get_property(self, device, name):
        return {"DEVICE_ARCHITECTURE": "4000", "SUPPORTED_PROPERTIES": {}, "NPU_MAX_TILES": 6}[name]

    def compile_model(self, model, device, properties):
        self.compiled += 1
        return super().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})

    def import_model(self, blob, device):
        self.imported += 1
        return super().import_model(blob, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})

    def get_default_context(self, device):
        return self

    def create_host_tensor(self, element_type, shape):
        self.allocated.append(openvino.Tensor(element_type, shape))
        self.allocated[-1].data.fill(255)
        return self.allocated[-1]
