"""Where a model's files are: in a folder, or on the Hugging Face Hub."""

import os
import re
import warnings
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

from fastflow.common.checks import check_bytes

REPOSITORY = r"\w[\w.-]*/\w[\w.-]*"


def repository(given: str | os.PathLike[str], revision: str | None = None) -> str | None:
    """The Hub id that `given` is, or None if it is a folder that exists. It makes no request.

    "owner/name" may as well be a mistyped path, and anyone can publish under that name. So it is
    an id only with a revision, which no folder has, or if that id has been downloaded before.
    """
    text, path = os.fspath(given), Path(given)
    if explicit := re.fullmatch(rf"hf://?({REPOSITORY})", text):  # a Path drops one slash
        return explicit[1]
    if path.is_dir():
        return None
    if path.exists():
        raise NotADirectoryError(f"{text} is a file, and a model is a folder")
    if not re.fullmatch(REPOSITORY, text):
        raise FileNotFoundError(f"there is no folder {text}")
    owner, name = path.parts
    beside = [found.parts[0] for found in Path().glob(f"*/{name}/config.json")]
    near = get_close_matches(owner, beside, n=1)
    local = near or not isinstance(given, str) or os.path.lexists(owner)
    if local or not (revision or _is_cached(owner, name)):
        hint = f", but there is {near[0]}/{name}" if near else ""
        raise FileNotFoundError(f"there is no folder {text}{hint}. For the Hub, give hf://{text}")
    return text


def announce(given: str | os.PathLike[str], revision: str | None = None) -> str | None:
    """`repository`, which says so where only an earlier download makes `given` an id."""
    if (repo := repository(given, revision)) == given and not revision:
        warnings.warn(
            f"there is no folder {repo}, so this is the model of that name that was downloaded "
            f"from the Hub: give hf://{repo} to say so",
            stacklevel=2,
        )
    return repo


def fetch(given: str | os.PathLike[str], revision: str | None, name: str, limit: int) -> Path:
    """One of a model's files, of up to `limit` bytes. On the Hub, its folder is its commit."""
    if repo := announce(given, revision):
        import huggingface_hub as client

        download: Any = partial(client.hf_hub_download, repo, name, revision=revision)
        try:
            check_bytes(f"{name} of {repo}", download(dry_run=True).file_size, limit)
            path = Path(download())
        except (client.errors.HfHubHTTPError, client.errors.EntryNotFoundError) as error:
            raise FileNotFoundError(
                f"the Hugging Face Hub gave no {name} for {repo}: {' '.join(str(error).split())}"
            ) from error
    elif revision is not None:
        raise ValueError(
            f"{given} is a folder, which has no revisions: for the Hub, give hf://{given}"
        )
    elif not (path := Path(given, name)).is_file():
        raise FileNotFoundError(f"{given} is not a saved model: it has no {name}")
    check_bytes(path, path.stat().st_size, limit)
    return path


def _is_cached(owner: str, name: str) -> bool:
    from huggingface_hub import constants

    return any(Path(constants.HF_HUB_CACHE, f"models--{owner}--{name}").glob("snapshots/*/*"))
