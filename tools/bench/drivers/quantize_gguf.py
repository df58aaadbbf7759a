"""Quantizes a GGUF file to Q4_0 with llama.cpp's defaults: FLOAT_FILE OUTPUT_FILE."""

import ctypes
import os
import sys

import llama_cpp

parameters = llama_cpp.llama_model_quantize_default_params()
parameters.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
sys.exit(llama_cpp.llama_model_quantize(*map(os.fsencode, sys.argv[1:]), ctypes.byref(parameters)))
