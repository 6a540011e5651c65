"""A causal language model gets the same loss from a packed batch as from its rows, and Trainer takes budgets."""

import runpy
from pathlib import Path

import pytest

import seqrecords
from seqcodecs import Error

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def example():
    """Importing transformers takes seconds, so collecting these tests does not."""
    return runpy.run_path(str(Path(__file__).parents[3] / "examples/train_packed.py"))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_the_loss_of_a_packed_batch_is_that_of_its_rows(example, attention):
    import torch

    torch.manual_seed(0)
    model = example["make_model"]()
    model.set_attn_implementation(attention)
    for weights in model.parameters():  # With larger weights, a token that sees another row changes the loss more.
        torch.nn.init.normal_(weights, std=0.5)
    table = example["make_table"](20)
    (batch,) = (
        seqrecords.load(table).pack("tokens", 64).batches(20, pad=True).map(example["to_model_inputs"]).to_torch()
    )
    assert 1 < len(batch["labels"]) < 7

    with torch.no_grad():
        rows = [torch.tensor([tokens]) for tokens in table["tokens"].to_pylist()]
        predicted = [row.numel() - 1 for row in rows]
        losses = [model(row, labels=row).loss.item() * count for row, count in zip(rows, predicted, strict=True)]
        expected = pytest.approx(sum(losses) / sum(predicted), rel=1e-5)
        assert model(**batch).loss.item() == expected
        assert model(batch["input_ids"], labels=batch["labels"]).loss.item() != expected


def test_trainer_trains_on_a_budget_but_does_not_evaluate_on_one(example, tmp_path):
    import transformers

    table, seen = example["make_table"](40), []

    def collate(copies):
        tokens, mask = copies[0]["tokens"], copies[0]["tokens.mask"]
        seen.extend(mask.sum(1).tolist())
        return {"input_ids": tokens, "labels": tokens.where(mask, -100)}

    loader = seqrecords.load(table).shuffle(0).batches(16, pad=True, bucket_by="tokens", max_elements=128).to_torch()
    arguments = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=16,
        per_device_eval_batch_size=16,
        num_train_epochs=1,
        save_strategy="no",
        report_to="none",
        remove_unused_columns=False,
        accelerator_config={"dispatch_batches": False},
    )
    trainer = transformers.Trainer(example["make_model"](), arguments, collate, loader, loader)
    assert trainer.train().global_step == len(loader)
    assert sorted(seen) == sorted(map(len, table["tokens"].to_pylist()))
    with pytest.raises(Error, match="leave out max_elements"):
        trainer.evaluate()
