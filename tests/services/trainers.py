"""Trains with Lightning, accelerate and Hugging Face's Trainer, and returns the ids that the model received.

`run_ranks` calls these functions. Each imports its trainer, so that the process of the tests imports none.
"""

import os

import pyarrow as pa

import seqrecords


def load_rows(count):
    ids = range(count)
    return seqrecords.load(pa.table({"id": ids, "input_ids": [[i] * (1 + i % 7) for i in ids], "labels": ids}))


DATA = load_rows(100)


def fit_lightning(
    batches,
    *,
    resume=None,
    save=None,
    wrap=None,
    validation=None,
    epoch=None,
    state=None,
    estimate=False,
    **trainer_options,
):
    """Returns each step's epoch and ids. With `save`, that folder gets a checkpoint after each step and each epoch."""
    import lightning
    import torch
    from lightning.pytorch.callbacks import ModelCheckpoint
    from torchdata.stateful_dataloader import StatefulDataLoader

    seen = []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))

        def train_dataloader(self):
            loader = batches.to_torch()
            if state:
                loader.load_state_dict(state)
            if epoch is not None:
                loader.set_epoch(epoch)
            if wrap is None:
                return loader
            options = dict(wrap)
            wrapper = StatefulDataLoader if options.pop("stateful", False) else torch.utils.data.DataLoader
            return wrapper(loader, batch_size=None, **options)

        def training_step(self, batch):
            seen.append((self.current_epoch, batch["id"].tolist()))
            return self.weight.sum()

        def validation_step(self, batch):
            seen.append(("validation", batch["id"].tolist()))

        def configure_optimizers(self):
            if estimate:  # As a schedule of the learning rate does.
                assert self.trainer.estimated_stepping_batches
            return torch.optim.SGD(self.parameters(), 0.1)

    callbacks = []
    if save:
        options = {"dirpath": save, "save_top_k": -1, "auto_insert_metric_name": False}
        callbacks.append(ModelCheckpoint(filename="step-{step}", every_n_train_steps=1, **options))
        callbacks.append(ModelCheckpoint(filename="epoch-{epoch}", **options))
    devices = int(os.environ.get("WORLD_SIZE", 1))
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=devices,
        strategy="ddp" if devices > 1 else "auto",
        logger=False,
        callbacks=callbacks,
        enable_checkpointing=bool(save),
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        **trainer_options,
    )
    trainer.fit(Model(), val_dataloaders=validation and validation.to_torch(), ckpt_path=resume)
    if save:
        trainer.save_checkpoint(save / "end.ckpt")
    return seen


def _set_rank_variable():
    if "LOCAL_RANK" in os.environ:
        os.environ["RANK"] = os.environ["LOCAL_RANK"]


def _first_batch(copies):
    return copies[0]


def run_trainer(folder, train=None, test=None, *, resume=None, size=8, dispatch=False, **options):
    """Returns the ids of each training step, and the predictions. The model predicts a row's id, which is its loss."""
    import torch
    import transformers

    _set_rank_variable()
    seen = []

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))

        def forward(self, id, input_ids, labels):
            if self.training:
                seen.append(id.tolist())
            return {"loss": 0 * self.weight.sum() + id.float().mean(), "logits": input_ids[:, 0]}

    defaults = {"num_train_epochs": 2, "save_steps": 1, "report_to": "none", "disable_tqdm": True, "use_cpu": True}
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=size,
        per_device_eval_batch_size=size,
        accelerator_config={"dispatch_batches": dispatch},
        **defaults | options,
    )
    trainer = transformers.Trainer(
        Model(), arguments, _first_batch, train and train.to_torch(), test and test.to_torch()
    )
    if train:
        trainer.train(resume and str(folder / f"checkpoint-{resume}"))
    if not test:
        return seen
    output = trainer.predict(test.to_torch())
    return seen, output.predictions.tolist(), trainer.evaluate(test.to_torch())["eval_loss"]


