"""Tiny random checkpoints of the real architectures, for the real adapters to load."""

import string

import torch
import transformers as tf

SMALL = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
LETTERS = string.ascii_lowercase


def save(path, model, processor):
    model.save_pretrained(path)
    processor.save_pretrained(path)
    return str(path)


def grounding_dino(path):
    """Its tokens are single letters."""
    torch.manual_seed(0)
    fixed = {
        0: "[PAD]",
        100: "[UNK]",
        101: "[CLS]",
        102: "[SEP]",
        103: "[MASK]",
        1012: ".",
        1029: "?",
    }
    fixed |= dict(enumerate([*LETTERS, *(f"##{letter}" for letter in LETTERS)], 200))
    vocab = {fixed.get(i, f"[unused{i}]"): i for i in range(1030)}
    swin = tf.SwinConfig(
        embed_dim=8, depths=[1] * 4, num_heads=[1] * 4, window_size=2, out_indices=[2, 3, 4]
    )
    config = tf.GroundingDinoConfig(
        backbone_config=swin,
        text_config=tf.BertConfig(vocab_size=len(vocab), **SMALL),
        d_model=32,
        encoder_layers=1,
        decoder_layers=2,
        encoder_ffn_dim=32,
        decoder_ffn_dim=32,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        num_queries=10,
    )
    images = tf.GroundingDinoImageProcessor(size={"shortest_edge": 128, "longest_edge": 192})
    processor = tf.GroundingDinoProcessor(images, tf.BertTokenizer(vocab=vocab))
    return save(path, tf.GroundingDinoForObjectDetection(config), processor)


def owl(path, family="OwlViT"):
    torch.manual_seed(0)
    words = ["!", *LETTERS, *(f"{c}</w>" for c in LETTERS), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = tf.CLIPTokenizer(
        vocab={word: i for i, word in enumerate(words)},
        merges=[],
        pad_token="!",
        model_max_length=16,
    )
    config = getattr(tf, f"{family}Config")(
        text_config={"vocab_size": len(words), **SMALL},
        vision_config={"image_size": 64, "patch_size": 16, **SMALL},
        projection_dim=32,
    )
    model = getattr(tf, f"{family}ForObjectDetection")(config)
    for head in (model.class_head, model.box_head):  # the default leaves every sigmoid saturated
        for parameter in head.parameters():
            torch.nn.init.normal_(parameter, std=0.1)
    images = getattr(tf, f"{family}ImageProcessor")(size={"height": 64, "width": 64})
    return save(path, model, getattr(tf, f"{family}Processor")(images, tokenizer))


def vision(path, family="Dinov2", seed=0):
    torch.manual_seed(seed)
    sizes = {"image_size": 32, "patch_size": 16, **SMALL}
    both = {"vision_config": sizes, "text_config": SMALL}
    model = {
        "Dinov2": lambda: tf.Dinov2Model(tf.Dinov2Config(**sizes)),
        "ViT": lambda: tf.ViTForImageClassification(tf.ViTConfig(**sizes)),
        "Siglip": lambda: tf.SiglipModel(tf.SiglipConfig(**both)),
        "CLIP": lambda: tf.CLIPModel(tf.CLIPConfig(**both, projection_dim=8)),
        "ResNet": lambda: tf.ResNetModel(tf.ResNetConfig(hidden_sizes=[16, 32], depths=[1, 1])),
    }[family]()
    return save(path, model, tf.ViTImageProcessor(size={"height": 32, "width": 32}))
