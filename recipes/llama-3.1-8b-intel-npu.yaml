# Llama-3.1-8B-Instruct for Intel's NPU 4000 (Lunar Lake)
# The model is gated: accept its terms on the hub, then run `hf auth login`.
# Where the installed OpenVINO has no NPU compiler, set LLMC_NPU_PYTHON to a Python that has one.
model: meta-llama/Llama-3.1-8B-Instruct
targets: [openvino]
precision: A16W4
shapes: [256t1024c, 1t1024c]
socs: [npu4000]
