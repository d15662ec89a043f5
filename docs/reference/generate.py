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
    signatures: list[str]
    doc: str
    members: tuple["Entry", ...] = ()


def public_modules() -> list[ModuleType]:
    exported = [getattr(blockscale, name) for name in blockscale.__all__]
    on_request = [importlib.import_module(f"blockscale.{name}") for name in ("testing", "te")]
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


def _definitions(body: list[ast.stmt], name: str) -> list[Any]:
    return [node for node in body if _name(node) == name]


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


def _signatures(label: str, module: str, nodes: list[ast.FunctionDef]) -> list[str]:
    """That of the implementation, or those of the overloads if it hides them behind `*args`."""
    *overloads, implementation = nodes
    found = []
    for node in overloads if overloads and implementation.args.vararg else [implementation]:
        lines = [f"{label}("]
        for parameter in _parameters(module, node):
            if len(lines[-1]) + len(parameter) > 88:
                lines[-1:] = [lines[-1].rstrip(), "    "]
            lines[-1] += parameter + ", "
        found.append("\n".join(lines).removesuffix(", ") + ")")
    return list(dict.fromkeys(found))


def _members(cls: type, public: list[Any]) -> Iterator[Entry]:
    """The documented methods and attributes of `cls` and of its bases that have no entry."""
    described = {base for other in cls.__mro__[1:] if other in public for base in other.__mro__}
    seen = set()
    for base in cls.__mro__:
        if base in described or not base.__module__.startswith("blockscale"):
            continue
        body = _definitions(_source(base.__module__)[0], base.__name__)[-1].body
        for node in body:
            name = _name(node)
            if not name or name.startswith("_") or name in seen:
                continue
            if not isinstance(node, ast.FunctionDef):
                member = Entry(name, [], _comment(base.__module__, node))
            elif inspect.isroutine(vars(base)[name]) and callable(getattr(base, name)):
                nodes = _definitions(body, name)
                signatures = _signatures(name, base.__module__, nodes)
                member = Entry(name, signatures, ast.get_docstring(nodes[-1]) or "")
            else:
                member = Entry(name, [], ast.get_docstring(node) or "")
            overrides = any(name in vars(other) for other in base.__mro__[1:])
            if member.doc or not overrides:
                seen.add(name)
                yield member


def _class_entry(label: str, cls: type, public: list[Any]) -> Entry:
    signatures = []
    for base in cls.__mro__:
        if cls in NOT_CONSTRUCTED or not base.__module__.startswith("blockscale"):
            continue
        body = _definitions(_source(base.__module__)[0], base.__name__)[-1].body
        if constructor := _definitions(body, "__init__") or _definitions(body, "__new__"):
            signatures = _signatures(label, base.__module__, constructor)
            break
    doc = ast.get_docstring(_definitions(_source(cls.__module__)[0], cls.__name__)[-1]) or ""
    bases = [base.__name__ for base in cls.__mro__[1:] if base in public]
    if doc and bases:
        links = ", ".join(f"[`{base}`](#{base.lower()})" for base in bases)
        doc += f"\n\nInherits from {links}."
    return Entry(cls.__name__, signatures, doc, tuple(_members(cls, public)))


def entries(module: ModuleType) -> Iterator[Entry]:
    """One for each name in `module.__all__`, submodules aside."""
    values = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    classes = list(filter(inspect.isclass, values.values()))
    for name, value in values.items():
        label = f"{module.__name__}.{name}"
        if inspect.ismodule(value):
            continue
        if not hasattr(value, "__name__"):  # a constant, documented where it is assigned
            homes = sorted(home for home in sys.modules if home.startswith(module.__name__))
            found = ((home, _definitions(_source(home)[0], name)) for home in homes)
            yield next(Entry(name, [], _comment(home, at[0])) for home, at in found if at)
        elif value.__name__ != name:
            yield Entry(name, [], f"Another name for `{value.__name__}`.")
        elif inspect.isclass(value):
            yield _class_entry(label, value, classes)
        else:
            nodes = _definitions(_source(value.__module__)[0], name)
            signatures = _signatures(label, value.__module__, nodes)
            yield Entry(name, signatures, ast.get_docstring(nodes[-1]) or "")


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
    code = "\n".join(["```text", *entry.signatures, "```"]) if entry.signatures else ""
    parts = [heading, code, _markdown(entry.doc)]
    attributes = [member for member in entry.members if not member.signatures]
    if rows := [f"| `{one.name}` | {' '.join(one.doc.split())} |" for one in attributes if one.doc]:
        parts.append("\n".join(["| Attribute | Meaning |", "|---|---|", *rows]))
    if names := [f"`{one.name}`" for one in attributes if not one.doc]:
        parts.append(f"{'Further attributes' if rows else 'Attributes'}: {', '.join(names)}.")
    for member in entry.members:
        if member.signatures:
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
