"""A whole job, from a log of events to a saved model that predicts which video a user will watch next."""

import tempfile
from pathlib import Path

import duckdb
import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf

import seqrecords

SHOWS, EPISODES = 6, 5
HISTORY = 8  # The model sees up to this many events.


def make_log(users: int) -> pa.Table:
    """Returns events in no order. After a long view comes the next episode, and after a short one the next show."""
    random = np.random.default_rng(0)
    events = []
    for user in range(users):
        show, episode = random.integers(SHOWS), random.integers(EPISODES)
        for time in range(random.integers(3, 30)):
            liked = random.random() < 0.5
            seconds = random.normal(1500 if liked else 300, 80)
            events.append({"user_id": user, "time": time, "video": f"show{show}/ep{episode}", "seconds": seconds})
            show, episode = (show, (episode + 1) % EPISODES) if liked else ((show + 1) % SHOWS, 0)
    return pa.Table.from_pylist(events).take(random.permutation(len(events)))


def group_by_user(log: Path, output: Path) -> None:
    """Writes one row for each user. A transform cannot do this, because it sees only a few rows at a time."""
    duckdb.read_parquet(str(log)).query(
        "log",
        """
        SELECT user_id, list(video ORDER BY time) AS videos, list(seconds ORDER BY time) AS seconds
        FROM log GROUP BY user_id ORDER BY user_id
        """,
    ).write_parquet(str(output))


def make_model(ids: int) -> keras.Model:
    """The model scores every id at each position, from the events up to that position."""
    inputs = {
        "videos": keras.Input((None,), dtype="int64", name="videos"),
        "seconds": keras.Input((None,), name="seconds"),
    }
    events = keras.layers.Concatenate()(
        [keras.layers.Embedding(ids, 16)(inputs["videos"]), inputs["seconds"][..., None]]
    )
    hidden = keras.layers.Conv1D(64, 3, padding="causal", activation="relu")(events)
    model = keras.Model(inputs, keras.layers.Dense(ids)(hidden))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.02), loss, weighted_metrics=["accuracy"], jit_compile=True)
    return model


def examples(users: seqrecords.Dataset, preprocessor: seqrecords.Preprocessor, epochs: int) -> tf.data.Dataset:
    """Returns windows of events, in which each event's label is the next video. Padding has the weight 0."""

    def shift(batch: dict[str, tf.Tensor]) -> tuple[dict[str, tf.Tensor], tf.Tensor, tf.Tensor]:
        inputs = {name: batch[name][:, :-1] for name in ("videos", "seconds")}
        return inputs, batch["videos"][:, 1:], tf.cast(batch["videos.mask"][:, :-1], tf.float32)

    columns = ["videos", "seconds"]
    windows = users.windows(columns, HISTORY + 1, stride=HISTORY).shuffle(0)
    # XLA compiles again for each new size.
    pad = seqrecords.Pad(sizes=dict.fromkeys(columns, HISTORY + 1), side="left")
    batches = windows.batches(64, epochs=epochs, pad=pad, preprocess=preprocessor)
    return seqrecords.tensorflow.prefetch(batches.to_tensorflow().map(shift), "auto")


def export(model: keras.Model, spec: seqrecords.Spec, preprocessor: seqrecords.Preprocessor, folder: Path) -> None:
    """Saves a model that takes records with raw values, and gives names. Running it needs only TensorFlow."""
    columns = ["videos", "seconds"]
    pad = seqrecords.Pad(sizes=dict.fromkeys(columns, HISTORY), truncate="keep_last", side="left")

    def serve(records: tf.Tensor) -> dict[str, tf.Tensor]:
        batch = seqrecords.tensorflow.parse(records, spec, columns=columns, pad=pad, preprocess=preprocessor)
        scores = model({name: batch[name] for name in columns})[:, -1, 2:]  # The ids 0 and 1 are not videos.
        return {"video": tf.gather(preprocessor.vocabulary("videos"), tf.argmax(scores, axis=1))}

    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("serving_default", serve, [tf.TensorSpec([None], tf.string)])
    archive.write_out(str(folder), verbose=False)


def main(folder: Path) -> None:
    keras.utils.set_random_seed(0)
    pq.write_table(make_log(users=1000), folder / "log.parquet")
    group_by_user(folder / "log.parquet", folder / "users.parquet")
    spec = seqrecords.to_records(folder / "users.parquet", folder / "records", quiet=True)

    users = seqrecords.load(folder / "records")
    train, test = users[:900], users[900:]
    preprocessor = seqrecords.fit_preprocessor(train, vocabulary=["videos"], standardize=["seconds"], quiet=True)
    model = make_model(preprocessor.size("videos"))
    model.fit(examples(train, preprocessor, epochs=4), shuffle=False, verbose=0)
    _, accuracy = model.evaluate(examples(test, preprocessor, epochs=1), verbose=0)
    print(f"For other users, {accuracy:.0%} of the predictions are right.")
    assert accuracy > 0.95  # Without the seconds, no model would get more than half of them right.

    export(model, spec, preprocessor, folder / "model")
    histories = pa.table({"videos": [["show2/ep0", "show2/ep1"]] * 2, "seconds": [[1500.0, 1480.0], [1500.0, 250.0]]})
    loaded = tf.saved_model.load(str(folder / "model"))
    answers = loaded.signatures["serving_default"](tf.constant(seqrecords.encode(histories, spec)))["video"].numpy()
    print(f"After show2/ep1, a long view leads to {answers[0].decode()}, and a short one to {answers[1].decode()}.")
    assert answers.tolist() == [b"show2/ep2", b"show3/ep0"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
