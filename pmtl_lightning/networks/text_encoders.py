"""Text encoders: any from Hugging Face, and Kim's textCNN."""

import re
import zlib
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pmtl_lightning.config import TextEncoder
from pmtl_lightning.errors import InputError
from pmtl_lightning.networks.encoder import (
    Encoder,
    filled,
    hub_source,
    load_transformer,
    loading,
    quiet_transformers,
    without_tf32,
)

PADDING = -1
TEXTS_AT_ONCE = 64
STEADY_ROWS, LENGTH_STEP = 8, 8
# Far more than any tokenizer puts into one token, so that a very long text is cut before it is tokenized.
CHARACTERS_PER_TOKEN = 32
WORD = re.compile(r"[^\W\u2e80-\u9fff]+|\S")


class TextCNN(nn.Module):
    """Convolutions over 3, 4 and 5 words, each pooled by its maximum. Words are hashed, so there is no vocabulary."""

    DIMENSIONS = 128
    FILTERS = 100
    WINDOWS = (3, 4, 5)

    def __init__(self, buckets: int) -> None:
        super().__init__()
        self.words = nn.Embedding(buckets, self.DIMENSIONS)
        nn.init.normal_(self.words.weight, std=0.1)  # small, so that a word that training never met says little
        self.convolutions = nn.ModuleList(
            nn.Conv1d(self.DIMENSIONS, self.FILTERS, window, padding=window - 1) for window in self.WINDOWS
        )

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        words = (self.words(tokens) * mask[..., None]).transpose(1, 2)
        pooled = []
        for window, convolution in zip(self.WINDOWS, self.convolutions, strict=True):
            responses = convolution(words).relu()
            touches_text = torch.arange(responses.shape[2], device=mask.device) < mask.sum(1, keepdim=True) + window - 1
            pooled.append((responses * touches_text[:, None]).amax(2))
        return torch.cat(pooled, 1)


class SentenceEncoder(Encoder):
    """Maps rows of token numbers to one vector each. A transformer's is the mean over its tokens."""

    def __init__(self, settings: TextEncoder) -> None:
        self.is_transformer = settings.name != "textcnn"
        self.max_tokens, self.buckets = settings.max_tokens, settings.buckets
        if not self.is_transformer:
            if settings.pretrained:
                raise InputError("textcnn has no pretrained weights. Set the encoder's `pretrained` to false.")
            super().__init__(settings, TextCNN(settings.buckets), None)
            self.width = TextCNN.FILTERS * len(TextCNN.WINDOWS)
            return
        from transformers import AutoTokenizer

        source, repository = hub_source(settings)
        with loading(settings), quiet_transformers():
            network = load_transformer(settings, tower="text_config")
            self.tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        super().__init__(settings, network, repository)
        self.width = network.config.hidden_size
        positions = getattr(network.config, "max_position_embeddings", self.max_tokens + 2) - 2  # RoBERTa skips two
        self.max_tokens = min(self.max_tokens, self.tokenizer.model_max_length, positions)

    def tokenize(self, texts: Sequence[str]) -> Tensor:
        """Padded on the right with `PADDING`."""
        texts = [text[: self.max_tokens * CHARACTERS_PER_TOKEN] for text in texts]
        if self.is_transformer:
            rows = self.tokenizer(texts, truncation=True, max_length=self.max_tokens)["input_ids"]
        else:
            words = (WORD.findall(text.casefold())[: self.max_tokens] for text in texts)
            rows = [[zlib.crc32(word.encode()) % self.buckets for word in row] for row in words]
        longest = max(1, *map(len, rows))
        return torch.tensor([row + [PADDING] * (longest - len(row)) for row in rows])

    def forward(self, tokens: Tensor) -> Tensor:
        mask = tokens != PADDING
        if not self.is_transformer:
            with without_tf32(tokens):
                return self.network(tokens.clamp(min=0), mask).float()
        tokens = tokens.where(mask, self.tokenizer.pad_token_id or 0)
        states = self.network(input_ids=tokens, attention_mask=mask.long()).last_hidden_state.float()
        return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)

    @torch.no_grad()
    def embed(self, texts: Sequence[str]) -> Tensor:
        """Features, on the CPU, of any number of texts. Like lengths go together, to waste little on padding."""
        features = torch.zeros(len(texts), self.width)
        if not texts:
            return features
        tokens = self.tokenize(texts)
        lengths = (tokens != PADDING).sum(1).clamp(min=1)
        if self.steady:
            tokens, lengths = F.pad(tokens, (0, LENGTH_STEP), value=PADDING), (lengths // LENGTH_STEP + 1) * LENGTH_STEP
            for length in lengths.unique().tolist():
                for rows in (lengths == length).nonzero()[:, 0].split(STEADY_ROWS):
                    features[rows] = self(filled(tokens[rows, : min(length, self.max_tokens)], STEADY_ROWS))[
                        : len(rows)
                    ]
        else:
            for rows in lengths.argsort(stable=True).split(TEXTS_AT_ONCE):
                features[rows] = self(tokens[rows, : int(lengths[rows].max())].to(self.device)).cpu()
        return features

    def save_preprocessing(self, folder: Path) -> None:
        self.tokenizer.save_pretrained(folder)
