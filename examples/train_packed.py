"""Fine-tunes a tiny causal language model on packed rows, under Hugging Face's Trainer. Its weights are random."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import transformers

import seqrecords

VOCABULARY, LENGTH, BATCH_SIZE = 32, 64, 8
IGNORED = -100  # transformers leaves this label out of the loss.


def make_table(rows: int) -> pa.Table:
    """Returns texts of skewed lengths. Each counts upwards from a random token."""
    random = np.random.default_rng(0)
    lengths = random.lognormal(2.3, 0.8, rows).astype(int).clip(2, None)
    return pa.table({"tokens": [(random.integers(VOCABULARY) + np.arange(length)) % VOCABULARY for length in lengths]})


def make_model() -> transformers.PreTrainedModel:
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        use_cache=False,  # With a cache, transformers lets the segments of a pack attend to each other.
    )
    return transformers.LlamaForCausalLM(config)


def to_model_inputs(batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Without an attention mask, transformers starts a new sequence wherever `position_ids` is 0."""
    tokens, positions = batch["tokens"].astype(np.int64), batch["positions"].astype(np.int64)
    # The first token of a segment is not predicted from the segment before it. Padding has the position 0 too.
    return {"input_ids": tokens, "position_ids": positions, "labels": np.where(positions == 0, IGNORED, tokens)}


def main() -> None:
    transformers.set_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        seqrecords.to_records(make_table(1000), Path(folder) / "records", quiet=True)
        packs = seqrecords.load(Path(folder) / "records").pack("tokens", LENGTH, long="split")
        loader = packs.shuffle(0).shard().batches(BATCH_SIZE, pad=True).map(to_model_inputs).to_torch()

        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=BATCH_SIZE,
            num_train_epochs=2,
            learning_rate=0.01,
            logging_steps=10,
            save_strategy="no",
            report_to="none",
            accelerator_config={"dispatch_batches": False},
        )
        # The batches are already made, so the collator gets copies of one batch, and returns the first.
        trainer = transformers.Trainer(make_model(), arguments, lambda copies: copies[0], loader)
        trainer.train()

    first, *_, last = (entry["loss"] for entry in trainer.state.log_history if "loss" in entry)
    print(f"In {trainer.state.global_step} steps on {len(packs)} packs, the loss fell from {first:.2f} to {last:.2f}.")
    assert trainer.state.global_step == 2 * len(loader)
    assert last < first / 5


if __name__ == "__main__":
    main()
