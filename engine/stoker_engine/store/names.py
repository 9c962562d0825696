"""Picks the files of a repository that a model's name means."""

import re

from stoker_engine.store.files import SPLIT, split_names
from stoker_protocol.errors import ModelNotFoundError
from stoker_protocol.model_names import RepoName, is_gguf

QUANT = re.compile(
    r"(?:^|[-._/])((?:UD-)?(?:[IT]?Q\d\w*|B?FP?(?:16|32)|MXFP4\w*))(?=[-./]|$)", re.I
)
IMPORT_QUANT = "Q8_0"
_PREFERRED = ("Q4_K_M", "Q4_K_S", "Q4_0", "Q5_K_M", "Q6_K", "Q8_0")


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
