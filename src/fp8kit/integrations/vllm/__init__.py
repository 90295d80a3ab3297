"""The vLLM plugin behind `--quantization fp8kit`."""


def register() -> None:
    """Every vLLM process calls this, with or without the flag, so it loads no layer's code."""
    from vllm.model_executor.layers.quantization import register_quantization_config

    from fp8kit.integrations.vllm.config import Fp8KitConfig
    from fp8kit.integrations.vllm.layer_plans import METHOD

    register_quantization_config(METHOD)(Fp8KitConfig)
