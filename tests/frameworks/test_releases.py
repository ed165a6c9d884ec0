"""Frameworks are imported only when asked for, and only at a supported release."""

import importlib
import sys
from importlib import metadata

import pytest

import sparsesync


def load(package, monkeypatch):
    if package == "trl":
        return importlib.import_module("sparsesync.bindings.trl").GRPOTrainer
    monkeypatch.delitem(sys.modules, "sparsesync.bindings.verl", raising=False)
    return importlib.import_module("sparsesync.bindings.verl")


@pytest.mark.parametrize(
    ("package", "found", "supported"),
    [("trl", "1.2.0", "1.20"), ("trl", "1.21.0.dev0", "1.20"), ("verl", "0.10.0", "0.9")],
)
def test_another_release_is_refused(package, found, supported, monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda _: found)
    with pytest.raises(sparsesync.UsageError, match=f"{package} {supported}.x, not {found}"):
        load(package, monkeypatch)


@pytest.mark.parametrize("package", ["trl", "verl"])
def test_a_missing_framework_names_its_extra(package, monkeypatch):
    def missing(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "version", missing)
    with pytest.raises(sparsesync.UsageError, match=rf"pip install 'sparsesync\[{package}\]'"):
        load(package, monkeypatch)


def test_no_framework_is_imported_until_it_is_used(python):
    code = "import sys, sparsesync.bindings.trl; print({'trl', 'verl', 'ray'} & set(sys.modules))"
    assert python("-c", code).strip() == "set()"
