# SmolLM2-135M-Instruct as a folder that onnxruntime-genai loads
model: HuggingFaceTB/SmolLM2-135M-Instruct
targets: [onnx-genai]
precision: A8W4
