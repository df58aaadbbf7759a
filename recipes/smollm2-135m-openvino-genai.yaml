# SmolLM2-135M-Instruct as a folder that OpenVINO GenAI loads
model: HuggingFaceTB/SmolLM2-135M-Instruct
targets: [openvino-genai]
precision: A16W4
shapes: [1t4096c]  # only the cache size counts: it is the context length
