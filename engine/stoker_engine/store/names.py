"""Reads `owner/repo[@REVISION][:QUANT]`, and picks the files that such a name means."""

import re
from dataclasses import dataclass

from stoker_engine.store.files import SPLIT, split_names
from stoker_protocol.errors import ModelNotFoundError

_REPO = re.compile(
    r"(?:https://)?(?:(?:hf|huggingface)\.co/)?"
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>\w[\w./-]*))?(?::(?P<quant>\w[\w.-]*))?",
    re.ASCII,
)
QUANT = re.compile(
    r"(?:^|[-._/])((?:UD-)?(?:[IT]?Q\d\w*|B?FP?(?:16|32)|MXFP4\w*))(?=[-./]|$)", re.I
)
IMPORT_QUANT = "Q8_0"
_PREFERRED = ("Q4_K_M", "Q4_K_S", "Q4_0", "Q5_K_M", "Q6_K", "Q8_0")


@dataclass(frozen=True)
class RepoName:
    repo: str
    revision: str
    quant: str | None

    @classmethod
    def parse(cls, name: str) -> "RepoName | None":
        found = _REPO.fullmatch(name)
        if found is None or is_gguf(found["repo"]):
            return None
        return cls(found["repo"], found["revision"] or "main", found["quant"])

    def __str__(self) -> str:
        revision = "" if self.revision == "main" else f"@{self.revision}"
        return self.repo + revision + (f":{self.quant}" if self.quant else "")


def is_gguf(filename: str) -> bool:
    return filename.lower().endswith(".gguf")


def is_projector(filename: str) -> bool:
    return "mmproj" in filename.lower()


def choose_gguf(name: RepoName, filenames: list[str]) -> tuple[str, list[str]] | None:
    """The quantisation and files to fetch, or None if the repository has no GGUF model."""
    models: dict[str, list[str]] = {}
    # Shortest first, so that the model wins over a draft or other companion of the same type.
    for file in sorted(filenames, key=lambda each: (len(SPLIT.sub("", each)), each)):
        if is_gguf(file) and not is_projector(file):
            stem = SPLIT.sub("", file)[: -len(".gguf")]
            label = (QUANT.findall(stem) or [stem.rpartition("/")[2]])[-1]
            models.setdefault(label.upper(), split_names(file))
    if not models:
        return None
    if name.quant is None:
        quant = next((each for each in _PREFERRED if each in models), min(models))
    elif (quant := name.quant.upper()) not in models:
        raise ModelNotFoundError(
            f"{name.repo} has no {name.quant} file. It has: {', '.join(sorted(models))}",
            available=sorted(models),
        )
    return quant, models[quant]
