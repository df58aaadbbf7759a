# Qwen3.5-0.8B, a hybrid of gated delta nets and attention, for ONNX Runtime and OpenVINO on a CPU
model: Qwen/Qwen3.5-0.8B
targets: [onnx, openvino]
precision: A8W4
context: 4096
