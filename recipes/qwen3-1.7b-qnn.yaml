# Qwen3-1.7B for Qualcomm's NPU in the Snapdragon 8 Elite
model: Qwen/Qwen3-1.7B
targets: [qnn]
precision: A16W4
chunks: 4
shapes: [256t1024c, 1t1024c]
socs: [sm8750]
