# SmolLM2-135M-Instruct for OpenVINO
model: HuggingFaceTB/SmolLM2-135M-Instruct
targets: [openvino]
precision: A16W4
shapes: [256t1024c, 1t1024c]
