# granite-3.1-1b-a400m-instruct, a mixture of 32 experts, for ONNX Runtime on a CPU
model: ibm-granite/granite-3.1-1b-a400m-instruct
targets: [onnx]
precision: A8W4
context: 4096
