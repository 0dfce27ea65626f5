"""The handles of databases hide their state, but can tell which data they lead to."""

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any

from .contents import Contents, Reader, hidden
from .memory import file_identity
from .program import class_name, of_class


def _named_by(name: Callable[[Any], object]) -> Reader:
    def read(handle: Any) -> Contents:
        return hidden(handle)._replace(state=lambda: ascii(name(handle)))

    return read


def _sqlite(connection: Any) -> list[str]:
    """A file's times are left out, since a dataset may keep a memo in its database."""
    rows = sys.modules["sqlite3"].Cursor(connection).execute("pragma database_list")
    return [file for _, _, file in rows if file]


def _hdf5(handle: Any) -> object:
    h5py = sys.modules["h5py"]
    file = h5py.h5i.get_file_id(handle)
    has_descriptor = file.get_access_plist().get_driver() == h5py.h5fd.SEC2 and os.name == "posix"
    identity = has_descriptor and file_identity(os.fstat(file.get_vfd_handle()))
    return identity or h5py.h5f.get_name(file), h5py.h5i.get_name(handle)


def _lmdb(environment: Any) -> object:
    path = environment.path()
    return file_identity(os.stat(os.path.join(path, "data.mdb") if os.path.isdir(path) else path))


DATABASE_READERS = {
    "sqlite3.Connection": _named_by(_sqlite),
    "sqlite3.Cursor": _named_by(lambda cursor: _sqlite(cursor.connection)),
    "h5py.h5d.DatasetID": _named_by(_hdf5),
    "h5py.h5g.GroupID": _named_by(_hdf5),
    "h5py._objects.ObjectID": hidden,  # Its pickle holds only a number of this process.
    "builtins.Environment": _named_by(_lmdb),  # LMDB gives its class no module.
}


def sqlite_files(handle: Any) -> list[str]:
    """There are none for a closed connection, another thread's, or any other object."""
    sqlite3 = sys.modules.get("sqlite3")
    if sqlite3 and issubclass(type(handle), (sqlite3.Connection, sqlite3.Cursor)):
        with contextlib.suppress(sqlite3.Error):
            return _sqlite(getattr(handle, "connection", handle))
    return []


def is_stored_in_a_file(handle: object) -> bool:
    """Whether it is the handle of a database, and its hash says which file that is in."""
    names = DATABASE_READERS.keys() & map(class_name, of_class(type(handle), "__mro__"))
    if any(name.startswith("sqlite3.") for name in names):
        return bool(sqlite_files(handle))
    return bool(names)
