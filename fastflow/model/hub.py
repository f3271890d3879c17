"""Where a model's files are: in a folder, or on the Hugging Face Hub."""

import os
import re
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

from fastflow.common.checks import check_bytes

REPOSITORY = r"\w[\w.-]*/\w[\w.-]*"


def repository(given: str | os.PathLike[str]) -> str | None:
    """The Hub id that `given` is, or None if it is a folder that exists."""
    text, path = os.fspath(given), Path(given)
    if explicit := re.fullmatch(rf"hf://?({REPOSITORY})", text):  # a Path drops one slash
        return explicit[1]
    if path.is_dir():
        return None
    if path.exists():
        raise NotADirectoryError(f"{text} is a file, and a model is a folder")
    if not re.fullmatch(REPOSITORY, text):
        raise FileNotFoundError(f"there is no folder {text}")
    # Anyone can publish under a name that a slip of the finger gives.
    owner, name = path.parts
    beside = [found.parts[0] for found in Path().glob(f"*/{name}/config.json")]
    near = get_close_matches(owner, beside, n=1)
    if near or not isinstance(given, str) or Path(owner).exists():
        hint = f", but there is {near[0]}/{name}" if near else ""
        raise FileNotFoundError(f"there is no folder {text}{hint}. For the Hub, give hf://{text}")
    return text


def fetch(given: str | os.PathLike[str], revision: str | None, name: str, limit: int) -> Path:
    """One of a model's files, of up to `limit` bytes. On the Hub, its folder is its commit."""
    if repo := repository(given):
        import huggingface_hub as client

        download: Any = partial(client.hf_hub_download, repo, name, revision=revision)
        try:
            check_bytes(f"{name} of {repo}", download(dry_run=True).file_size, limit)
            path = Path(download())
        except (client.errors.HfHubHTTPError, client.errors.EntryNotFoundError) as error:
            raise FileNotFoundError(
                f"there is no folder {repo}, and the Hugging Face Hub gave no {name} for that "
                f"id: {' '.join(str(error).split())}"
            ) from error
    elif revision is not None:
        raise ValueError(
            f"{given} is a folder, which has no revisions: for the Hub, give hf://{given}"
        )
    elif not (path := Path(given, name)).is_file():
        raise FileNotFoundError(f"{given} is not a saved model: it has no {name}")
    check_bytes(path, path.stat().st_size, limit)
    return path
