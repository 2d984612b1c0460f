"""Copies of URLs, on fsspec's memory file system. Each cache folder stands for one machine."""

import shutil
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
