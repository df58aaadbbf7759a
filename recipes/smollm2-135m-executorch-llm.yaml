# SmolLM2-135M-Instruct as one file for ExecuTorch's LLM runner on Android, iOS and Python
model: HuggingFaceTB/SmolLM2-135M-Instruct
targets: [executorch-llm]
precision: A8W4
