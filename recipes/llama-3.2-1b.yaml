# Llama-3.2-1B-Instruct in 4 chunks of static ONNX graphs
# The model is gated: accept its terms on the hub, then run `hf auth login`.
model: meta-llama/Llama-3.2-1B-Instruct
targets: [onnx]
precision: A16W4
chunks: 4
shapes: [256t1024c, 1t1024c]
