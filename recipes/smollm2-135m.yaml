# SmolLM2-135M-Instruct for ONNX Runtime on a CPU
model: HuggingFaceTB/SmolLM2-135M-Instruct
targets: [onnx]
precision: A8W4
shapes: [256t1024c, 1t1024c]
