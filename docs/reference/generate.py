"""Writes the pages of this folder: `python docs/reference/generate.py`.

Importing blockscale only finds the public names. Signatures and docstrings are read from the source
text, so the pages do not depend on the version of Python or of torch.
"""

import ast
import functools
import importlib
import inspect
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import blockscale

FOLDER = Path(__file__).parent
NOTICE = "<!-- Made from the docstrings by generate.py. Edit those, and run it again. -->"
#: Users get instances of these from functions, so their constructors are no part of the interface.
NOT_CONSTRUCTED = blockscale.Format, blockscale.QuantizedTensor


class Entry(NamedTuple):
    name: str
    #: Empty for what is not called.
    signature: str
    doc: str
    members: tuple["Entry", ...] = ()


def public_modules() -> list[ModuleType]:
    exported = [getattr(blockscale, name) for name in blockscale.__all__]
    on_request = [importlib.import_module(f"blockscale.{name}") for name in ("hf", "testing", "te")]
    return [blockscale, *filter(inspect.ismodule, exported), *on_request]


@functools.cache
def _source(module: str) -> tuple[list[ast.stmt], list[str]]:
    text = inspect.getsource(sys.modules[module])
    return ast.parse(text).body, text.splitlines()


def _name(node: ast.stmt) -> str:
    """What a statement defines, or an empty string."""
    if isinstance(node, ast.Assign):
        return getattr(node.targets[0], "id", "")
    if isinstance(node, ast.AnnAssign):
        return getattr(node.target, "id", "")
    return getattr(node, "name", "")


def _definition(body: list[ast.stmt], name: str) -> Any:
    """The last one, which follows any overloads, or `None`."""
    return next((node for node in reversed(body) if _name(node) == name), None)


def _node(value: Any) -> Any:
    """The definition of a class or of a function at the top of its module."""
    return _definition(_source(value.__module__)[0], value.__name__)


def _comment(module: str, node: ast.stmt) -> str:
    """The `#:` lines above an assignment, which stand in for its docstring."""
    above = "\n".join(_source(module)[1][: node.lineno - 1]) + "\n"
    block = re.search(r"(^ *#:.*\n)*\Z", above, re.M)
    return re.sub(r"^ *#: ?", "", block[0], flags=re.M).strip()


def _parameters(module: str, node: ast.FunctionDef) -> list[str]:
    """With defaults and without types. The keys of an unpacked `TypedDict` are spelled out."""

    def show(argument: ast.arg, default: ast.expr | None) -> str:
        value = "" if default is None else "=" + ast.unparse(default).replace("'", '"')
        return argument.arg + value

    arguments = node.args
    positional = arguments.posonlyargs + arguments.args
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    shown = [text for text in map(show, positional, defaults) if text not in ("self", "cls")]
    keywords = list(map(show, arguments.kwonlyargs, arguments.kw_defaults))
    rest = []
    if arguments.kwarg and isinstance(unpack := arguments.kwarg.annotation, ast.Subscript):
        keys = eval(ast.unparse(unpack.slice), vars(sys.modules[module])).__annotations__
        keywords += [f"{key}=..." for key in keys]
    elif arguments.kwarg:
        rest = [f"**{arguments.kwarg.arg}"]
    if arguments.vararg or keywords:
        shown.append(f"*{arguments.vararg.arg}" if arguments.vararg else "*")
    return shown + keywords + rest


def _signature(label: str, module: str, node: ast.FunctionDef) -> str:
    lines = [f"{label}("]
    for parameter in _parameters(module, node):
        if len(lines[-1]) + len(parameter) > 88:
            lines[-1:] = [lines[-1].rstrip(), "    "]
        lines[-1] += parameter + ", "
    return "\n".join(lines).removesuffix(", ") + ")"


def _function_entry(label: str, module: str, node: ast.FunctionDef) -> Entry:
    return Entry(node.name, _signature(label, module, node), ast.get_docstring(node) or "")


def _members(cls: type, public: list[type]) -> Iterator[Entry]:
    """The methods and attributes of `cls`, and of those of its bases that have no entry."""
    described = {base for other in cls.__mro__[1:] if other in public for base in other.__mro__}
    seen = set()
    for base in cls.__mro__:
        if base in described or not base.__module__.startswith("blockscale"):
            continue
        body = _node(base).body
        for node in body:
            name = _name(node)
            if not name or name.startswith("_") or name in seen:
                continue
            if not isinstance(node, ast.FunctionDef):
                member = Entry(name, "", _comment(base.__module__, node))
            elif callable(getattr(base, name)):
                member = _function_entry(name, base.__module__, _definition(body, name))
            else:  # a property
                member = Entry(name, "", ast.get_docstring(node) or "")
            # Undocumented, an inherited member or an override would tell the reader nothing.
            if member.doc or not any(name in dir(other) for other in cls.__bases__):
                seen.add(name)
                yield member


