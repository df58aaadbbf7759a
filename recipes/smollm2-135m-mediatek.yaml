# SmolLM2-135M-Instruct for MediaTek's runner
# Add --soc mt6991 to compile for the NPU, with LLMC_MTK_PYTHON naming the interpreter that has MediaTek's SDK.
model: HuggingFaceTB/SmolLM2-135M-Instruct
targets: [mediatek]
precision: A16W4
chunks: 3
shapes: [256t1024c, 1t1024c]