def loop_with_accelerate(batches, *, unprepared=None, dispatch=None, skip=0, save_state=False):
    """Returns the ids of each step in two epochs, and those of a loader that is not prepared, gathered or not."""
    import accelerate
    import torch

    _set_rank_variable()
    configuration = accelerate.DataLoaderConfiguration(dispatch_batches=dispatch)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=configuration)
    loader = batches.to_torch()
    prepared = accelerator.prepare(torch.utils.data.DataLoader(loader, collate_fn=_first_batch))
    if skip:
        prepared = accelerator.skip_first_batches(prepared, skip)
    seen, others = [], []
    for _ in range(2):
        for batch in prepared:
            seen.append(batch["id"].tolist())
            if save_state:
                loader.state_dict()
            if unprepared and not others:
                others = [
                    batch["id"].tolist()
                    for batch in unprepared.shard(accelerator.process_index, 2).batches(8).to_torch()
                ]
    return seen, others


def loop_over_own_dataset(batches):
    """Returns the ids of each step, if a user's dataset is between accelerate and the NumPy batches."""
    import accelerate
    import torch

    class Ids(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (torch.from_numpy(batch["id"]) for batch in batches)

    _set_rank_variable()
    return [ids.tolist() for ids in accelerate.Accelerator(cpu=True).prepare(torch.utils.data.DataLoader(Ids(), None))]


def divide_without_a_data_loader(batches):
    import torch
    from accelerate.data_loader import IterableDatasetShard

    share = IterableDatasetShard(batches.to_torch(), num_processes=2, process_index=torch.distributed.get_rank())
    return [batch["id"].tolist() for batch in share]


def gather_with_accelerate(batches):
    import accelerate
    import torch

    _set_rank_variable()
    configuration = accelerate.DataLoaderConfiguration(dispatch_batches=False)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=configuration)
    prepared = accelerator.prepare(torch.utils.data.DataLoader(batches.to_torch(), collate_fn=_first_batch))
    return [id_ for batch in prepared for id_ in accelerator.gather_for_metrics(batch["id"]).tolist()]


def loop_with_workers(batches, context):
    import torch

    loader = torch.utils.data.DataLoader(batches.to_torch(), None, num_workers=1, multiprocessing_context=context)
    return [batch["id"].tolist() for _ in range(2) for batch in loader]


def checkpoint_with_torch(batches, folder, steps):
    """Saves a checkpoint after some steps or, with None, loads it. Returns the ids of that loop."""
    import itertools

    import torch.distributed.checkpoint as checkpoint

    loader = batches.to_torch()
    if steps is None:
        checkpoint.load({"data": loader}, checkpoint_id=folder / "in")
    seen = [batch["id"].tolist() for batch in itertools.islice(loader, steps)]
    checkpoint.save({"data": loader}, checkpoint_id=folder / ("out" if steps is None else "in"))
    return seen


def resume_workers(before, after):
    from torchdata.stateful_dataloader import StatefulDataLoader

    saving, loading = (StatefulDataLoader(each.to_torch(), None, num_workers=1) for each in (before, after))
    next(iter(saving))
    loading.load_state_dict(saving.state_dict())
    return [batch["id"].tolist() for batch in loading]


def loop_with_ddp(batches):
    """Returns the ids of each step, and the gradient."""
    import torch

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.EmbeddingBag(100, 1, include_last_offset=True))
    seen = []
    for batch in batches.to_torch():
        model(batch["ids"].flat_values, *batch["ids"].nested_row_splits).sum().backward()
        seen.append(batch["id"].tolist())
    return seen, model.module.weight.grad.flatten().tolist()


def move_with_ddp(batches, device):
    """Returns the device of each tensor that a module receives from DistributedDataParallel."""
    import torch

    class Model(torch.nn.Linear):
        def forward(self, batch):
            tensors = (batch["id"], batch["frames"].flat_values, *batch["frames"].nested_row_splits)
            return [tensor.device.type for tensor in tensors]

    if device == "cuda":
        model = torch.nn.parallel.DistributedDataParallel(Model(1, 1).cuda(), device_ids=[0])
    else:  # It takes `device_ids` only for a GPU.
        model = torch.nn.parallel.DistributedDataParallel(Model(1, 1))
        model.device_type, model.device_ids, model.use_side_stream_for_tensor_copies = device, [0], False
    return model(next(iter(batches.to_torch())))
