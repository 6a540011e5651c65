"""Libraries that are too old, for the tests of workers."""

from seqcodecs.libraries import oldest_versions


def old_libraries(folder, **versions):
    """Returns a folder for PYTHONPATH, whose metadata says that the libraries have these versions."""
    for name, version in versions.items():
        (info := folder / f"{name.replace('-', '_')}-{version}.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    return folder


def old_worker(folder):
    """Returns a folder for PYTHONPATH, and what the error must say. Importing its isal fails, as an old one may."""
    (old_libraries(folder, isal="0.11.1", pyarrow="18.1.0") / "isal.py").write_text("raise AttributeError('obscure')")
    isal, pyarrow = (oldest_versions()[name] for name in ("isal", "pyarrow"))
    return folder, (
        f"has isal 0.11.1 (seqrecords needs {isal} or later) and has pyarrow 18.1.0 (seqrecords needs {pyarrow} or"
        f" later); install 'isal>={isal}' 'pyarrow>={pyarrow}' there"
    )
