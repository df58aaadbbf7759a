"""Writes the README's figures from the tables in docs/, so that the two cannot disagree."""

from __future__ import annotations

from tools.bench import pages

README = pages.DOCS.parent / "README.md"


def _figure(block: str, row: str, column: str) -> str:
    """Returns a cell without its range. `row` is how the row's first cell starts."""
    header, _, *rows = pages.read_table(block)
    return next(cells for cells in rows if cells[0].startswith(row))[header.index(column)].split()[0]


def text() -> str:
    builder, optimum = (_figure("export 1.7B", x, "time over llmc's") for x in ("onnxruntime-genai", "optimum-intel"))
    ours, theirs = (_figure("export 1.7B", tool, "peak MiB") for tool in ("llmc -t onnx", "onnxruntime-genai"))
    size, kl = (_figure("sizes", "`--max-size 105MB`", column) for column in ("MB", "KL"))
    mixture, q4_0 = (_figure("granite", tool, "KL") for tool in ("llmc", "llama.cpp"))
    prefill, decode = (_figure("native 135M", row, "over the fastest peer") for row in ("prefill", "decode,"))
    return "\n".join(
        [
            f"- **[Export](docs/performance.md#export):** SmolLM2-1.7B goes to 4 bits {builder} times as fast as with "
            f"onnxruntime-genai's builder,\n  in {ours} MiB against {theirs}, and {optimum} times as fast as with "
            "optimum-intel.",
            "- **[Memory](docs/memory.md#results):** a random checkpoint of Llama-3.2-3B's size is calibrated, "
            f"exported and verified in\n  {_figure('large calibration', '3B', 'peak MiB')} MiB. Without calibration or "
            f"verification it takes {_figure('growth', '3B width, 40', 'peak MiB')} MiB, even with 40 layers.",
            f"- **[Accuracy](docs/quantization.md#results):** SmolLM2-135M in {size} MB has a KL of {kl} from the "
            f"float model. In 4 bits,\n  [Granite's mixture](docs/mixtures-and-hybrids.md#results) has {mixture}, "
            f"where llama.cpp's Q4_0 has {q4_0}.",
            f"- **[Generation](docs/targets/native.md#figures):** on `native`, SmolLM2-135M decodes {decode} times and "
            f"prefills {prefill} times as fast as on\n  "
            "the fastest of llama.cpp, onnxruntime-genai and OpenVINO GenAI.",
        ]
    )


def write() -> None:
    pages.replace_block(README, "headlines", text())
