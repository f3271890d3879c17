"""Where a model's files are: in a folder, or on the Hugging Face Hub."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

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


@dataclass
class Folder:
    path: Path

    def file(self, name: str, limit: int) -> Path:
        path = self.path / name
        if not path.is_file():
            raise FileNotFoundError(f"{self.path} is not a saved model: it has no {name}")
        check_bytes(path, path.stat().st_size, limit)
        return path


@dataclass
class Repository:
    name: str
    revision: str | None

    def file(self, name: str, limit: int) -> Path:
        """Download one file, unless the cache has it. Later ones come from the same commit."""
        import huggingface_hub as client

        where = {"repo_id": self.name, "filename": name, "revision": self.revision}
        size = 0
        if not isinstance(client.try_to_load_from_cache(**where), str):  # type: ignore[arg-type]
            with suppress(Exception):  # the download meets the same fault, and says more of it
                size = client.get_hf_file_metadata(client.hf_hub_url(**where)).size or 0  # type: ignore[arg-type]
        check_bytes(f"{name} of {self.name}", size, limit)
        try:
            path = Path(client.hf_hub_download(**where))  # type: ignore[call-overload]
        except (client.errors.HfHubHTTPError, client.errors.EntryNotFoundError) as error:
            raise FileNotFoundError(
                f"there is no folder {self.name}, and the Hugging Face Hub gave no {name} for that "
                f"id: {' '.join(str(error).split())}"
            ) from error
        self.revision = path.parent.name
        return Folder(path.parent).file(name, limit)


def locate(given: str | os.PathLike[str], revision: str | None) -> Folder | Repository:
    if name := repository(given):
        return Repository(name, revision)
    if revision is not None:
        raise ValueError(
            f"{given} is a folder, which has no revisions: for the Hub, give hf://{given}"
        )
    return Folder(Path(given))
