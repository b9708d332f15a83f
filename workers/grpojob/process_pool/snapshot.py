"""Snapshots the user's Python sources when the job starts.

The first process that loads a handler or tool records the sources. Every later process imports from that record, so
editing or deleting a file has no effect on a running job.
"""

import ast
import hashlib
import os
import pkgutil
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source, resolve_name, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple, override

FILE_MODULE_PREFIX = "grpojob_user_"
_COMPUTED_IMPORT_FUNCTIONS = (b"import_module", b"__import__")
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_OWN_PACKAGES = ("grpojob", "grpojob_api")


class ModuleSource(NamedTuple):
    """The recorded contents of one module's file."""

    path: str
    content: bytes
    is_imported_at_load: bool


type CodeSnapshot = dict[str, ModuleSource]
"""The sources by module name, in import order."""


def compute_snapshot_digest(snapshot: CodeSnapshot) -> bytes:
    """Return the sources' hashes, independent of their paths and import order. It is empty for an empty snapshot."""
    return b"".join(sorted(hashlib.sha256(source.content).digest() for source in snapshot.values()))


class _SnapshotLoader(SourceFileLoader):
    def __init__(self, name: str, source: ModuleSource) -> None:
        super().__init__(name, source.path)
        self._content = source.content

    @override
    def get_code(self, fullname: str) -> CodeType:
        """Bypass the bytecode cache, which describes the file on disk."""
        return compile(self._content, self.path, "exec", dont_inherit=True)

    @override
    def get_source(self, fullname: str) -> str:
        return decode_source(self._content)


class SnapshotFinder:
    """A `sys.meta_path` finder that serves the modules in `snapshot`, and adds to it inside `record_imports`."""

    def __init__(self) -> None:
        self.snapshot: CodeSnapshot = {}
        self._is_restored = False
        self._is_watching_writes = False
        self._recorded_package: str | None = None
        self._deferred_names: dict[str, str] = {}
        """Maps the path of each module that is not imported at load to its name."""

    def restore_snapshot(self, snapshot: CodeSnapshot) -> None:
        """Serve a snapshot that another process recorded."""
        self.snapshot = dict(snapshot)
        self._is_restored = True
        self._install_on_meta_path()
        self._watch_writes()

    def add_file(self, path: Path) -> str:
        """Return the name under which the file at `path` can be imported, reading it unless it is in the snapshot."""
        name = FILE_MODULE_PREFIX + path.stem.replace(".", "_")
        while name in self.snapshot and self.snapshot[name].path != str(path):
            name += "_"
        if name not in self.snapshot:
            self.snapshot[name] = ModuleSource(str(path), path.read_bytes(), is_imported_at_load=True)
        return name

    @contextmanager
    def record_imports(self, module_name: str) -> Iterator[None]:
        """Record the user's modules that the block imports, and then those that their functions would import later.

        The modules of the package that contains `module_name` are recorded even if it is an installed library.
        """
        self._install_on_meta_path()
        if self._is_restored:
            yield
            return
        previous_names = self.snapshot.keys() - {module_name}
        self._recorded_package = module_name.partition(".")[0]
        try:
            yield
            self._record_deferred_imports([name for name in self.snapshot if name not in previous_names])
        except BaseException:
            self.snapshot = {name: source for name, source in self.snapshot.items() if name in previous_names}
            raise
        finally:
            self._recorded_package = None
        self._watch_writes()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """Return the spec of module `name`, with a loader that reads the snapshot if the module is the user's."""
        source = self.snapshot.get(name)
        if not source and self._recorded_package is None:
            return None
        if not (source and source.is_imported_at_load):
            spec = PathFinder.find_spec(name, path, target)
            if source and spec and spec.origin not in (None, source.path):  # `sys.path` has changed since the start
                return spec
            if not (source := source or self._record_module(spec, is_imported_at_load=True)):
                return spec
        return spec_from_file_location(name, source.path, loader=_SnapshotLoader(name, source))

    def _install_on_meta_path(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def _record_module(self, spec: ModuleSpec | None, *, is_imported_at_load: bool) -> ModuleSource | None:
        if not (spec and spec.origin and isinstance(spec.loader, SourceFileLoader)):
            return None
        is_required = is_imported_at_load and spec.name.partition(".")[0] == self._recorded_package
        if _is_library(spec.name, spec.origin) and not is_required:
            return None
        self.snapshot[spec.name] = ModuleSource(spec.origin, Path(spec.origin).read_bytes(), is_imported_at_load)
        return self.snapshot[spec.name]

    def _record_deferred_imports(self, pending_names: list[str]) -> None:
        """Record the transitive imports of the modules in `pending_names`, without executing anything."""
        visited_names = set(self.snapshot)
        while pending_names:
            importer = pending_names.pop()
            source = self.snapshot[importer]
            if _is_library(importer, source.path):
                continue
            for spec in (spec for name in _list_imports(importer, source) for spec in _find_specs(name)):
                if spec.name not in visited_names:
                    visited_names.add(spec.name)
                    if self._record_module(spec, is_imported_at_load=False):
                        pending_names.append(spec.name)

    def _watch_writes(self) -> None:
        """Stop serving a module when this process rewrites its file, as a handler does to import a model's program."""
        self._deferred_names = {
            source.path: name for name, source in self.snapshot.items() if not source.is_imported_at_load
        }
        if self._deferred_names and not self._is_watching_writes:
            self._is_watching_writes = True
            sys.addaudithook(self._handle_audit_event)

    def _handle_audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR) and not isinstance(arguments[0], int):
            path = str(Path(os.fsdecode(arguments[0])).absolute())
            self.snapshot.pop(self._deferred_names.pop(path, ""), None)


