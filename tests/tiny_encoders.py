"""Tiny random image–text models with their tokenizers, for the real adapters to load."""

import torch
import transformers as tf
from tiny_models import LETTERS, SMALL

WORDS = ["!", *LETTERS, *(f"{c}</w>" for c in LETTERS), "<|startoftext|>", "<|endoftext|>"]
VISION = {"image_size": 32, "patch_size": 8, **SMALL}
TEXT = {"vocab_size": len(WORDS), "max_position_embeddings": 24, **SMALL}
ENDS = {"bos_token_id": len(WORDS) - 2, "eos_token_id": len(WORDS) - 1, "pad_token_id": 0}


def clip(path):
    """It sees the central square of a picture."""
    torch.manual_seed(0)
    config = tf.CLIPConfig(vision_config=VISION, text_config=TEXT | ENDS, projection_dim=16)
    images = tf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    return _save(path, tf.CLIPModel(config), images)


def siglip(path):
    torch.manual_seed(0)
    config = tf.SiglipConfig(vision_config=VISION, text_config=TEXT | ENDS)
    images = tf.SiglipImageProcessor(size={"height": 32, "width": 32})
    return _save(path, tf.SiglipModel(config), images)


def _save(path, model, images):
    vocab = {word: i for i, word in enumerate(WORDS)}
    for part in (model, images, tf.CLIPTokenizer(vocab=vocab, merges=[], pad_token="!")):
        part.save_pretrained(path)
    return str(path)
