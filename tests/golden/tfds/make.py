"""Has TFDS write the folders beside this script, from made-up data: `python make.py NAME ...`.

It needs tensorflow-datasets and pillow, which the tests do not. `old` is for TFDS 4.4, and the others for TFDS 4.9.
NAME.SPLIT.json has the rows as TFDS reads them back, with images left encoded and bytes as Latin-1 text.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds
from tensorflow_datasets import features as kinds
from tensorflow_datasets.core.utils import gcs_utils

gcs_utils._is_gcs_disabled = True  # Otherwise, some versions look for each dataset in Google's bucket.

HERE = Path(__file__).parent
RANDOM = np.random.default_rng(0)


class Span(kinds.FeatureConnector):
    """A user's own kind of feature, with two keys."""

    def get_tensor_info(self):
        return {name: kinds.TensorInfo(shape=(), dtype=tf.int64) for name in ("start", "stop")}

    def encode_example(self, example):
        return example

    def to_json_content(self):
        return {}


def numbers(dtype, *shape):
    values = (
        RANDOM.normal(size=shape) if "float" in dtype else RANDOM.integers(2 if dtype == "bool" else 99, size=shape)
    )
    return np.asarray(values).astype(dtype)


def tensor(dtype, *shape, **options):
    return kinds.Tensor(shape=shape, dtype=tf.as_dtype(dtype), **options)


# Each of these returns, for each column, its feature and a function from the row's number to its value.


def episodes():
    def step(number, count):
        return {
            "action": numbers("float32", 7),
            "is_last": number == count - 1,
            "reward": number / 2,
            "instruction": f"pick up the {'é' * number}",
            "observation": {"image": numbers("uint8", 2, 2, 3), "joints": numbers("int32", 2, 3)},
        }

    steps = {
        "action": tensor("float32", 7),
        "is_last": tf.bool,
        "reward": tf.float32,
        "instruction": kinds.Text(),
        "observation": {"image": kinds.Image(shape=(2, 2, 3)), "joints": tensor("int32", 2, 3)},
    }
    return {
        "metadata": ({"id": tf.int32}, lambda n: {"id": n}),
        "steps": (kinds.Dataset(steps), lambda n: [step(i, n % 4) for i in range(n % 4)]),
    }


def old():
    def words(n):
        return [[{"text": "w" * i, "box": numbers("int64", 2)} for i in range(line)] for line in range(n)]

    boxes = kinds.Sequence({"box": kinds.BBoxFeature(), "label": kinds.ClassLabel(num_classes=9)})
    return episodes() | {
        "label": (kinds.ClassLabel(names=["no", "yes"]), lambda n: ["no", "yes"][n % 2]),
        "image/name": (kinds.Text(), lambda n: f"{n}.png"),
        "objects": (boxes, lambda n: [{"box": kinds.BBox(0.0, 0.25, 0.5, 1.0), "label": i} for i in range(n)]),
        "lines": (kinds.Sequence(kinds.Sequence({"text": kinds.Text(), "box": tensor("int64", 2)})), words),
        "pair": (kinds.Sequence(tensor("float32", 3), length=2), lambda n: numbers("float32", 2, 3)),
        "audio": (kinds.Audio(sample_rate=8000), lambda n: numbers("int64", n + 1)),
        "texts": (kinds.Translation(["de", "en"]), lambda n: {"de": "ja" * n, "en": "yes"}),
        "versions": (kinds.TranslationVariableLanguages(["de", "en"]), lambda n: {"de": ["a", "b"], "en": "c"}),
        "points": (tensor("float32", None, 3), lambda n: numbers("float32", n, 3)),
        "raw": (tf.string, lambda n: b"\xff\0" * n),
        "span": (Span(), lambda n: {"start": n, "stop": 2 * n}),
    }