def _is_library(name: str, origin: str) -> bool:
    """Return whether module `name`, whose file is `origin`, belongs to Python, grpojob or an installed distribution."""
    path = Path(origin)
    if name.partition(".")[0] in _OWN_PACKAGES or path.is_relative_to(_STANDARD_LIBRARY):
        return True
    depth = name.count(".") + (path.stem == "__init__")
    return not name.startswith(FILE_MODULE_PREFIX) and any(map(_has_distributions, path.parents[depth : depth + 1]))


@cache
def _has_distributions(directory: Path) -> bool:
    return directory.name == "dist-packages" or any(directory.glob("*.dist-info"))


def _list_imports(importer: str, source: ModuleSource) -> set[str]:
    """Return the absolute names of the modules that `source` may import anywhere in its code."""
    path = Path(source.path)
    names: set[str] = set()
    package = importer if path.name == "__init__.py" else importer.rpartition(".")[0]
    with suppress(SyntaxError, ValueError):  # it is reported if the module is ever imported
        for node in ast.walk(ast.parse(source.content)):
            if isinstance(node, ast.Import):
                names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):  # a relative import outside a package
                    base = resolve_name("." * node.level + (node.module or ""), package)
                    names.update(f"{base}.{alias.name}" for alias in node.names)
    if any(function in source.content for function in _COMPUTED_IMPORT_FUNCTIONS):
        names.update(_list_modules(path.parent, f"{package}." if package else ""))
    return names


def _list_modules(directory: Path, prefix: str) -> Iterator[str]:
    for module in pkgutil.iter_modules([str(directory)]):
        yield prefix + module.name
        if module.ispkg:
            yield from _list_modules(directory / module.name, f"{prefix}{module.name}.")


def _find_specs(name: str) -> Iterator[ModuleSpec]:
    """Yield the specs of the packages that contain module `name`, and its own, as far as they are the user's."""
    parts = name.split(".")
    search_path: list[str] | None = None if parts[0] not in sys.builtin_module_names else []
    for index, part in enumerate(parts):
        # The unqualified name, because a namespace package's spec would look for its parent in `sys.modules`.
        spec = PathFinder.find_spec(part, search_path)
        qualified_name = ".".join(parts[: index + 1])
        if not spec or (spec.origin and _is_library(qualified_name, spec.origin)):
            return
        search_path = list(spec.submodule_search_locations or ())
        yield ModuleSpec(qualified_name, spec.loader, origin=spec.origin)


finder = SnapshotFinder()


class SnapshotPathEntry(str):
    """A `sys.path` entry that restores the snapshot when it is unpickled.

    multiprocessing and joblib pickle `sys.path` to start a worker. The worker can then import the user's modules, and
    imports the same code as its parent.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_path_entry, (str(self), finder.snapshot)


def _restore_path_entry(directory: str, snapshot: CodeSnapshot) -> str:
    finder.restore_snapshot(snapshot)
    return SnapshotPathEntry(directory)
