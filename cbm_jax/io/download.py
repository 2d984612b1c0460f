"""Files pinned by URL and SHA-256, and the cache that they are kept in."""

import os
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

from platformdirs import user_cache_path

from cbm_jax.errors import CbmError

_TIMEOUT_SECONDS = 60


def cache_folder() -> Path:
    return Path(os.environ.get("CBM_JAX_CACHE") or user_cache_path("cbm-jax", appauthor=False))


def fetch(url: str, digest: str) -> Path:
    """The file at `url`, downloaded once, and only if its content has that SHA-256."""
    import pooch

    target = cache_folder() / "downloads" / digest / PurePosixPath(urlsplit(url).path).name
    downloader = pooch.HTTPDownloader(timeout=_TIMEOUT_SECONDS)
    try:
        pooch.retrieve(url, f"sha256:{digest}", target.name, target.parent, downloader=downloader)
    except OSError as error:
        raise CbmError(
            f"Cannot download {url} ({error}). Fetch it another way, and save it as {target}."
        ) from error
    except ValueError as error:
        raise CbmError(
            f"{url} is not the file that the config pins. If the new content is what you want, "
            f"pin that. {error}"
        ) from error
    return target