def _class_entry(label: str, cls: type, public: list[type]) -> Entry:
    signature = ""
    for base in cls.__mro__:
        if cls in NOT_CONSTRUCTED or not base.__module__.startswith("blockscale"):
            continue
        body = _node(base).body
        if constructor := _definition(body, "__init__") or _definition(body, "__new__"):
            signature = _signature(label, base.__module__, constructor)
            break
    doc = ast.get_docstring(_node(cls)) or ""
    bases = [f"[`{b.__name__}`](#{b.__name__.lower()})" for b in cls.__mro__[1:] if b in public]
    if doc and bases:
        doc += f"\n\nInherits from {', '.join(bases)}."
    return Entry(cls.__name__, signature, doc, tuple(_members(cls, public)))


def _constant_entry(package: str, name: str, value: Any) -> Entry:
    """A number speaks for itself. Any other value needs a comment where it is assigned."""
    modules = sorted(module for module in sys.modules if module.startswith(package))
    nodes = ((module, _definition(_source(module)[0], name)) for module in modules)
    comment = next(_comment(module, node) for module, node in nodes if node)
    return Entry(name, "", f"Equals {value}. {comment}" if isinstance(value, int) else comment)


def entries(module: ModuleType) -> Iterator[Entry]:
    """One for each name in `module.__all__`, submodules aside."""
    values = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    classes = list(filter(inspect.isclass, values.values()))
    for name, value in values.items():
        label = f"{module.__name__}.{name}"
        if inspect.ismodule(value):
            continue
        if not hasattr(value, "__name__"):
            yield _constant_entry(module.__name__, name, value)
        elif value.__name__ != name:
            yield Entry(name, "", f"Another name for `{value.__name__}`.")
        elif inspect.isclass(value):
            yield _class_entry(label, value, classes)
        else:
            yield _function_entry(label, value.__module__, _node(value))


def _markdown(doc: str) -> str:
    """Turns each indented section, such as `Args:`, into a list or a paragraph."""

    def section(match: re.Match[str]) -> str:
        body = re.sub(r"^    ", "", match[2], flags=re.M)
        body = re.sub(r"^([*\w][*\w, ]*):\s", r"- `\1`: ", body, flags=re.M)
        body = re.sub(r"^    ", "  ", body, flags=re.M)
        return f"**{match[1].replace('Args', 'Arguments')}**\n\n{body}"

    pattern = r"^(Args|Attributes|Returns|Raises):\n((?:    .*\n)+)"
    return re.sub(pattern, section, doc + "\n", flags=re.M).strip()


def _section(entry: Entry, heading: str) -> list[str]:
    code = f"```text\n{entry.signature}\n```" if entry.signature else ""
    parts = [heading, code, _markdown(entry.doc)]
    attributes = [member for member in entry.members if not member.signature]
    if rows := [f"| `{one.name}` | {' '.join(one.doc.split())} |" for one in attributes if one.doc]:
        parts.append("\n".join(["| Attribute | Meaning |", "|---|---|", *rows]))
    described = " ".join(re.findall(r"^    ([\w, ]+):", entry.doc, re.M)).replace(",", "").split()
    if names := [f"`{a.name}`" for a in attributes if not a.doc and a.name not in described]:
        parts.append(f"{'Further attributes' if rows else 'Attributes'}: {', '.join(names)}.")
    for member in entry.members:
        if member.signature:
            parts += _section(member, f"### `{entry.name}.{member.name}`")
    return [part for part in parts if part]


def pages() -> dict[str, str]:
    """The text of each page, by its file name."""
    index = [NOTICE, "# Reference", "Every public name, by module."]
    found = {}
    for module in public_modules():
        file = module.__name__.rpartition(".")[2] + ".md"
        doc = inspect.cleandoc(module.__doc__)
        parts, links = [NOTICE, f"# {module.__name__}", _markdown(doc)], []
        for entry in entries(module):
            parts += _section(entry, f"## `{entry.name}`")
            links.append(f"[`{entry.name}`]({file}#{entry.name.lower()})")
        index += [f"## [{module.__name__}]({file})", doc.split("\n\n")[0], ",\n".join(links)]
        found[file] = parts
    return {
        file: "\n\n".join(parts) + "\n" for file, parts in (found | {"README.md": index}).items()
    }


if __name__ == "__main__":
    for file, text in pages().items():
        (FOLDER / file).write_text(text, encoding="utf-8")
