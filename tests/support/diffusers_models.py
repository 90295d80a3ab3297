"""A tiny diffusion transformer."""

import diffusers
import torch


def denoiser():
    return diffusers.SD3Transformer2DModel(
        sample_size=4,
        in_channels=4,
        out_channels=4,
        num_layers=1,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=16,
        caption_projection_dim=16,
        pooled_projection_dim=16,
    ).eval()


@torch.no_grad()
def denoise(model):
    x = torch.linspace(-1, 1, 64)
    return model(x.view(1, 4, 4, 4), x.view(1, 4, 16), x[None, :16], torch.tensor([3])).sample


def flux(**sizes):
    tiny = {
        "in_channels": 4,
        "num_layers": 1,
        "num_single_layers": 1,
        "attention_head_dim": 16,
        "num_attention_heads": 2,
        "joint_attention_dim": 32,
        "pooled_projection_dim": 32,
        "axes_dims_rope": [4, 4, 8],
    }
    return diffusers.FluxTransformer2DModel(**tiny | sizes).eval()


def wan(**sizes):
    tiny = {
        "num_attention_heads": 2,
        "attention_head_dim": 12,
        "in_channels": 4,
        "out_channels": 4,
        "text_dim": 32,
        "freq_dim": 16,
        "ffn_dim": 32,
        "num_layers": 1,
    }
    return diffusers.WanTransformer3DModel(**tiny | sizes).eval()


def qwen_image():
    return diffusers.QwenImageTransformer2DModel(
        in_channels=16,
        out_channels=4,
        num_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=32,
        axes_dims_rope=(8, 4, 4),
    ).eval()


def sdxl():
    return diffusers.UNet2DConditionModel(
        block_out_channels=(16, 32),
        layers_per_block=1,
        sample_size=8,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=2,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=56,
        cross_attention_dim=32,
        norm_num_groups=4,
    ).eval()


DENOISERS = {"flux": flux, "wan": wan, "qwen": qwen_image, "sd3": denoiser, "sdxl": sdxl}


@torch.no_grad()
def step(model):
    """One call of any of DENOISERS, on fixed inputs."""

    def values(*shape):
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(1))
        return noise.to(model.device, model.dtype)

    text, time = values(1, 6, 32), torch.tensor([3], device=model.device)
    if isinstance(model, diffusers.FluxTransformer2DModel):
        places = torch.arange(16.0, device=model.device)[:, None].expand(-1, 3)
        pooled = values(1, 32)
        return model(values(1, 16, 4), text, pooled, time / 9, places, places[:6] * 0).sample
    if isinstance(model, diffusers.WanTransformer3DModel):
        return model(values(1, 4, 2, 4, 4), time, text).sample
    if isinstance(model, diffusers.QwenImageTransformer2DModel):
        return model(values(1, 16, 16), text, timestep=time / 9, img_shapes=[(1, 4, 4)]).sample
    if isinstance(model, diffusers.UNet2DConditionModel):
        added = {"text_embeds": values(1, 32), "time_ids": values(1, 6)}
        return model(values(1, 4, 8, 8), time, text, added_cond_kwargs=added).sample
    return model(values(1, 4, 4, 4), values(1, 6, 16), values(1, 16), time).sample


def assert_near(actual, expected):
    """Sums in another order, as over weights at another alignment, may move an FP8 input a step."""
    assert (actual - expected).norm() < 0.005 * expected.norm()


def flux_pipeline():
    import transformers

    words = ["<pad>", "</s>", "<unk>", "▁a", "▁cat"]
    letters = ["<|startoftext|>", "<|endoftext|>", "a</w>", "c", "a", "t</w>"]
    clip = transformers.CLIPTextConfig(
        vocab_size=8,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        bos_token_id=0,
        eos_token_id=1,
        pad_token_id=1,
    )
    t5 = transformers.T5Config(vocab_size=8, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    vae = diffusers.AutoencoderKL(
        block_out_channels=(8,), latent_channels=1, norm_num_groups=1, shift_factor=0.1
    )
    pipeline = diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=vae.eval(),
        text_encoder=transformers.CLIPTextModel(clip).eval(),
        tokenizer=transformers.CLIPTokenizer(
            {each: number for number, each in enumerate(letters)}, [], model_max_length=8
        ),
        text_encoder_2=transformers.T5EncoderModel(t5).eval(),
        tokenizer_2=transformers.T5Tokenizer([(each, 0.0) for each in words], extra_ids=0),
        transformer=flux(),
    )
    return pipeline


PROMPT = {"prompt": "a cat", "height": 8, "width": 8, "max_sequence_length": 8}


def draw(pipeline):
    pipeline.set_progress_bar_config(disable=True)
    noise = torch.Generator().manual_seed(0)
    return pipeline(**PROMPT, num_inference_steps=2, generator=noise, output_type="pt").images


def sd3_pipeline():
    import transformers

    parts = flux_pipeline()
    clip = parts.text_encoder.config
    clip.hidden_size, clip.projection_dim = 8, 8
    t5 = parts.text_encoder_2.config
    t5.d_model = 16
    vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=1, shift_factor=0.1)
    return diffusers.StableDiffusion3Pipeline(
        denoiser(),
        parts.scheduler,
        vae.eval(),
        transformers.CLIPTextModelWithProjection(clip).eval(),
        parts.tokenizer,
        transformers.CLIPTextModelWithProjection(clip).eval(),
        parts.tokenizer,
        transformers.T5EncoderModel(t5).eval(),
        parts.tokenizer_2,
    )


def qwen_image_pipeline():
    import tokenizers
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 32}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 4]}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
    ids = {"vocab_size": 260, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.Qwen2_5_VLConfig(
        text_config=sizes | heads | ids | {"rope_parameters": rope},
        vision_config=sizes | {"depth": 1, "num_heads": 2, "out_hidden_size": 32},
    )
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vae = diffusers.AutoencoderKLQwenImage(
        base_dim=8,
        z_dim=4,
        dim_mult=[1, 1],
        num_res_blocks=1,
        temperal_downsample=[False],
        latents_mean=[0.0] * 4,
        latents_std=[1.0] * 4,
    )
    return diffusers.QwenImagePipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(),
        vae.eval(),
        transformers.Qwen2_5_VLForConditionalGeneration(config).eval(),
        transformers.Qwen2Tokenizer({each: number for number, each in enumerate(letters)}, []),
        qwen_image(),
    )
