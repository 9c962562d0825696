"""A model's default sampling options: its file's `general.sampling.*` values, or else Stoker's."""

import msgspec

from stoker_protocol.options import SamplerOptions, with_defaults

SAMPLING_PREFIX = "general.sampling."

_NEUTRAL = SamplerOptions(
    temperature=1.0,
    top_k=0,
    top_p=1.0,
    min_p=0.0,
    frequency_penalty=0.0,
    presence_penalty=0.0,
    repetition_penalty=1.0,
)
# These are llama.cpp's defaults. They keep the many unlikely tokens from derailing a long answer.
_TRUNCATION = SamplerOptions(top_k=40, top_p=0.95, min_p=0.05)
_OPTION_NAMES = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_SAMPLER_ORDER = "penalties;temperature;top_k;top_p;min_p"
_UNSUPPORTED_SAMPLERS = {"mirostat": "Mirostat", "xtc_probability": "XTC"}
# These only tune a sampler that one of the keys above turns on.
_UNSUPPORTED_PARAMETERS = ("mirostat_tau", "mirostat_eta", "xtc_threshold")


def read_sampling_defaults(metadata: dict[str, str]) -> tuple[SamplerOptions, list[str]]:
    """Return a value for every option, and a warning for each value that cannot be honoured.

    `metadata` has the file's values as text, by their keys without `SAMPLING_PREFIX`.
    """
    options, problems = SamplerOptions(), {}
    for key, text in metadata.items():
        if name := _OPTION_NAMES.get(key):
            try:
                options = with_defaults(options, _parse_option(name, text))
            except ValueError:
                problems[key] = f"that is not a valid `{name}`"
        elif key in _UNSUPPORTED_SAMPLERS:
            if _parse_number(text) != 0:
                problems[key] = f"Stoker has no {_UNSUPPORTED_SAMPLERS[key]} sampler"
        elif key == "sequence":
            if text not in ("", _SAMPLER_ORDER):
                problems[key] = f"Stoker's order is always {_SAMPLER_ORDER}"
        elif key != "penalty_last_n" and key not in _UNSUPPORTED_PARAMETERS:
            problems[key] = "Stoker does not know this key"

    window = _parse_number(metadata.get("penalty_last_n", "-1"))
    if window == 0:
        options.repetition_penalty = None
    elif window != -1 and options.repetition_penalty not in (None, 1):
        problems["penalty_last_n"] = "`repetition_penalty` covers the whole prompt and answer"

    # A maker who chose a truncation, such as `top_p` alone, did not mean others to be added.
    if (options.top_k, options.top_p, options.min_p) == (None, None, None):
        options = with_defaults(options, _TRUNCATION)
    warnings = [
        f"The model's {SAMPLING_PREFIX + key!r:.80} of {metadata[key]!r:.80} is not used: {reason}."
        for key, reason in sorted(problems.items())
    ]
    return with_defaults(options, _NEUTRAL), warnings


def _parse_option(name: str, text: str) -> SamplerOptions:
    value = float(text)
    if name == "top_k" and value.is_integer():
        value = max(int(value), 0)  # In llama.cpp and vLLM, a negative value turns it off too.
    return msgspec.convert({name: value}, SamplerOptions)


def _parse_number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None
