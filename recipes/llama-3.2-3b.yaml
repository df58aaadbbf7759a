# Llama-3.2-3B-Instruct in 7 chunks of static ONNX graphs
# The model is gated: accept its terms on the hub, then run `hf auth login`.
model: meta-llama/Llama-3.2-3B-Instruct
targets: [onnx]
precision: A16W4
chunks: 7
shapes: [256t1024c, 1t1024c]
