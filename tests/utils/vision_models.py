"""Tiny randomly initialized vision-language models, and images for them."""

import io

import numpy as np
import torch
import transformers
from PIL import Image

from tests.utils import tiny_models

_TEMPLATE = (
    "<s>{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
    "{{ 'MARK' if part.type == 'image' else part.text }}{% endfor %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
_QWEN_TOKENS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]


def create_png(seed, size=(56, 56)):
    file = io.BytesIO()
    pixels = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    Image.fromarray(pixels).resize(size).save(file, "png")
    return file.getvalue()


def save_llava(directory):
    tokenizer = tiny_models.build_tokenizer(None)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image>"]})
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 28}, crop_size={"height": 28, "width": 28})
    template = _TEMPLATE.replace("MARK", "<image>")
    processor = transformers.LlavaProcessor(images, tokenizer, 14, "default", template, num_additional_image_tokens=1)
    vision_options = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 1}
    vision = transformers.CLIPVisionConfig(image_size=28, patch_size=14, **vision_options)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=tiny_models.build_model().config, image_token_index=258, image_seq_length=4
    )
    return _save(directory, config, processor)


def save_qwen(directory):
    """Save a tiny Qwen2.5-VL, whose processor requires torchvision."""
    tokenizer = tiny_models.build_tokenizer(None)
    tokenizer.add_special_tokens({"extra_special_tokens": _QWEN_TOKENS})
    processor = transformers.Qwen2_5_VLProcessor(
        transformers.Qwen2VLImageProcessor(max_pixels=112 * 112),
        tokenizer,
        transformers.Qwen2VLVideoProcessor(),
        _TEMPLATE.replace("MARK", "<|vision_start|><|image_pad|><|vision_end|>"),
    )
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
    config = transformers.Qwen2_5_VLConfig(
        text_config=tiny_models.BASE_CONFIG
        | {"num_key_value_heads": 1, "rope_parameters": rope, "max_position_embeddings": 2048},
        vision_config={"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 1, "out_hidden_size": 64},
        **dict(
            zip(
                ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id"),
                range(258, 262),
                strict=True,
            )
        ),
    )
    return _save(directory, config, processor)


def _save(directory, config, processor):
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(directory)
    processor.save_pretrained(directory)
    return directory


@torch.no_grad()
def compute_reference_logprobs(directory, messages, files, completion):
    """Compute the logprobs of the token ids `completion` with the unmodified transformers processor and model."""
    processor = transformers.AutoProcessor.from_pretrained(directory)
    messages = [
        message | {"content": [{"type": "text", "text": message["content"]}]} if not files else message
        for message in messages
    ]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    images = [Image.open(io.BytesIO(file)) for file in files]
    inputs = processor(text=[text], images=images or None, add_special_tokens=False, return_tensors="pt")
    completion = torch.as_tensor(completion).long()
    inputs["input_ids"] = torch.cat([inputs["input_ids"][0], completion])[None]
    del inputs["attention_mask"]
    if "mm_token_type_ids" in inputs:
        inputs["mm_token_type_ids"] = torch.nn.functional.pad(inputs["mm_token_type_ids"], (0, len(completion)))
    logits = transformers.AutoModelForImageTextToText.from_pretrained(directory)(**inputs).logits[0]
    return logits[-len(completion) - 1 : -1].log_softmax(-1).gather(1, completion[:, None])[:, 0].numpy()
