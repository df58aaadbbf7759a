"""Files for MediaTek's LLM runner in ExecuTorch, `mtk_llama_executor_runner`."""

from llmc.targets import lazy_target

__getattr__ = lazy_target(__name__, "MediaTekTarget")
