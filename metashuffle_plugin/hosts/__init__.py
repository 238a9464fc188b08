"""What the adapters for vLLM, SGLang and Transformers share."""
