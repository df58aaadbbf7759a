"""Text in a bundle: the tokenizer, the chat template, and the pieces of a reply."""

from llmc.runtime.text.chat_options import ChatOptions, Documents, Tools
from llmc.runtime.text.messages import Messages
from llmc.runtime.text.tokenizer import (
    CHAT_TEMPLATE_NAME,
    GENERATION_CONFIG_NAME,
    NAMED_TEMPLATES_FOLDER,
    TOKENIZER_CONFIG_NAME,
    TOKENIZER_NAME,
    Tokenizer,
)

__all__ = [
    "CHAT_TEMPLATE_NAME",
    "GENERATION_CONFIG_NAME",
    "NAMED_TEMPLATES_FOLDER",
    "TOKENIZER_CONFIG_NAME",
    "TOKENIZER_NAME",
    "ChatOptions",
    "Documents",
    "Messages",
    "Tokenizer",
    "Tools",
]
