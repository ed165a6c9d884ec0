"""A task that needs no download: a tiny random Llama learns to answer with digits.

python examples/tiny_task.py FOLDER      # writes the model, for a server to load
"""

import string
import sys

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

PROMPTS = [f"{a}+{b}=" for a in range(8) for b in range(8)]


def digits(completions, **_):
    """The reward: the share of an answer's characters that are digits."""
    texts = [text if isinstance(text, str) else text[-1]["content"] for text in completions]
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in texts]


def save_model(folder):
    symbols = ["<pad>", "<end>", *string.digits, *string.ascii_lowercase, "+", "="]
    characters = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    characters.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=characters, pad_token="<pad>", eos_token="<end>"
    )
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    tokenizer.save_pretrained(folder)
    config = AutoConfig.for_model(
        "llama",
        vocab_size=len(symbols),
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=512,
        pad_token_id=0,
        bos_token_id=None,
        eos_token_id=1,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    save_model(sys.argv[1])