def all_kinds():
    def cube(n):
        return [[list(range(k)) for k in range(j)] for j in range(n)]

    def frames(n):
        return [{"depth": numbers("uint16", 2, 2), "patch": numbers("int8", i + 1, 2, n)} for i in range(n)]

    encoded = {
        "depth": tensor("uint16", 2, 2, encoding="zlib"),
        "patch": tensor("int8", None, 2, None, encoding="bytes"),
    }
    return old() | {
        "bytes": (tensor("uint8", 3), lambda n: np.array([0, 255, n], "uint8")),
        "double": (kinds.Scalar(tf.float64), lambda n: n + 0.1),
        "half": (tensor("float16", 2), lambda n: numbers("float16", 2)),
        "huge": (tensor("uint64", 2), lambda n: np.array([2**64 - 1, n], "uint64")),
        "wide": (tensor("int64", 2, None), lambda n: numbers("int64", 2, n)),
        "names": (tensor("string", 2, 1), lambda n: [["a"], ["b" * n]]),
        "cube": (kinds.Sequence(kinds.Sequence(kinds.Sequence(tf.int32))), cube),
        "exact": (tensor("float64", None, 2, encoding="bytes"), lambda n: numbers("float64", n, 2)),
        "flag": (tensor("bool", encoding="bytes"), lambda n: n % 2 == 0),
        "grid": (tensor("float32", None, None, encoding="zlib"), lambda n: numbers("float32", n, 3 - n)),
        "frames": (kinds.Dataset(encoded), frames),
        "video": (kinds.Video((None, 2, 2, 3)), lambda n: list(numbers("uint8", n + 1, 2, 2, 3))),
        "mask": (kinds.LabeledImage(labels=3, shape=(2, 2, 1)), lambda n: numbers("uint8", 2, 2, 1) % 3),
        "stereo": (kinds.Audio(shape=(None, 2), dtype=np.int16), lambda n: numbers("int16", n + 1, 2)),
        "maybe": (kinds.Scalar(tf.int32, optional=True), lambda n: n if n % 2 else None),
        "maybe_pair": (tensor("int32", 2, 1, optional=True), lambda n: [[n], [n]] if n % 2 else None),
    }


def as_plain(value):
    if isinstance(value, dict):
        return {name: as_plain(child) for name, child in value.items()}
    if isinstance(value, tf.data.Dataset):
        return [as_plain(element) for element in value]
    if isinstance(value, tf.RaggedTensor):
        return value.to_list()
    return np.asarray(value.numpy(), object if value.dtype == tf.string else None).tolist()


def make(name, columns, split_sizes):
    features = kinds.FeaturesDict({column: feature for column, (feature, _) in columns.items()})

    class MadeUp:
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            return tfds.core.DatasetInfo(builder=self, features=features)

        def _split_generators(self, _):
            return {split: self._generate_examples(numbers) for split, numbers in split_sizes.items()}

        def _generate_examples(self, row_numbers):
            for n in row_numbers:
                yield n, {column: value(n) for column, (_, value) in columns.items()}

    with tempfile.TemporaryDirectory() as folder:
        builder = type(name.title(), (MadeUp, tfds.core.GeneratorBasedBuilder), {})(data_dir=folder)
        shards = {} if name == "old" else {"num_shards": 2}
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False, **shards))
        shutil.copytree(builder.data_dir, HERE / name)
        skip = tfds.decode.SkipDecoding
        decoders = {column: skip() for column in ("video", "mask") if column in columns}
        decoders["steps"] = {"observation": {"image": skip()}}
        for split in split_sizes:
            rows = builder.as_dataset(split, decoders=decoders, read_config=tfds.ReadConfig(interleave_cycle_length=1))
            text = json.dumps(as_plain(rows), default=lambda data: data.decode("latin-1"))
            (HERE / f"{name}.{split}.json").write_text(text + "\n")
    if name == "kinds":  # TFDS 4.5 wrote features.json in this form.
        (HERE / "kinds.features-4.5.json").write_text(json.dumps(features.to_json()) + "\n")


DATASETS = {
    "episodes": (episodes, {"train": range(9), "val": range(9, 12)}),
    "kinds": (all_kinds, {"train": range(4)}),
    "old": (old, {"train": range(4)}),
}

if __name__ == "__main__":
    for dataset in sys.argv[1:]:
        make_columns, splits = DATASETS[dataset]
        make(dataset, make_columns(), splits)
