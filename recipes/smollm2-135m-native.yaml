# SmolLM2-135M-Instruct for llmc's own C runtime, on any CPU
model: HuggingFaceTB/SmolLM2-135M-Instruct
targets: [native]
precision: A8W4
context: 4096
