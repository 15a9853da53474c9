"""DAMSM: the frozen bi-LSTM that encodes text for AttnGAN and for the published DF-GAN."""

import hashlib
import re
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_sequence

from cafegan.errors import UserError

WIDTH = 256
END_OF_TEXT = 0
CAPTIONS_AT_ONCE = 512


class Damsm(nn.Module):
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        """`tensors` are the public code's, and `vocabulary`: its words in order, as UTF-8 lines."""
        super().__init__()
        self.tensors = dict(tensors)
        weights = dict(tensors)
        words = weights.pop("vocabulary").numpy().tobytes().decode().split("\n")
        self.numbers = {word: number for number, word in enumerate(words)}
        word_width = weights["encoder.weight"].shape[1]
        with torch.device("meta"):
            self.encoder = nn.Embedding(len(words), word_width)
            self.rnn = nn.LSTM(word_width, WIDTH // 2, bidirectional=True)
        self.load_state_dict(weights, assign=True)
        self.requires_grad_(False)
        content = b"".join(tensors[name].numpy().tobytes() for name in sorted(tensors))
        self.identity = f"damsm/{hashlib.sha256(content).hexdigest()[:16]}"

    def omissions(self, prompts: Sequence[str]) -> list[str]:
        """A sentence for each prompt that loses words. One that loses them all is refused."""
        messages = []
        for prompt in prompts:
            words = _words(prompt)
            unknown = [word for word in words if _ascii(word) not in self.numbers]
            if len(unknown) == len(words):
                raise UserError(
                    f"This model's vocabulary has no word of {prompt[:60]!r}. Use English words "
                    "like those in its training captions."
                )
            if unknown:
                messages.append(f"This model does not know, and ignores: {' '.join(unknown)[:80]}")
        return messages

    @torch.no_grad()
    def encode(self, captions: Sequence[str]) -> Tensor:
        """Each direction's last hidden state, side by side, on the CPU."""
        embeddings = []
        for start in range(0, len(captions), CAPTIONS_AT_ONCE):
            tokens = [self._tokens(c) for c in captions[start : start + CAPTIONS_AT_ONCE]]
            packed = pack_sequence(tokens, enforce_sorted=False)
            _, (hidden, _) = self.rnn(packed._replace(data=self.encoder(packed.data)))
            embeddings.append(hidden.transpose(0, 1).flatten(1).cpu())
        return torch.cat(embeddings)

    def _tokens(self, caption: str) -> Tensor:
        known = [self.numbers[w] for w in map(_ascii, _words(caption)) if w in self.numbers]
        return torch.tensor(known or [END_OF_TEXT], device=self.encoder.weight.device)


def _words(caption: str) -> list[str]:
    return re.findall(r"\w+", caption.lower())


def _ascii(word: str) -> str:
    """The vocabulary was made from words with every other letter dropped."""
    return word.encode("ascii", "ignore").decode()
