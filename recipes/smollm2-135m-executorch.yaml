# SmolLM2-135M-Instruct for ExecuTorch with XNNPACK
# XNNPACK takes quantized weights only with 8-bit activations.
model: HuggingFaceTB/SmolLM2-135M-Instruct
targets: [executorch]
precision: A8W4
shapes: [256t1024c, 1t1024c]
