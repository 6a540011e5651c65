"""Trains a small Torch model on ragged sequences, with no padding: which of three topics is a text about?"""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

import seqrecords

WORDS, TOPICS = 300, 3


def make_table(rows: int) -> pa.Table:
    """Returns texts of 5 to 40 words, sorted by topic. In each topic, a third of the words are more frequent."""
    random = np.random.default_rng(0)
    labels = np.sort(random.integers(TOPICS, size=rows))
    odds = np.where(np.arange(WORDS) % TOPICS == np.arange(TOPICS)[:, None], 5.0, 1.0)
    odds /= odds.sum(axis=1, keepdims=True)
    words = [random.choice(WORDS, random.integers(5, 41), p=odds[label]) for label in labels]
    return pa.table({"id": np.arange(rows), "words": words, "label": labels})


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bag = torch.nn.EmbeddingBag(WORDS, 16, include_last_offset=True)
        self.head = torch.nn.Linear(16, TOPICS)

    def forward(self, features: dict[str, seqrecords.Ragged]) -> torch.Tensor:
        words = features["words"]
        return self.head(self.bag(words.flat_values, words.nested_row_splits[0]))


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Model().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

    with tempfile.TemporaryDirectory() as folder:
        sets = Path(folder) / "sets"
        seqrecords.to_records(make_table(4000), sets, split={"train": 0.9, "eval": 0.1}, split_by="id", quiet=True)
        held_out, train = seqrecords.load(sets, split="eval"), seqrecords.load(sets, split="train").shuffle(1)

        losses = []
        for features, label in train.batches(128, epochs=4).to_torch(label="label", device=device):
            loss = torch.nn.functional.cross_entropy(model(features), label)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())

        with torch.no_grad():
            batches = held_out.batches(128).to_torch(label="label", device=device)
            right = sum((model(features).argmax(1) == label).sum().item() for features, label in batches)

    first, last, accuracy = np.mean(losses[:5]), np.mean(losses[-5:]), right / len(held_out)
    print(f"On {device}, the loss fell from {first:.2f} to {last:.2f}; {accuracy:.0%} of held-out texts are right.")
    assert last < first / 3
    assert accuracy > 0.9


if __name__ == "__main__":
    main()
