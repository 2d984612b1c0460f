"""Data sets of tensorflow-datasets, by name. Reading prepared ones needs no TensorFlow."""

import hashlib
import io
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from cbm_jax import progress
from cbm_jax.data.splits import SPLIT_OF_NAME
from cbm_jax.errors import CbmError, some, warn
from cbm_jax.io.download import cache_folder
from cbm_jax.io.files import file_version, reading_saved, staged
from cbm_jax.io.listing import Found, Images, Source, arrange
from cbm_jax.io.pictures import decode

PREFIX = "tfds:"
UNNAMED = "#"  # begins the name of an example that has only its place in TFDS's shuffle
_NAMES = ("id", "file_name", "filename", "image/filename")


class Prepared:
    """A data set on disk, as ArrayRecord files."""

    def __init__(self, source: str, prepare: bool) -> None:
        self.source = source
        with _explained(source):
            import tensorflow_datasets as tfds

            builder = _builder(tfds, source, prepare)
            features = builder.info.features
            pair: Any = builder.info.supervised_keys or ("image", "label")
            kinds = (tfds.features.Image, tfds.features.ClassLabel)
            if not all(
                isinstance(key, str) and key in features and isinstance(features[key], kind)
                for key, kind in zip(pair, kinds, strict=False)
            ):
                raise CbmError(
                    f"{source} is not a set of images with one class each: it has "
                    f"{some(features.keys())}. Name another."
                )
            self._image, self._label = pair[:2]
            self._name = next((key for key in _NAMES if key in features), None)
            pictures = [key for key, kind in features.items() if isinstance(kind, kinds[0])]
            decoders = {key: tfds.decode.SkipDecoding() for key in pictures}
            self._splits = {
                name: builder.as_data_source(name, decoders=decoders)
                for name in map(str, builder.info.splits)
                if name in SPLIT_OF_NAME
            }
        self.location = PREFIX + ":".join(builder.info.full_name.rsplit("/", 1))
        self.classes: list[str] = features[self._label].names
        self.other_splits = [name for name in builder.info.splits if name not in self._splits]
        self._folder = Path(builder.data_dir)
        self._lock = threading.Lock()

    def file(self, example: int) -> tuple[IO[bytes], str]:
        """The encoded picture of `example`, which is a row of the index."""
        split, place, name = (self.index[key][example].as_py() for key in ("split", "place", "id"))
        with self._lock:
            content = self._splits[split][place][self._image]
        return io.BytesIO(content), f"{name} of {self.source}"

    @cached_property
    def index(self) -> pa.Table:
        """Each example's split, place, id, label and digest. Cached, as it reads every byte."""
        files = sorted(self._folder.resolve().iterdir())
        state = [(str(file), file_version(file)) for file in files]
        key = hashlib.sha256(repr(state).encode()).hexdigest()[:16]
        if not (path := cache_folder() / "tfds" / f"{key}.parquet").is_file():
            with _explained(self.source):
                table = pa.Table.from_pylist(list(self._examples()))
            with staged(path) as draft:
                pq.write_table(table.sort_by("id"), draft, compression="zstd")
        with reading_saved(path):
            return pq.read_table(path)

    def _examples(self) -> Iterator[dict[str, Any]]:
        taken: set[str] = set()
        total = sum(map(len, self._splits.values()))
        with progress.track(f"Listing {self.source}", total) as advance:
            for split, examples in self._splits.items():
                for place in range(len(examples)):
                    example = examples[place]
                    given = example[self._name] if self._name else f"{UNNAMED}{place:09d}"
                    name = f"{split}/{given.decode() if isinstance(given, bytes) else given}"
                    taken.add(name := f"{name}/{UNNAMED}{place}" if name in taken else name)
                    yield {
                        "split": split,
                        "place": place,
                        "id": name,
                        "label": int(example[self._label]),
                        "digest": hashlib.sha256(example[self._image]).hexdigest()[:16],
                    }
                    advance(1)


