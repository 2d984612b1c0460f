"""Copies of URLs, on fsspec's memory file system. Each cache folder stands for one machine."""

import itertools
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from cbm_jax import CbmError
from cbm_jax.io import remote
from cbm_jax.io.files import write_text

URL = "memory://bucket/run [1]"


@pytest.fixture(autouse=True)
def bucket(tmp_path, monkeypatch):
    monkeypatch.setenv("CBM_JAX_CACHE", str(tmp_path / "first"))
    files = fsspec.filesystem("memory")
    yield files
    files.store.clear()


@pytest.fixture
def transfers(monkeypatch):
    names = []

    def logged(call):
        return lambda *args: names.append(Path(args[1]).name) or call(*args)

    for verb in ("put_file", "get_file"):
        monkeypatch.setattr(MemoryFileSystem, verb, logged(getattr(MemoryFileSystem, verb)))
    return names


def contents(folder):
    files = filter(Path.is_file, folder.rglob("*"))
    return {file.relative_to(folder).as_posix(): file.read_text() for file in files}


def test_only_changes_travel_and_markers_go_last(tmp_path, monkeypatch, bucket, transfers):
    with remote.uploading():
        folder = remote.local_copy(Path(URL))
        for name in ("metrics.json", "run.json", "old/weights", "same", ".run.lock"):
            write_text(folder / name, "1")
    assert remote.location_of(folder) == URL
    assert transfers == ["weights", "same", "run.json", "metrics.json"]

    monkeypatch.setenv("CBM_JAX_CACHE", str(tmp_path / "second"))
    with remote.uploading():
        other = remote.local_copy(URL)
        transfers.clear()
        (other / "old" / "weights").unlink()
        write_text(other / "run.json", "2")
    assert transfers == ["run.json"]

    monkeypatch.setenv("CBM_JAX_CACHE", str(tmp_path / "first"))
    expected = {"metrics.json": "1", "run.json": "2", "same": "1", ".run.lock": "1"}
    assert contents(remote.local_copy(URL)) == expected
    assert transfers == ["run.json"] * 2
    assert not (folder / "old").exists()


def test_a_failed_upload_loses_nothing(monkeypatch, bucket):
    def refuse(*_):
        raise PermissionError("read only")

    with monkeypatch.context() as patch:
        patch.setattr(MemoryFileSystem, "put_file", refuse)
        with pytest.raises(CbmError, match=r"read only.*results are kept in"), remote.uploading():
            write_text(remote.local_copy(URL) / "run.json", "work")
    with remote.uploading():
        remote.local_copy(URL)
    assert bucket.cat_file(f"{URL}/run.json") == b"work"


@pytest.fixture
def outage(monkeypatch):
    """Within it uploads fail. As on S3, a listing says other things of a file than `info` does."""

    def refuse(*_):
        raise ConnectionError("no route")

    @contextmanager
    def failing():
        with monkeypatch.context() as patch:
            for verb in ("put_file", "rm_file"):
                patch.setattr(MemoryFileSystem, verb, refuse)
            with pytest.raises(CbmError, match="no route"), remote.uploading():
                yield remote.local_copy(URL)

    def info(files, path, original=MemoryFileSystem.info, **options):
        return original(files, path, **options) | {"RequestId": next(requests)}

    requests = itertools.count()
    monkeypatch.setattr(MemoryFileSystem, "info", info)
    with remote.uploading():
        for name in ("run.json", "metrics.json", "large"):
            write_text(remote.local_copy(URL) / name, "old")
    return failing


def in_bucket(bucket):
    return {Path(name).name: bucket.cat_file(name).decode() for name in bucket.find(URL)}


def test_newer_work_survives_a_failed_upload_and_the_rest_stays(bucket, outage, transfers):
    with outage() as folder:
        write_text(folder / "run.json", "new")
        (folder / "metrics.json").unlink()
    os.utime(folder / "large", (0, 0))
    with remote.uploading():
        assert contents(remote.local_copy(URL)) == {"run.json": "new", "large": "old"}
    assert in_bucket(bucket) == {"run.json": "new", "large": "old"}
    assert transfers == ["run.json"]


def test_a_file_that_changed_on_both_sides_is_kept_on_both(bucket, outage):
    with outage() as folder:
        write_text(folder / "run.json", "ours")
    bucket.pipe_file(f"{URL}/run.json", b"old")  # a new date, and the same content
    assert contents(remote.local_copy(URL))["run.json"] == "ours"
    bucket.pipe_file(f"{URL}/run.json", b"theirs")
    with pytest.raises(CbmError, match=r"run\.json has changed both"), remote.uploading():
        remote.local_copy(URL)
    assert (contents(folder)["run.json"], in_bucket(bucket)["run.json"]) == ("ours", "theirs")


def test_a_file_that_appears_in_the_bucket_during_the_work_is_not_replaced(bucket):
    def work():
        folder = remote.local_copy(URL)
        bucket.pipe_file(f"{URL}/report.html", b"the user's")
        write_text(folder / "report.html", "ours")

    with pytest.raises(CbmError, match="changed both"), remote.uploading():
        work()
    assert in_bucket(bucket) == {"report.html": "the user's"}


def test_clearing_the_cache_during_a_command_deletes_nothing_in_the_bucket(bucket):
    bucket.pipe_file(f"{URL}/store/manifest.json", b"{}")
    with pytest.raises(CbmError, match="removed while it was in use"), remote.uploading():
        shutil.rmtree(remote.local_copy(URL))
    assert contents(remote.local_copy(URL)) == {"store/manifest.json": "{}"}


def test_a_url_may_name_one_file(tmp_path):
    with remote.uploading():
        write_text(remote.local_copy(f"file://{tmp_path}/out/page.html"), "page")
    assert contents(tmp_path / "out") == {"page.html": "page"}


@pytest.mark.parametrize(
    ("url", "cause"), [("nowhere://a/b", "Protocol not known"), ("memory://a/../b", "without '..'")]
)
def test_unusable_urls_are_refused(url, cause):
    with pytest.raises(CbmError, match=cause):
        remote.local_copy(url)


@pytest.mark.parametrize("path", ["runs/a", "c:/runs", "runs/gs:/a", "tfds:cifar10"])
def test_paths_are_left_alone(path):
    assert remote.local_copy(path) == Path(path)
