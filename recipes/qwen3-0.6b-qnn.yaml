# Qwen3-0.6B for Qualcomm's NPU in the Snapdragon 8 Gen 3
model: Qwen/Qwen3-0.6B
targets: [qnn]
precision: A16W4
chunks: 2
shapes: [256t1024c, 1t1024c]
socs: [sm8650]
