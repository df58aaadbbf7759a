"""What OpenVINO's CPU plugin made of a graph."""

from collections import Counter

import torch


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
