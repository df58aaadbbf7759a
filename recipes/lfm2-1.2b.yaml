# LFM2-1.2B, a hybrid of short convolutions and attention, for ExecuTorch on a phone's CPU
model: LiquidAI/LFM2-1.2B
targets: [executorch]
precision: A8W4
context: 4096
