# SmolLM2-135M-Instruct for onnxruntime-genai on the NPU of a Snapdragon X Elite laptop
model: HuggingFaceTB/SmolLM2-135M-Instruct
targets: [qnn-genai]
precision: A16W4
shapes: [256t1024c, 1t1024c]
socs: [sc8380xp]
