"""Describes Stoker's Python API, config keys, wire messages and commands, and compares two of them.

A description maps each item, such as a method or a command, to the names that it `offers` and
those that it `requires` of a caller. Items are named by how a user reaches them.
"""

import builtins
import dataclasses
import inspect
import json
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Unpack, get_args, get_origin, get_type_hints
from unittest.mock import MagicMock

import msgspec

MODULES = ("stoker", "stoker.qt", "stoker.tk", "stoker.plugins", "stoker.ray", "stoker.testing")
SPECIAL_METHODS = {
    f"__{a}{name}__" for a in ("", "a") for name in ("enter", "exit", "iter", "next")
}
UNLISTED_COMMANDS = ("list", "stop")  # Documented aliases that `--help` leaves out.


def breaks(released, current):
    """List what would stop a program that was written for `released`. Additions are allowed."""
    found = []
    for item, old in released.items():
        if (new := current.get(item)) is None:
            found.append(f"{item} is gone")
            continue
        found += [f"{item} has lost {name}" for name in _only_in(old, new, "offers")]
        found += [f"{item} now requires {name}" for name in _only_in(new, old, "requires")]
    return found


def _only_in(one, other, key):
    return sorted({*one.get(key, ())} - {*other.get(key, ())})


def _item(offers=(), requires=()):
    lists = {"offers": sorted({*offers}), "requires": sorted({*requires})}
    return {key: names for key, names in lists.items() if names}


def describe_library(setup=""):
    """Describe what can be imported. This takes a new process, in which Ray is a mock."""
    code = f"{setup}\nfrom {__name__} import _print_library\n_print_library()"
    root = Path(__file__).parents[2]
    return json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=root))


def _print_library():
    for name in (
        "",
        ".exceptions",
        ".serve",
        ".serve.config",
        ".serve.exceptions",
        ".serve.handle",
    ):
        sys.modules[f"ray{name}"] = MagicMock()
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(dict(_python_api(folder)) | dict(_declared_data())))


# The Python API


def _python_api(folder):
    modules = [*map(import_module, MODULES)]
    public = {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}
    stoker = modules[0]
    with stoker.connect(f"file://{folder}/no-worker.json") as client:
        # Some attributes exist only on an instance.
        bridge = stoker.tk.Bridge(MagicMock(), client)
        samples = [client, client.aio, bridge, bridge.run(int), stoker.StokerError("")]
        instances = {type(each): each for each in samples}
        for path, value in public.items():
            if inspect.isclass(value):
                yield from _class(path, value, instances.get(value), public)
            else:
                yield path, _function(value)
    for toolkit in (stoker.qt, stoker.tk):  # The only classes that an app constructs itself.
        yield f"{toolkit.__name__}.Bridge()", _function(toolkit.Bridge.__init__)


def _is_stokers(kind):
    return inspect.isclass(kind) and kind.__module__.startswith("stoker")


def _class(path, kind, instance, public):
    members = {}
    for base in filter(_is_stokers, reversed(kind.__mro__)):
        members |= vars(base)
    is_record = issubclass(kind, msgspec.Struct) or dataclasses.is_dataclass(kind)
    fields = get_type_hints(kind) if is_record else {}
    attributes = {} if instance is None else vars(instance)
    names = [
        name
        for name in {*members, *fields, *attributes} - {"staticMetaObject"}
        if name in SPECIAL_METHODS or not name.startswith("_")
    ]
    known = public | vars(builtins)
    bases = [f"base {name}" for name, each in known.items() if _is_base(each, kind)]
    yield path, _item([*names, *bases])
    for name in sorted({*names} - SPECIAL_METHODS):
        if inspect.isfunction(members.get(name)):
            yield f"{path}.{name}", _function(members[name])
        value = attributes.get(name)
        inner = [type(value)] if name in attributes else _types_in(fields.get(name))
        for each in filter(_is_stokers, inner):
            if each not in public.values():
                yield from _class(f"{path}.{name}", each, value, public)


def _is_base(candidate, kind):
    return any(candidate is each for each in kind.__mro__[1:-1])


def _types_in(hint):
    return [get_origin(hint) or hint, *(each for a in get_args(hint) for each in _types_in(a))]


