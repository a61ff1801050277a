"""Runs rdma-core's own tests where Debian installs them, and prints each outcome as JSON.

Usage: python3 rdma_core_runner.py FOLDER DEVICE MODULE...    Debian has gzipped the longer files.
"""

import gzip
import importlib
import json
import random
import sys
import types
import unittest
from importlib.machinery import SourceFileLoader
from importlib.util import spec_from_loader
from pathlib import Path

folder, device, *modules = sys.argv[1:]
sys.dont_write_bytecode = True


class GzippedSource(SourceFileLoader):
    def get_code(self, name):
        return compile(gzip.decompress(Path(self.path).read_bytes()), self.path, "exec")

    @classmethod
    def find_spec(cls, name, path, target=None):
        file = Path(folder, name.removeprefix("tests.") + ".py.gz")
        return spec_from_loader(name, cls(name, str(file))) if file.exists() else None


# The package's own __init__ would import the tests of every vendor.
sys.modules["tests"] = package = types.ModuleType("tests")
package.__path__ = [folder]
sys.path[0] = folder
sys.meta_path.append(GzippedSource)
sys.argv[1:] = "--dev", device
importlib.import_module("args_parser").parser.parse_args()

random.seed(1)
result = unittest.TestResult()
unittest.defaultTestLoader.loadTestsFromNames([f"tests.{name}" for name in modules]).run(result)
failed = {test.id(): text for test, text in result.errors + result.failures}
skipped = {test.id(): reason for test, reason in result.skipped}
print(json.dumps({"ran": result.testsRun, "failed": failed, "skipped": skipped}))
