# SmolLM2-135M-Instruct for Qualcomm's NPU in the Snapdragon 8 Gen 3
model: HuggingFaceTB/SmolLM2-135M-Instruct
targets: [qnn]
precision: A16W4
shapes: [256t1024c, 1t1024c]
socs: [sm8650]
