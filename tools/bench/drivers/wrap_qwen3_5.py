"""Puts a Qwen3.5 text model beside a tiny vision tower, the only form that the stock builder takes: MODEL FOLDER."""

import sys

import torch
import transformers

model, folder = sys.argv[1:]
text = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
text.config.rope_parameters |= {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
config = transformers.Qwen3_5Config(text_config=text.config.to_dict(), vision_config=vision, tie_word_embeddings=True)
with torch.device("meta"):
    whole = transformers.Qwen3_5ForConditionalGeneration(config)
whole.model.visual = type(whole.model.visual)(config.vision_config)
whole.model.language_model, whole.lm_head, whole.generation_config = text.model, text.lm_head, text.generation_config
whole.save_pretrained(folder)
transformers.AutoTokenizer.from_pretrained(model).save_pretrained(folder)