@dataclass(frozen=True)
class DatasetImages(Images):
    data: Prepared
    examples: list[int]  # each row's place in the index

    def file(self, row: int) -> tuple[IO[bytes], str]:
        return self.data.file(self.examples[row])

    @property
    def location(self) -> str:
        return self.data.location

    def contents(self, known: pa.Table | None) -> dict[str, list[Any]]:
        return {"digest": self.data.index["digest"].take(self.examples).to_pylist()}


def open_dataset(source: str, class_names: list[str] | None = None) -> DatasetImages:
    """A TFDS data set, prepared first if need be. Rows are in the order of the examples' names."""
    data = Prepared(source, prepare=True)
    if data.other_splits:
        warn(f"Ignored the splits {some(data.other_splits)} of {source}.")
    splits, labels, ids = (data.index[key].to_pylist() for key in ("split", "label", "id"))
    found = [
        Found(SPLIT_OF_NAME[split], data.classes[label], name)
        for split, label, name in zip(splits, labels, ids, strict=True)
        if label >= 0
    ]
    if unlabelled := [split for split, label in zip(splits, labels, strict=True) if label < 0]:
        warn(
            f"Left out {len(unlabelled):,} images of {source} that have no label, in "
            f"{some(sorted(set(unlabelled)))}."
        )
    example = {name: at for at, name in enumerate(ids)}

    def digests(names: list[str]) -> list[str]:
        return data.index["digest"].take([example[name] for name in names]).to_pylist()

    listing = arrange(found, data.classes, Source(source, class_names, digests))
    return DatasetImages(*listing, None, data, [example[name] for name in listing.ids])


def pictures_of(source: str, digests: list[str], bits: int | None) -> Callable[[int], Image.Image]:
    """Opens the picture with `digests[row]`. Nothing is downloaded."""
    data = Prepared(source, prepare=False)
    example = {digest: at for at, digest in enumerate(data.index["digest"].to_pylist())}
    if not example.keys() >= set(digests):
        raise CbmError(f"{source} now holds other pictures than the store was made from.")
    return lambda row: decode(*data.file(example[digests[row]]), bits)


def _builder(tfds: Any, source: str, prepare: bool) -> Any:
    """The data set's builder, kept from asking Google's servers for lists and prepared copies."""
    visibility = tfds.core.visibility
    with visibility.set_availables_tmp([visibility.DatasetType.TFDS_PUBLIC]):
        builder = tfds.builder(
            source.removeprefix(PREFIX), try_gcs=False, data_dir=os.environ.get("TFDS_DATA_DIR")
        )
    if not builder.is_prepared():
        if not prepare:
            raise CbmError(f"{source} is no longer in {builder.data_dir}. Set TFDS_DATA_DIR.")
        progress.say(f"Preparing {source} in {builder.data_dir}")
        # TensorFlow prepares the data, and would take nearly all of a GPU's memory for good.
        os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
        offline = tfds.download.DownloadConfig(try_download_gcs=False)
        with redirect_stdout(sys.stderr):
            builder.download_and_prepare(download_config=offline, file_format="array_record")
    if builder.info.file_format != tfds.core.FileFormat.ARRAY_RECORD:
        raise CbmError(
            f"{builder.data_dir} is not in the ArrayRecord format, so its rows cannot be read by "
            "number. Set TFDS_DATA_DIR to another folder, and it is prepared again there."
        )
    return builder


@contextmanager
def _explained(source: str) -> Iterator[None]:
    try:
        yield
    except CbmError:
        raise
    except ImportError as error:
        package = {"tensorflow_datasets": '".[tfds]"', "cv2": "opencv-python-headless"}
        missing = error.name or getattr(error.__cause__, "name", None) or "tensorflow"
        raise CbmError(
            f"{source} needs {missing}, which is not installed. In the cbm-jax folder, run: "
            f"pip install {package.get(missing, missing)}"
        ) from error
    except Exception as error:  # builders raise what they like, assertions included
        lines = str(error).strip().splitlines()
        gist = [line for line in lines if not line.lstrip().startswith("- ")][:12]
        raise CbmError(f"Cannot open {source}: {' '.join(' '.join(gist).split())}") from error