def _function(function):
    offers = ["async" if inspect.iscoroutinefunction(function) else "sync"]
    requires = []
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, each in enumerate(parameters):
        if each.kind is each.VAR_POSITIONAL:
            offers.append("*arguments")
        elif each.kind is each.VAR_KEYWORD and get_origin(each.annotation) is Unpack:
            (keywords,) = get_args(each.annotation)
            keywords = get_origin(keywords) or keywords
            offers += keywords.__annotations__
            requires += keywords.__required_keys__
        elif each.kind is each.VAR_KEYWORD:
            offers.append("**keywords")
        else:
            name = f"argument {position}" if each.kind is each.POSITIONAL_ONLY else each.name
            offers.append(name)
            if each.kind is each.POSITIONAL_OR_KEYWORD:
                offers.append(f"{name} as argument {position}")
            if each.default is each.empty:
                requires.append(name)
    return _item(offers, requires)


# Config keys and wire messages. Their classes are internal, so each is found by its public keys.


def _declared_data():
    for struct in filter(_is_stokers, _subclasses(msgspec.Struct)):
        keys, config = {*struct.__struct_encode_fields__}, struct.__struct_config__
        if config.tag_field == "kind" and "uuid" in keys and not struct.__subclasses__():
            path, is_input = f"wire {config.tag}", "clientId" in keys
        elif keys >= {"version", "bind", "models"}:
            path, is_input = "config", True
        elif keys >= {"model", "min_replicas"}:
            path, is_input = "stoker.ray.build arguments", True
        else:
            continue
        yield from _object(path, msgspec.inspect.type_info(struct), is_input)


def _subclasses(kind):
    return [each for child in kind.__subclasses__() for each in (child, *_subclasses(child))]


def _object(path, struct, is_input):
    offers = [field.encode_name for field in struct.fields]
    for field in struct.fields:
        for each in _alternatives(field.type):
            if isinstance(each, msgspec.inspect.LiteralType):
                offers += [f"{field.encode_name}={value}" for value in each.values]
            elif isinstance(each, msgspec.inspect.StructType):
                tag = f"[{each.tag}]" if each.tag else ""
                yield from _object(f"{path}.{field.encode_name}{tag}", each, is_input)
    yield path, _item(offers, [f.encode_name for f in struct.fields if f.required and is_input])


def _alternatives(info):
    """The types that a value can have, looking inside unions and lists."""
    inner = [getattr(info, name) for name in ("type", "item_type") if hasattr(info, name)]
    inner += getattr(info, "types", ())
    return [each for child in inner for each in _alternatives(child)] if inner else [info]


# The command line


def describe_commands(program=(sys.executable, "-m", "stoker")):
    """Describe each command from its `--help`."""

    def read_help(*command):
        done = subprocess.run([*program, *command, "--help"], capture_output=True, text=True)
        if done.returncode:
            return {}
        found = {" ".join(["$ stoker", *command]): _command(done.stdout)}
        names = re.findall(r"^  (\w[\w-]*)", done.stdout.partition("\nCommands:\n")[2], re.M)
        names += () if command else UNLISTED_COMMANDS
        with ThreadPoolExecutor(4) as pool:
            for each in pool.map(lambda name: read_help(*command, name), names):
                found |= each
        return found

    return read_help()


def _command(text):
    sections = dict(re.findall(r"^(\w+):\n((?:  .*\n)+)", text, re.M))
    offers, requires = [], []
    for position, entry in enumerate(_entries(sections.get("Arguments", ""))):
        offers.append(name := f"argument {position}")
        offers += [f"{name} repeated"] if "..." in entry.split()[0] else []
        requires += [name] if "required]" in entry else []
    for entry in _entries(sections["Options"]):
        words = re.split(r"\s{2,}", entry)[0].replace(",", "").split()
        value = "" if words[-1].startswith("-") else " VALUE"
        flags = [word + value for word in words if word.startswith("-")]
        offers += flags + re.findall(r"env\s+var:\s+(\w+)", entry)
        requires += flags if "required]" in entry else []
    return _item(offers, requires)


def _entries(section):
    return re.split(r"^  (?=\S)", section, flags=re.M)[1:]
